"""Text files, known by their first lines: tables, Flickr's token files, ImageNet's lists, DAQUAR, GLUE and prose."""

import logging
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from uniperceiver.data.class_names import find_class_file
from uniperceiver.data.columns import Columns
from uniperceiver.data.formats import csv, grid, json
from uniperceiver.data.formats.json_text import is_json
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import MEDIA_SUFFIX, Annotations, Row, file_and_text, is_media_name
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines, read_text

_TOKEN = re.compile(rf'\s*+"?([^\t]{{1,500}}?{MEDIA_SUFFIX}(?:\.\d)?|[^\s#]++)#(?:enc#)?\d+"?(?:[\t ,;|](.*))?')
_SPACED = re.compile(rf"\s*+([^\t]{{1,500}}?{MEDIA_SUFFIX}):? ++(?![,;|])([^\t]*+)\s*+")
_BARE_NAME = re.compile(r"\s*+((?=\S*[\d/])\S++)\s++([^\t]*+)\s*+")
_IMAGENET_22K = re.compile(r"\s*+(n\d{8})\s++(\d++)\s++(\d++)\s*")
_DAQUAR = re.compile(r"(.*?)(?: (?:in|on|of)(?: the| this)?)? (image\d+) ?\?\s*")
# The makers' own token file has five captions for this name, which is in no split and has no image.
_FLICKR8K_STRAY = "2258277193_586949ec62.jpg.1"

_GLUE_LABEL = re.compile(r"\s*(-?\d+|entailment|not_entailment|neutral|contradiction)\s*")
# Width of a row: the positions of its sentences and its label. RTE and QNLI, MRPC, QQP, MNLI's train and dev.
_GLUE_LAYOUTS = {3: ([0, 1], 2), 4: ([1, 2], 3), 5: ([3, 4], 0), 6: ([3, 4], 5), 12: ([8, 9], 11), 16: ([8, 9], 15)}

logger = logging.getLogger(__name__)


def read(source: Source, need: Need | None) -> Annotations:
    path, text = source.path, read_text(source.path, source.encoding)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    if is_json(path, text):
        return json.parse(source, text, need)
    if need == "text" and not is_table and not source.columns:
        return _read_plain_text(path, text)
    heads = csv.heads(path, text)
    headers = {separator: header for separator in heads if (header := grid.find_header(source, heads[separator], need))}
    for separator in sorted(headers, key=lambda each: (-headers[each].known, headers[each].line)):
        if is_table or headers[separator].columns.kind != "text":
            return csv.read(path, text, separator, headers[separator])
    if not source.columns and (found := _read_headerless(path, text, heads, need)):
        return replace(found, class_file=find_class_file(path.parent)) if found.kind == "label" else found
    fullest = max(heads.values(), key=lambda rows: sum(len(cells) > 1 for _, cells in rows))
    raise grid.unrecognised(source, f"{path}, line", fullest, need)


def _read_headerless(path: Path, text: str, heads: dict[str, grid.Grid], need: Need | None) -> Annotations | None:
    head = [line[:5000] for _, line in islice(numbered_lines(path, text), 50)]
    is_table = path.suffix.lower() in (".csv", ".tsv")

    def mostly(pattern: re.Pattern[str], lines: list[str] = head) -> bool:
        return 2 * sum(pattern.fullmatch(line) is not None for line in lines) >= len(lines)

    if need in (None, "captions") and mostly(_TOKEN):
        return _read_pairs(path, text, _TOKEN, "captions")
    if need in (None, "label") and mostly(_IMAGENET_22K):
        return _read_pairs(path, text, _IMAGENET_22K, "label")
    if need in (None, "question") and mostly(_DAQUAR, head[::2]):
        return _read_daquar(path, text)
    if need in (None, "labelled_text") and (found := _read_glue(path, text)):
        return found
    for separator, rows in heads.items():
        if header := grid.imply_header(rows, need):
            return csv.read(path, text, separator, header)
    if need in (None, "captions", "label") and mostly(_SPACED):
        return _read_pairs(path, text, _SPACED, need)
    if need in ("captions", "label") and path.suffix.lower() != ".csv" and all(map(_BARE_NAME.fullmatch, head)):
        return _read_pairs(path, text, _BARE_NAME, need)
    is_prose = not is_table and not mostly(re.compile(rf".*{MEDIA_SUFFIX}\b.*"))
    return _read_plain_text(path, text) if need is None and is_prose else None


