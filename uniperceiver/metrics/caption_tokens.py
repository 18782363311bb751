"""COCO's caption tokenisation: the Penn Treebank conventions of CoreNLP 3.4.1, in lower case, less punctuation.

Other languages follow the same idea: their punctuation is dropped, and scripts without spaces count by character.
"""

import re
import unicodedata

import regex

from uniperceiver.metrics.treebank import RULES, SPELLINGS, TWO_WORDS

# How far a rule may look. Without a bound, a text like "a,a,a,..." would be read to its end once per token.
MAX_TOKEN = 200

# The toolkit means to drop brackets too, but looks for them in upper case after lowering the text. They stay.
_DROPPED = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])
# Most of a caption is words that no rule could extend.
_PLAIN = re.compile(rf" *([A-Za-z]{{1,{MAX_TOKEN}}}|[.,](?! \.))(?= )")
_UNUSUAL = re.compile(r"[^ -~]")
# Symbols that CoreNLP does not know: rarer punctuation and currencies, CJK brackets, variation selectors and emoji.
_UNKNOWN = re.compile(
    "[\u2012\u2024\u2025\u2027\u203c\u203d\u2043\u2045-\u205e\u20a1-\u20a3\u20a5-\u20ab\u20ad-\u20ff"
    "\u2150-\u2152\u215f-\u2182\u2185-\u218b\u2de0-\u2e2e\u2e30-\u2fff\u3003\u3004\u3007-\u3011\u3013-\u3030"
    "\u3036-\u303a\u303d-\u303f\u3099-\u309c\u30a0\ufe00-\ufe6f\uffe2-\uffe4\uffe8-\U0010ffff]"
)
_UNSPACED = regex.compile(
    r"((?=[\p{L}\p{Nl}])[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*)"
)
# Unicode calls these punctuation, but the toolkit counts them as tokens in English text.
_SIGNS = "§¶†‡•‰′″"


def tokenize(text: str) -> list[str]:
    """For English, the tokens that pycocoevalcap scores. Takes time in proportion to the length of `text`."""
    parts = [text] if text.isascii() else _UNSPACED.split(text)
    return [token for at, part in enumerate(parts) for token in ([part] if at % 2 else _words(part))]


def _words(text: str) -> list[str]:
    text = _UNUSUAL.sub(_readable, text) + " "
    tokens: list[str] = []
    position = 0
    while position < len(text):
        if plain := _PLAIN.match(text, position):
            word, position = plain[1].lower(), plain.end()
            tokens += (word[:3], word[3:]) if word in TWO_WORDS else (word,)
        elif text[position] in " \0":
            position += 1
            while text.startswith(" ", position):
                position += 1
        else:
            token, position = _longest(text, position)
            tokens += token.lower().split(" ")
    return [token for token in tokens if token and token not in _DROPPED]


def _longest(text: str, position: int) -> tuple[str, int]:
    """The token at `position` and where it ends. The rule that reads furthest wins; of equals, the first."""
    reach, token, end = position, text[position], position + 1
    token = SPELLINGS.get(token, token)
    for rule in RULES:
        match = rule.pattern.match(text, position, position + MAX_TOKEN)
        if match and match.end() > reach:
            reach, token, end = match.end(), rule.spell(match[1]), match.end(1)
    return token, end


def _readable(match: re.Match[str]) -> str:
    """Line breaks become spaces. Emoji and the punctuation of other scripts become NUL, which only ends a token."""
    character = match[0]
    if character.isspace():
        return " "
    if character == "\xad":  # a soft hyphen is invisible
        return ""
    dropped = _UNKNOWN.match(character) or (unicodedata.category(character)[0] in "CP" and character not in _SIGNS)
    return "\0" if dropped and character not in SPELLINGS else character
