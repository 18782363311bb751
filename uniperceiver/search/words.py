"""The words of a query that a model cannot know."""

import unicodedata

from uniperceiver.inputs.tokenizer import TextTokenizer


def unknown_words(tokenizer: TextTokenizer, text: str) -> list[str]:
    """A tokenizer that was trained with its model has a token for each word that was at all common in training.

    That says nothing of a pretrained tokenizer, nor of scripts without spaces, whose "words" are whole phrases.
    """
    if [tokenizer.backend.id_to_token(at) for at in range(3)] != ["<|pad|>", "<|end|>", "<|mask|>"]:
        return []
    words = [tokenizer.decode(tokens).strip() for tokens in tokenizer.encode_words(text) if len(tokens) > 1]
    return [word for word in dict.fromkeys(words) if word.isalpha() and unicodedata.east_asian_width(word[0]) != "W"]
