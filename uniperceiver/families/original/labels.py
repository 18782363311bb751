"""The original's target sets: pickled token ids of class names or answers."""

import logging
from pathlib import Path

from torch import Tensor

from uniperceiver.errors import InputError, reason_of
from uniperceiver.families.original.unpickling import load_tensor_pickle
from uniperceiver.inputs.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

_ADVICE = "A text file with one name per line, in label order, can take its place."


def read_label_set(path: Path, tokenizer: TextTokenizer) -> list[str]:
    """The names in a pickled target set, or in a text file with one per line, in label order."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"The label set {path} cannot be read: {error.strerror}. {_ADVICE}") from error
    pickled = content.startswith(b"\x80") or path.suffix in (".pkl", ".pickle")
    names = (
        _decode(_read_ids(content, path, len(tokenizer)), path, tokenizer) if pickled else _read_lines(content, path)
    )
    if not names:
        raise InputError(f"The label set {path} is empty.")
    return names


def _read_lines(content: bytes, path: Path) -> list[str]:
    try:
        names = [line.strip() for line in content.decode("utf-8-sig").rstrip().splitlines()]
    except UnicodeDecodeError as error:
        raise InputError(f"The label set {path} is neither a pickle nor UTF-8 text.") from error
    if "" in names:
        raise InputError(f"{path}, line {names.index('') + 1} is blank, which would shift the labels after it.")
    return names


def _read_ids(content: bytes, path: Path, vocabulary: int) -> list[list[int]]:
    try:
        stored = load_tensor_pickle(content)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = reason_of(error)
        raise InputError(f"The label set {path} cannot be read: {reason.rstrip('.')}. {_ADVICE}") from error
    entries = stored.get("data") if isinstance(stored, dict) else None
    if not isinstance(entries, list | tuple):
        raise InputError(f"{path} is not a target set: it has no `data` list. {_ADVICE}")
    rows, with_synonyms = [], 0
    for index, entry in enumerate(entries):
        if isinstance(entry, list | tuple) and entry and not isinstance(entry[0], int):
            with_synonyms += len(entry) > 1
            entry = entry[0]
        ids = entry.flatten().tolist() if isinstance(entry, Tensor) else entry
        if not isinstance(ids, list | tuple) or not all(
            type(token) is int and 0 <= token < vocabulary for token in ids
        ):
            raise InputError(f"{path}, entry {index} is not a list of token ids. {_ADVICE}")
        rows.append(list(ids))
    if with_synonyms:
        logger.info("%s: %d classes have several names; each keeps its first.", path, with_synonyms)
    return rows


def _decode(rows: list[list[int]], path: Path, tokenizer: TextTokenizer) -> list[str]:
    names = [tokenizer.decode(ids).strip() for ids in rows]
    end = tokenizer.format.end_id
    changed = [name for name, ids in zip(names, rows, strict=True) if [*tokenizer.encode(name), end] != ids]
    if changed:
        logger.warning("%s: %d names, such as %r, get other tokens than those stored.", path, len(changed), changed[0])
    return names
