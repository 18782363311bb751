"""Tokenizers: a named one from transformers, or a BPE trained on the user's own text."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor

from uniperceiver.errors import InputError, reason_of
from uniperceiver.inputs.formats import TextFormat


class TextTokenizer:
    """A `tokenizers` tokenizer, with the few special ids that the model needs."""

    def __init__(self, backend: Tokenizer, format: TextFormat) -> None:
        self.backend, self.format = backend, format
        backend.no_padding()
        backend.no_truncation()
        # A user's text that spells out a special token stays text.
        backend.encode_special_tokens = True

    def __reduce__(self) -> tuple[type, tuple[Tokenizer, TextFormat]]:
        return type(self), (self.backend, self.format)  # Pickling the backend forgets `encode_special_tokens`.

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, *, lowercase: bool = True) -> "TextTokenizer":
        """A byte-level BPE, which can write any text. It has fewer than `vocab_size` tokens if the texts are few."""
        backend = Tokenizer(models.BPE())
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), *[normalizers.Lowercase()] * lowercase])
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=["<|pad|>", "<|end|>", "<|mask|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend, TextFormat(end_id=1, marker_id=2))

    @staticmethod
    def source(name: str) -> Any:
        """What transformers loads for a Hugging Face model or a local folder."""
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The hub client's errors have no common base.
            raise InputError(f"Could not load the tokenizer {name!r}: {reason_of(error)}") from error

    @classmethod
    def named(cls, name: str) -> "TextTokenizer":
        source = cls.source(name)
        end = source.sep_token_id if source.eos_token_id is None else source.eos_token_id
        if end is None or not hasattr(source, "backend_tokenizer"):
            raise InputError(f"The tokenizer {name!r} has no end token or no `tokenizers` form; choose another.")
        marker = next(each for each in (source.mask_token_id, source.bos_token_id, end) if each is not None)
        return cls(Tokenizer.from_str(source.backend_tokenizer.to_str()), TextFormat(end_id=end, marker_id=marker))

    def __len__(self) -> int:
        return self.backend.get_vocab_size()

    def clean(self, text: str) -> str:
        text = text.encode("utf-8", "replace").decode()  # Lone surrogates, from undecodable arguments.
        if self.format.clean == "none":
            return text
        import ftfy

        return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with none added."""
        return self.backend.encode(self.clean(text), add_special_tokens=False).ids

    def encode_words(self, text: str) -> list[list[int]]:
        """The same tokens, word by word."""
        encoding = self.backend.encode(self.clean(text), add_special_tokens=False)
        words: dict[int | None, list[int]] = {}
        for token, word in zip(encoding.ids, encoding.word_ids, strict=True):
            words.setdefault(word, []).append(token)
        return list(words.values())

    @property
    def start_length(self) -> int:
        return int(self.format.start_id is not None)

    def room(self, max_length: int) -> int:
        """How many tokens of its own a whole text of `max_length` can hold."""
        return min(max_length, self.format.pad_to or max_length) - 1 - self.start_length

    def pad(self, rows: Sequence[Sequence[int]], max_length: int) -> tuple[Tensor, Tensor]:
        """Make whole texts: cut, add the start and end tokens, and pad. Returns ids [B, L] and which are real."""
        form = self.format
        start = [] if form.start_id is None else [form.start_id]
        texts = [[*start, *row[: self.room(max_length)], form.end_id] for row in rows]
        length = form.pad_to or max(map(len, texts))
        ids = torch.tensor([text + [form.pad_id] * (length - len(text)) for text in texts])
        return ids, torch.arange(length) < torch.tensor([form.pad_to or len(text) for text in texts])[:, None]

    def decode(self, ids: Iterable[int]) -> str:
        """The text before the first end token. A chat model's other special tokens are tags that it means to write."""
        tokens = [int(token) for token in ids]
        end = tokens.index(self.format.end_id) if self.format.end_id in tokens else len(tokens)
        return self.backend.decode(tokens[:end], skip_special_tokens=self.format.chat is None)