def _read_plain_text(path: Path, text: str) -> Annotations:
    lines = numbered_lines(path, text)
    return Annotations("text", [Row(f"{path}, line {number}", texts=(line.strip(),)) for number, line in lines])


def _read_pairs(path: Path, text: str, pattern: re.Pattern[str], need: Need | None) -> Annotations:
    """Lines of a name and then one text, in which quotes and separators are letters like any other."""
    pairs: list[tuple[str, str, str]] = []
    for number, line in numbered_lines(path, text):
        origin, match = f"{path}, line {number}", pattern.fullmatch(line)
        if line.lstrip().startswith("# ") or (not match and not pairs and not re.search(MEDIA_SUFFIX, line)):
            continue
        if not match or match[2] is None or (need != "captions" and re.fullmatch(r"-?\d+(\s+-?\d+)+\s*", match[2])):
            raise InputError(f"{origin}: expected a file name and then its text, or one label. Mend or remove it.")
        if pattern is _IMAGENET_22K:
            pairs.append((origin, f"{match[1]}/{match[1]}_{match[2]}.JPEG", match[3]))
        elif match[1] != _FLICKR8K_STRAY:
            pairs.append((origin, match[1], match[2]))
    if _FLICKR8K_STRAY in text:
        logger.warning("%s: %s is skipped, because Flickr8k has no such image.", path, _FLICKR8K_STRAY)
    return file_and_text(path, pairs, need)


def _read_daquar(path: Path, text: str) -> Annotations:
    """A question that names its image, then its answer on the next line."""
    rows, lines = [], numbered_lines(path, text)
    for number, line in lines:
        origin, image, answer = f"{path}, line {number}", re.search(r"\bimage\d+\b", line), next(lines, None)
        if not image or not answer or _DAQUAR.fullmatch(answer[1][:5000]):
            raise InputError(f"{origin}: expected a question about an image, then its answer on the next line.")
        question = match[1] + "?" if (match := _DAQUAR.fullmatch(line)) else line
        rows.append(Row(origin, image[0], question=question.strip(), answers=(answer[1].strip(),)))
    return Annotations("question", rows)


def _read_glue(path: Path, text: str) -> Annotations | None:
    """GLUE's TSV files without their header. None unless the first rows have one of their layouts."""
    head = [cells for _, cells in islice(csv.split_rows(path, text, "\t", quoted=False), 50)]
    width = len(head[0]) if head else 0
    if head and any(is_media_name(cell) and (width < 4 or " " not in cell) for cell in head[0]):
        return None
    layouts = [([0], 1), ([1], 0)] if width == 2 else [_GLUE_LAYOUTS[width]] if width in _GLUE_LAYOUTS else []
    if width == 4 and head[0][2] in ("", "*", "?", "??", "*?", "?*"):  # CoLA, with its authors' marks.
        layouts = [([3], 1)]
    elif width == 3 and all(cells[0].isdigit() for cells in head):
        layouts = [([1], 2), ([1, 2], 0)]
    for texts, label in layouts:
        if all(_GLUE_LABEL.fullmatch(cells[label]) for cells in head if len(cells) == width):
            names = ["sentence" if at in texts else "label" if at == label else "other" for at in range(width)]
            header = grid.Header(0, names, Columns("labelled_text", {"texts": texts, "label": [label]}))
            return grid.read(path, f"{path}, line", csv.split_rows(path, text, "\t", quoted=False), header)
    return None
