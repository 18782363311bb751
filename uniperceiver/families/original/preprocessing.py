"""How the original models read text and pixels."""

import gzip
import re
import zlib
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from uniperceiver.errors import InputError
from uniperceiver.hub import download
from uniperceiver.inputs.formats import ImageFormat, TextFormat
from uniperceiver.inputs.tokenizer import TextTokenizer

_HUB_MODEL = "openai/clip-vit-base-patch32"
_FILE_NAMES = ("bpe_simple_vocab_16e6.txt.gz", "bpe_simple_vocab_16e6.txt", "merges.txt")
_ADVICE = f"Give CLIP's {_FILE_NAMES[0]} or merges.txt with --bpe, or as TOKENIZER.BPE in a config."
_MERGES = 48894
_WORD_END = "</w>"
_MARKERS = ("startoftext", "endoftext", "mask", "gen", "spe")
_TYPED_MARKERS = tuple(name for name in _MARKERS if name != "mask")
_PUNCTUATION = r"[^\s\p{L}\p{N}]"
_PIECES = rf"'(?:s|t|re|ve|m|ll|d)|\p{{L}}+|\p{{N}}|{_PUNCTUATION}+"


def original_image_format(size: int) -> ImageFormat:
    """Images take ImageNet's statistics, and clips a mean and deviation of one half."""
    return ImageFormat(size=size, video_mean=(0.5, 0.5, 0.5), video_std=(0.5, 0.5, 0.5))


def original_tokenizer(bpe: Path | None = None) -> TextTokenizer:
    """CLIP's BPE with three more markers. `bpe` is its merges file or a folder with it; by default the hub's copy."""
    path = _find(bpe)
    merges = _read_merges(path)
    # The printable stand-ins for the 256 bytes, sorted, are in CLIP's order.
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(letter + _WORD_END for letter in letters), *(left + right for left, right in merges)]
    vocabulary = {token: index for index, token in enumerate([*tokens, *(f"<|{name}|>" for name in _MARKERS)])}
    if len(vocabulary) < len(tokens) + len(_MARKERS) or any(part not in vocabulary for pair in merges for part in pair):
        raise InputError(f"{path} holds the merges of another tokenizer. {_ADVICE}")

    backend = Tokenizer(models.BPE(vocabulary, merges, end_of_word_suffix=_WORD_END))
    backend.normalizer = normalizers.Sequence(
        [
            # Python's `lower` knows that a sigma is written differently at the end of a word.
            normalizers.Replace(Regex(r"(?<=[\p{Lu}\p{Ll}])Σ(?![\p{Lu}\p{Ll}])"), "ς"),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(_swallowed_marker()), "<| "),
        ]
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(_WORD_END, " ")])
    backend.add_tokens([AddedToken(f"<|{name}|>", normalized=True, special=False) for name in _TYPED_MARKERS])
    form = TextFormat(end_id=vocabulary["<|endoftext|>"], marker_id=vocabulary["<|spe|>"], clean="clip")
    return TextTokenizer(backend, form)


def _swallowed_marker() -> str:
    """A pattern for the `<|` of each marker that the original reads as plain text.

    It splits from left to right, so a run of punctuation takes the `<|` of a marker that follows with it, and that
    marker's `|>` does the same to the next. A space after the `<|` hides the marker and changes no other piece.
    """
    rest = rf"(?:{'|'.join(_TYPED_MARKERS)})\|>"
    whole = "|".join(re.escape(f"<|{name}|>") for name in _TYPED_MARKERS)
    return rf"(?:(?<={_PUNCTUATION})(?<!{whole})|\G(?!\A){rest}\K)<\|(?={rest})"


def _find(bpe: Path | None) -> Path:
    try:
        bpe = download(_HUB_MODEL, ["merges.txt"]) if bpe is None else Path(bpe).expanduser()
    except InputError as error:
        raise InputError(f"Could not fetch the BPE merges: {error} {_ADVICE}") from error
    for path in [bpe, *(bpe / name for name in _FILE_NAMES)]:
        if path.is_file():
            return path
    raise InputError(f"{bpe} {'holds no merges file' if bpe.is_dir() else 'does not exist'}. {_ADVICE}")


def _read_merges(path: Path) -> list[tuple[str, str]]:
    try:
        content = path.read_bytes()
        lines = (gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content).decode().split("\n")
    except (OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read as BPE merges: {error}. {_ADVICE}") from error
    rows = [line.split() for line in lines["#version" in lines[0] :][:_MERGES]]
    merges = [(row[0], row[1]) for row in rows if len(row) == 2]
    if len(merges) < _MERGES:
        raise InputError(f"{path} has {len(merges)} BPE merges, but the original models use {_MERGES}. {_ADVICE}")
    return merges
