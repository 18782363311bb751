"""Tables with a header row, with any usual separator and with titles above the header."""

import ast
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from uniperceiver.data.columns import Columns, choose_columns
from uniperceiver.data.delimited import SEPARATORS, split_rows, uses_quoting
from uniperceiver.data.entries import MEDIA_KINDS, MEDIA_SUFFIX, Reading, is_media_name, plain
from uniperceiver.data.records import Need, Source
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines

MAX_TITLE_ROWS = 50
MAX_COLUMNS = 5000
_MAX_HEADER_LENGTH = 100_000
_FILE = re.compile(MEDIA_SUFFIX + r"\b")
_STRING = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
_LIST = re.compile(rf"\[\s*+(?:{_STRING}\s*+(?:,\s*+)?)*+\]")
# One row of Flickr30k's published results.csv has spaces in place of the bar after the caption's number.
_FLICKR30K = ["image_name", "comment_number", "comment"]
_NUMBERED_CAPTION = re.compile(r"(\d++) {2,}+(.+)")


@dataclass(frozen=True)
class Header:
    """The row that names the columns."""

    line: int
    separator: str
    names: list[str]
    columns: Columns


def first_rows(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    """The trimmed cells of the first rows. A line with a stray quote, as a title may be, is split as it stands."""
    head = dict(islice(numbered_lines(path, text), 200))
    numbers, rows, next_line = list(head), [], 0
    for at, number in enumerate(numbers):
        if number < next_line:
            continue
        lines = [head[number][:_MAX_HEADER_LENGTH]]
        if lines[0].count('"') % 2:  # A quoted cell may go on over the next lines.
            lines += [head[later][:2000] for later in numbers[at + 1 : at + 50]]
        try:
            _, cells = next(split_rows(path, "\n".join(lines), separator, quoted=True), (0, []))
        except InputError:
            cells = lines[0].split(separator)
        next_line = numbers[at + sum(cell.count("\n") for cell in cells)] + 1
        if any(cells := [cell.strip() for cell in cells]):
            rows.append((number, cells))
        if len(rows) == MAX_TITLE_ROWS + 20:
            break
    return rows


def find_header(source: Source, text: str, need: Need | None) -> Header | None:
    """The row near the top that names the most fields."""
    best, best_score = None, (0, 0, 0)
    for separator in SEPARATORS:
        rows = first_rows(source.path, text, separator)
        for at, (line, names) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
            files = [name for name in names if is_media_name(name)]
            if any(name.count(" ") < 2 for name in files) and sum(map(bool, names)) > 1:
                break  # The data has begun. A title may mention a file too, but in a phrase.
            if files or len(names) > MAX_COLUMNS or (best and _names_file(rows, best.line, line)):
                continue
            if best and "".join(names).count('"') % 2:
                continue  # The start of a quoted cell, split with the wrong separator.
            if len(names) == 1 and (need not in (None, "text") or source.path.suffix.lower() not in (".csv", ".tsv")):
                continue
            below = [cells for _, cells in rows[at + 1 : at + 20]]
            columns = choose_columns(names, below, source.columns, need)
            if columns is None:
                continue
            if columns.kind == "text" and any(len(cells) == len(names) and all(cells) for _, cells in rows[:at]):
                continue  # One word is weak evidence: this is a row of data in which a cell reads "text".
            named = {at for positions in columns.positions.values() for at in positions if names[at]}
            score = (len(named), len(names), line if columns.kind in MEDIA_KINDS else -line)
            if best is None or score > best_score:
                best, best_score = Header(line, separator, names, columns), score
    return best


def _names_file(rows: list[tuple[int, list[str]]], header_line: int, line: int) -> bool:
    """Whether a file is named after a header and up to this line, which is then data however it is split."""
    return any(_FILE.search(cell) for number, cells in rows if header_line < number <= line for cell in cells)


def read_table(path: Path, text: str, header: Header) -> Reading:
    """The rows below a header."""
    for field in ("file", "label", "question"):
        keys = [plain(header.names[at]) for at in header.columns.positions.get(field, ())]
        if len(set(keys)) < len(keys):
            raise InputError(f"{path}, line {header.line}: two columns are named {keys[0]!r}. Rename or remove one.")
    *above, body = (text + "\n").split("\n", header.line)
    quoted = uses_quoting(path, body, header.separator)
    if header.separator == "\t" and header.columns.kind not in MEDIA_KINDS:
        # GLUE has whole sentences in quotes. A writer that quotes gives itself away by doubling them.
        quoted = quoted and ('""' in body or '"' in above[-1])
    rows = split_rows(path, body, header.separator, quoted=quoted, line=header.line + 1)
    return read_rows(path, rows, header)


def read_rows(path: Path, rows: Iterable[tuple[int, list[str]]], header: Header) -> Reading:
    """Make entries of rows, refusing those whose cells do not line up with the header."""
    columns, names, entries = header.columns, header.names, []
    width, needed = max(len(_without_padding(names)), columns.width), columns.width
    lists = [at for field in ("captions", "answers") for at in columns.positions.get(field, ())]
    prose = [at for field in ("captions", "texts") for at in columns.positions.get(field, ())]
    for line, raw in rows:
        origin = f"{path}, line {line}"
        cells: list[Any] = [cell.strip() for cell in raw]
        if cells == names or _is_remark(cells, columns):
            continue
        if any(cells[width:]):
            # Prose has a space after a comma and a separator has none, which tells an unquoted comma from a new cell.
            extra = _without_padding(raw)[width:]
            is_prose = width - 1 in prose and not raw[width - 1].startswith(" ")
            if not (is_prose and header.separator in ",;" and all(cell.startswith(" ") for cell in extra)):
                raise InputError(
                    f"{origin}: has {width + len(extra)} cells where {width} are expected. "
                    f"Put quotes around a text that holds {header.separator!r}."
                )
            cells[width - 1 :] = [header.separator.join([raw[width - 1], *extra]).strip()]
        if names == _FLICKR30K and len(cells) == 2 and (match := _NUMBERED_CAPTION.fullmatch(cells[1])):
            cells[1:] = match.groups()
        if len(cells) < needed:
            raise InputError(
                f"{origin}: has {len(cells)} of the {width} cells expected ({', '.join(names[:width])[:200]}). "
                "Complete the row or remove it."
            )
        for at in lists:
            if at < len(cells) and cells[at].startswith("["):
                cells[at] = _as_list(cells[at])
        entries.append(columns.entry(cells, origin))
    return Reading(columns.kind, entries)


def _without_padding(cells: list[str]) -> list[str]:
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]


def _is_remark(cells: list[str], columns: Columns) -> bool:
    """A comment, a total, or the rule under a header. In a table of sentences, these could be data."""
    if columns.kind not in MEDIA_KINDS:
        return cells[0].startswith("#") and len(cells) < columns.width
    if cells[0].startswith("#"):
        return cells[0].startswith("# ") or (len(cells) < columns.width and not is_media_name(cells[0]))
    if cells[0].rstrip(":").casefold() in ("total", "grand total"):
        return not any(map(is_media_name, cells))
    return not any(cell.strip("-=: ") for cell in cells)


def _as_list(cell: str) -> str | list[str]:
    """pandas writes a list of texts into a cell as Python prints it, and an array likewise without commas."""
    if not _LIST.fullmatch(cell):
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # About backslashes that escape nothing.
            texts = [ast.literal_eval(text) for text in re.findall(_STRING, cell)]
        return [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
    except (SyntaxError, ValueError):
        return cell
