"""Rows of cells, as CSV files and workbooks hold them, with a header that may have titles above it."""

import ast
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from uniperceiver.data.columns import Columns, choose_columns, unknown_columns
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import MEDIA_KINDS, Annotations, captions_or_labels, is_media_name
from uniperceiver.errors import InputError

MAX_TITLE_ROWS, MAX_COLUMNS = 50, 5000
HEAD = MAX_TITLE_ROWS + 20
"""So many rows are enough to find the header."""

_STRING = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
_LIST = re.compile(rf'(?:\{{"choices": ?)?(\[\s*+(?:(?:{_STRING}|-?\d++)\s*+(?:,\s*+)?)*+\])\}}?')

Grid = list[tuple[int, list[str]]]
"""The trimmed cells of each row that is not blank, with its number."""


class Header(NamedTuple):
    line: int
    names: list[str]
    columns: Columns

    @property
    def known(self) -> int:
        """How many of its names stand for a field."""
        return len({at for positions in self.columns.positions.values() for at in positions if self.names[at]})


def find_header(source: Source, rows: Grid, need: Need | None) -> Header | None:
    """The row near the top that names the most fields."""
    headers = []
    for at, (line, names) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        files = [name for name in names if is_media_name(name)]
        if any(name.count(" ") < 2 for name in files) and sum(map(bool, names)) > 1:
            break  # The data has begun. A title may mention a file too, but in a phrase.
        if files or len(names) > MAX_COLUMNS or (len(names) == 1 and need not in (None, "text")):
            continue
        columns = choose_columns(names, [cells for _, cells in rows[at + 1 : at + 20]], source.columns, need)
        # One word is weak evidence: this may be a row of data in which a cell reads "text".
        if columns and not (columns.kind == "text" and any(len(c) == len(names) and all(c) for _, c in rows[:at])):
            headers.append(Header(line, names, columns))
    # Above the first file, rows are titles. Among sentences, a later row that looks like a header is data.
    ordered = headers[::-1] if any(header.columns.kind in MEDIA_KINDS for header in headers) else headers
    return max(ordered, key=lambda header: header.known, default=None)


def imply_header(rows: Grid, need: Need | None) -> Header | None:
    """For two columns with no header, of which one holds file names."""
    full = [(line, used) for line, cells in rows if len(used := [at for at, cell in enumerate(cells) if cell]) > 1]
    if need not in (None, "captions", "label") or not full or min(len(used) for _, used in full) > 2:
        return None
    line, (first, second, *_) = full[0]
    for file, other in ((first, second), (second, first)):
        if is_media_name(dict(rows)[line][file]):
            kind = need or captions_or_labels([cells[other] for at, cells in rows if at >= line and cells[other:]])
            names = ["file" if at == file else kind if at == other else "" for at in range(second + 1)]
            return Header(line - 1, names, Columns(kind, {"file": [file], kind: [other]}))
    return None


def unrecognised(source: Source, where: str, rows: Grid, need: Need | None) -> InputError:
    """The error for a grid with no header that fits. The likeliest header is the first of the fullest rows."""
    line, names = max(rows[:10], key=lambda row: sum(map(bool, row[1])), default=(1, []))
    if any(map(is_media_name, names)) and not source.columns:
        return InputError(
            f"{where} {line}: cannot tell what {', '.join(names)[:120]!r} holds. Give each file a caption, a "
            "label, or a question and answer, and name the columns in a header row such as: image,caption"
        )
    return unknown_columns(f"{where} {line}", names, source.columns, need)


def read(path: Path, where: str, rows: Iterable[tuple[int, list[str]]], header: Header) -> Annotations:
    """The rows below a header, which must line up with it. `where` and a row's number make its origin."""
    names, columns, found = header.names, header.columns, []
    for field in ("file", "label", "question", "fields"):
        keys = [names[at].casefold() for at in columns.positions.get(field, ())]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{where} {header.line}: two columns are named {twice[0]!r}. Rename or remove one.")
    needed, full = columns.width, max(columns.width, *(at for at, name in enumerate(names, 1) if name))
    lists = [at for field in ("captions", "answers", "label") for at in columns.positions.get(field, ())]
    for line, raw in rows:
        origin, cells = f"{where} {line}", list[Any](raw)
        if cells == names or _is_remark(cells, columns):
            continue
        if any(cells[full:]):
            raise InputError(f"{origin}: has {len(cells)} cells where {full} are expected. Put each text in quotes.")
        if len(cells) < needed:
            raise InputError(
                f"{origin}: has {len(cells)} of the {full} cells expected ({', '.join(names[:full])[:200]}). "
                "Complete the row or remove it."
            )
        for at in lists:
            if at < len(cells) and cells[at].startswith(("[", "{")):
                cells[at] = _as_list(cells[at])
        found.append(columns.row(path, cells, origin))
    return Annotations(columns.kind, found)


def _is_remark(cells: list[str], columns: Columns) -> bool:
    """A comment, a total, or the rule under a header. In a table of sentences, these could be data."""
    if columns.kind not in MEDIA_KINDS:
        return cells[0].startswith("#") and len(cells) < columns.width
    if cells[0].startswith("#"):
        names_a_file = len(cells) >= columns.width and any(map(is_media_name, cells[1:]))  # Such as "# 1042,a.jpg".
        return not names_a_file and (
            cells[0].startswith("# ") or len(cells) < columns.width and not is_media_name(cells[0])
        )
    is_total = cells[0].rstrip(":").casefold() in ("total", "grand total") and not any(map(is_media_name, cells))
    return is_total or not any(cell.strip("-=:") for cell in cells)


def _as_list(cell: str) -> str | list[str]:
    """pandas writes a list into a cell as Python prints it, and an array likewise without commas."""
    if not (match := _LIST.fullmatch(cell)):
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # About backslashes that escape nothing.
            texts = [str(ast.literal_eval(text)) for text in re.findall(rf"{_STRING}|-?\d+", match[1])]
        return [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
    except (SyntaxError, ValueError):
        return cell
