"""Text files with no header: token files, "path label" lists, headerless GLUE, DAQUAR's pairs and plain text."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from uniperceiver.data.columns import Columns, unknown_columns
from uniperceiver.data.delimited import SEPARATORS, split_rows, uses_quoting
from uniperceiver.data.entries import MEDIA_SUFFIX, Entry, Reading, captions_or_labels, is_media_name
from uniperceiver.data.read_labels import find_class_file
from uniperceiver.data.read_tables import MAX_TITLE_ROWS, Header, first_rows, read_rows
from uniperceiver.data.records import Need, Source
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines

_TOKEN = re.compile(rf'\s*+"?([^\t]{{1,500}}?{MEDIA_SUFFIX}(?:\.\d)?|[^\s#]++)#(?:enc#)?\d+"?(?:[\t ,;|](.*))?')
_SPACED = re.compile(rf"\s*+([^\t]{{1,500}}?{MEDIA_SUFFIX})(?::? ++(?![,;|])([^\t]*+)\s*+)?")
_BARE_NAME = re.compile(r"\s*+((?=\S*[\d/])\S++)\s++([^\t]*+)\s*+")
_IMAGENET_22K = re.compile(r"\s*+(n\d{8})\s++(\d++)\s++(\d++)\s*")
_DAQUAR = re.compile(r"(.*?)(?: (?:in|on|of)(?: the| this)?)? (image\d+) ?\?\s*")
_GLUE_LABEL = re.compile(r"-?\d+|entailment|not_entailment|neutral|contradiction")
# Width of a row: the positions of its sentences and its label. RTE and QNLI, MRPC, QQP, MNLI's train and dev.
_GLUE = {3: ([0, 1], 2), 4: ([1, 2], 3), 5: ([3, 4], 0), 6: ([3, 4], 5), 12: ([8, 9], 11), 16: ([8, 9], 15)}


def read_plain_text(path: Path, text: str) -> Reading:
    """A record for each line that is not blank."""
    lines = numbered_lines(path, text)
    return Reading("text", [Entry(f"{path}, line {number}", texts=(line.strip(),)) for number, line in lines])


def read_headerless(source: Source, text: str, need: Need | None) -> Reading:
    """Recognise a file by the shape of its rows, or say which columns it seems to have."""
    path = source.path
    head = [line[:5000] for _, line in islice(numbered_lines(path, text), MAX_TITLE_ROWS)]
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if not source.columns:
        if need in (None, "captions") and _mostly(_TOKEN, head):
            return _read_pairs(path, text, _TOKEN, "captions")
        if need in (None, "label") and _mostly(_IMAGENET_22K, head):
            return _read_pairs(path, text, _IMAGENET_22K, "label")
        if need in (None, "question") and _mostly(_DAQUAR, head[::2]):
            return _read_daquar(path, text)
        if need in (None, "labelled_text") and (reading := _read_glue(path, text)):
            return reading
        if need in (None, "captions", "label"):
            if reading := _read_file_table(path, text, need):
                return reading
            if _mostly(_SPACED, head) and any((match := _SPACED.fullmatch(line)) and match[2] for line in head):
                return _read_pairs(path, text, _SPACED, need)
            if need and path.suffix.lower() != ".csv" and all(map(_BARE_NAME.fullmatch, head)):
                return _read_pairs(path, text, _BARE_NAME, need)
        names_files = 2 * sum(bool(re.search(MEDIA_SUFFIX + r"\b", line)) for line in head) >= len(head)
        if need is None and not is_table and not names_files:
            return read_plain_text(path, text)
    # The likeliest header is the first of the fullest rows, under the separator that splits the most lines.
    tables = [first_rows(path, text, separator) for separator in SEPARATORS]
    rows = max(tables, key=lambda rows: sum(len(cells) > 1 for _, cells in rows))
    line, names = max(rows[:10], key=lambda row: sum(map(bool, row[1])), default=(1, []))
    if any(map(is_media_name, names)) and not source.columns:
        raise InputError(
            f"{path}, line {line}: cannot tell what {', '.join(names)[:120]!r} holds. Give each file a caption, a "
            "label, or a question and answer, and name the columns in a header row such as: image,caption"
        )
    raise unknown_columns(f"{path}, line {line}", names, source.columns, need)


def _mostly(pattern: re.Pattern[str], lines: Sequence[str]) -> bool:
    return 2 * sum(pattern.fullmatch(line) is not None for line in lines) >= len(lines) > 0


def _read_pairs(path: Path, text: str, pattern: re.Pattern[str], need: Need | None) -> Reading:
    """Lines of a name and then one text, in which quotes and separators are letters like any other."""
    pairs: list[tuple[str, str, str]] = []
    for number, line in numbered_lines(path, text):
        match = pattern.fullmatch(line)
        if line.lstrip().startswith("# ") or (not match and not pairs and not re.search(MEDIA_SUFFIX, line)):
            continue
        if not match or match[2] is None:
            raise InputError(f"{path}, line {number}: expected a file name and then its text. Complete or remove it.")
        name, value = match[1], match[2].strip()
        if pattern is _IMAGENET_22K:
            name, value = f"{name}/{name}_{value}.JPEG", match[3]
        pairs.append((f"{path}, line {number}", name, value))
    kind = need or captions_or_labels([value for _, _, value in pairs])
    if kind == "captions":
        return Reading(kind, [Entry(origin, name, captions=(value,)) for origin, name, value in pairs])
    for origin, _, value in pairs:
        if re.fullmatch(r"-?\d+(\s+-?\d+)+", value):
            raise InputError(f"{origin}: has several numbers after the file. Keep only its label.")
    entries = [Entry(origin, name, label=value or None) for origin, name, value in pairs]
    return Reading(kind, entries, class_file=find_class_file(path.parent))


def _read_file_table(path: Path, text: str, need: Need | None) -> Reading | None:
    """Two columns, of which one holds file names."""
    for separator in SEPARATORS:
        rows = first_rows(path, text, separator)
        full = [(line, cells) for line, cells in rows if sum(map(bool, cells)) > 1]
        if not full or not any(map(is_media_name, full[0][1])):
            continue  # With a full row above the data there is a header, and its names are not known.
        first, cells = full[0]
        used = [at for at, cell in enumerate(cells) if cell]
        file = next(at for at in used if is_media_name(cells[at]))
        if file not in used[:2] or min(sum(map(bool, cells)) for _, cells in full) > 2:
            continue
        other = used[1] if file == used[0] else used[0]
        body = text.split("\n", first - 1)[-1]
        quoted = uses_quoting(path, body, separator)
        table = list(split_rows(path, body, separator, quoted=quoted, line=first))
        kind = need or captions_or_labels([cells[other] for _, cells in table if other < len(cells)])
        names = ["file" if at == file else kind if at == other else "" for at in range(used[1] + 1)]
        reading = read_rows(path, table, Header(0, separator, names, Columns(kind, {"file": [file], kind: [other]})))
        return Reading(kind, reading.entries, class_file=find_class_file(path.parent))
    return None


def _read_glue(path: Path, text: str) -> Reading | None:
    head = [cells for _, cells in islice(split_rows(path, text, "\t", quoted=False), MAX_TITLE_ROWS)]
    width = len(head[0]) if head else 0
    if head and any(is_media_name(cell) and (width < 4 or " " not in cell.strip()) for cell in head[0]):
        return None
    layouts = [_GLUE[width]] if width in _GLUE else []
    if width == 2:
        layouts = [([0], 1), ([1], 0)]
    elif width == 4 and head[0][2].strip() in ("", "*", "?", "??", "*?", "?*"):  # CoLA, with its authors' marks.
        layouts = [([3], 1)]
    elif width == 3 and all(cells[0].strip().isdigit() for cells in head):
        layouts = [([1], 2), ([1, 2], 0)]
    for texts, label in layouts:
        if all(_GLUE_LABEL.fullmatch(cells[label].strip()) for cells in head if len(cells) == width):
            names = ["sentence" if at in texts else "label" if at == label else "other" for at in range(width)]
            header = Header(0, "\t", names, Columns("labelled_text", {"texts": texts, "label": [label]}))
            return read_rows(path, split_rows(path, text, "\t", quoted=False), header)
    return None


def _read_daquar(path: Path, text: str) -> Reading:
    """A question that names its image, then its answer on the next line."""
    entries, lines = [], numbered_lines(path, text)
    for number, line in lines:
        origin, image, answer = f"{path}, line {number}", re.search(r"\bimage\d+\b", line), next(lines, None)
        if not image or not answer or _DAQUAR.fullmatch(answer[1][:5000]):
            raise InputError(f"{origin}: expected a question about an image, then its answer on the next line.")
        question = match[1] + "?" if (match := _DAQUAR.fullmatch(line)) else line
        entries.append(Entry(origin, image[0], question=question.strip(), answers=(answer[1].strip(),)))
    return Reading("question", entries)
