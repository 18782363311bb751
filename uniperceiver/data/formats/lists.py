"""Text files with no header: Flickr's token files, ImageNet's "path label" lists, and plain text."""

import logging
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from uniperceiver.data.formats import csv, daquar, glue
from uniperceiver.data.formats.folders import find_class_file
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import MEDIA_SUFFIX, Annotations, Row, file_and_text
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines

logger = logging.getLogger(__name__)

_TOKEN = re.compile(rf'\s*+"?([^\t]{{1,500}}?{MEDIA_SUFFIX}(?:\.\d)?|[^\s#]++)#(?:enc#)?\d+"?(?:[\t ,;|](.*))?')
_SPACED = re.compile(rf"\s*+([^\t]{{1,500}}?{MEDIA_SUFFIX})(?::? ++(?![,;|])([^\t]*+)\s*+)?")
_BARE_NAME = re.compile(r"\s*+((?=\S*[\d/])\S++)\s++([^\t]*+)\s*+")
_IMAGENET_22K = re.compile(r"\s*+(n\d{8})\s++(\d++)\s++(\d++)\s*")
# The makers' own token file has five captions for this name, which is in no split and has no image.
_FLICKR8K_STRAY = "2258277193_586949ec62.jpg.1"


def read(source: Source, text: str, need: Need | None) -> Annotations | None:
    """Recognise a file by the shape of its first lines. None if it has no known one."""
    path, suffix = source.path, source.path.suffix.lower()
    head = [line[:5000] for _, line in islice(numbered_lines(path, text), 50)]

    def mostly(pattern: re.Pattern[str], lines: list[str] = head) -> bool:
        return 2 * sum(pattern.fullmatch(line) is not None for line in lines) >= len(lines) > 0

    if need in (None, "captions") and mostly(_TOKEN):
        return _read_pairs(path, text, _TOKEN, "captions")
    if need in (None, "label") and mostly(_IMAGENET_22K):
        return _read_pairs(path, text, _IMAGENET_22K, "label")
    if need in (None, "question") and mostly(daquar.QUESTION, head[::2]):
        return daquar.read(path, text)
    if found := (need in (None, "labelled_text") and glue.read(path, text)) or csv.read_headerless(source, text, need):
        return found
    if need in (None, "captions", "label"):
        if mostly(_SPACED) and any((match := _SPACED.fullmatch(line)) and match[2] for line in head):
            return _read_pairs(path, text, _SPACED, need)
        if need and suffix != ".csv" and all(map(_BARE_NAME.fullmatch, head)):
            return _read_pairs(path, text, _BARE_NAME, need)
    is_prose = suffix not in (".csv", ".tsv") and not mostly(re.compile(rf".*{MEDIA_SUFFIX}\b.*"))
    return read_plain_text(path, text) if need is None and is_prose else None


def read_plain_text(path: Path, text: str) -> Annotations:
    lines = numbered_lines(path, text)
    return Annotations("text", [Row(f"{path}, line {number}", texts=(line.strip(),)) for number, line in lines])


def _read_pairs(path: Path, text: str, pattern: re.Pattern[str], need: Need | None) -> Annotations:
    """Lines of a name and then one text, in which quotes and separators are letters like any other."""
    pairs: list[tuple[str, str, str]] = []
    for number, line in numbered_lines(path, text):
        origin, match = f"{path}, line {number}", pattern.fullmatch(line)
        if line.lstrip().startswith("# ") or (not match and not pairs and not re.search(MEDIA_SUFFIX, line)):
            continue
        if not match or match[2] is None:
            raise InputError(f"{origin}: expected a file name and then its text. Complete or remove it.")
        if pattern is _IMAGENET_22K:
            pairs.append((origin, f"{match[1]}/{match[1]}_{match[2]}.JPEG", match[3]))
        elif match[1] != _FLICKR8K_STRAY:
            is_numbers = need != "captions" and re.fullmatch(r"-?\d+(\s+-?\d+)+", match[2].strip())
            if is_numbers:
                raise InputError(f"{origin}: has several numbers after the file. Keep only its label.")
            pairs.append((origin, match[1], match[2]))
    if _FLICKR8K_STRAY in text:
        logger.warning("%s: %s is skipped, because Flickr8k has no such image.", path, _FLICKR8K_STRAY)
    return replace(file_and_text(pairs, need), class_file=find_class_file(path.parent))
