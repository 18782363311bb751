"""Excel workbooks. Sheets that are named after splits are those splits; otherwise the first with known columns."""

import logging
import math
import re
from dataclasses import replace
from datetime import datetime
from typing import Any

from uniperceiver.data.formats import grid
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations
from uniperceiver.data.split_names import splits_in
from uniperceiver.errors import InputError, import_extra

logger = logging.getLogger(__name__)


def read(source: Source, need: Need | None) -> Annotations:
    sheets = _sheets(source)
    found: dict[str, Annotations] = {}
    for name, rows in sheets.items():
        head = rows[: grid.HEAD]
        if header := grid.find_header(source, head, need) or (not source.columns and grid.imply_header(head, need)):
            if not found or (splits_in(name) and all(map(splits_in, found))):
                below = [row for row in rows if row[0] > header.line]
                found[name] = grid.read(source.path, f"{source.path}, sheet {name}, row", below, header)
                need = found[name].kind
            else:
                logger.warning(
                    "%s: the sheet %s is left out. Name sheets train, val or test to read several.", source.path, name
                )
    if not found:
        name = max(sheets, key=lambda name: len(sheets[name]), default="")
        raise grid.unrecognised(source, f"{source.path}, sheet {name}, row", sheets.get(name, []), need)
    splits = {name: min(splits_in(name)) if len(found) > 1 else None for name in found}
    joined = [replace(row, split=row.split or splits[name]) for name in found for row in found[name].rows]
    return Annotations(need or "captions", joined)


def _sheets(source: Source) -> dict[str, grid.Grid]:
    """The visible sheets. A formula gives the value that was saved with it."""
    openpyxl = import_extra("openpyxl", "xlsx", f"Reading {source.path.name}")
    try:
        book = openpyxl.load_workbook(source.path, data_only=True)
    except Exception as error:  # The errors of its zip, XML and own layers have no common base.
        raise InputError(f"{source.path} is not a workbook that can be read ({error}). Save it again.") from error
    sheets = {}
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        rows = [[*map(_text, row)] for row in sheet.iter_rows()]
        for merged in sheet.merged_cells.ranges:  # Only the first of these cells holds the value that all show.
            for row in filter(any, rows[merged.min_row : merged.max_row]):
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        sheets[sheet.title] = [(number, cells) for number, cells in enumerate(rows, 1) if any(cells)]
    return sheets


def _text(cell: Any) -> str:
    """What the cell shows, unless that is rounded, and without a currency: 7 for 7.0, 007, 8.70 or 20%.

    A date is written as 2024-03-31, since its usual format stands for whichever the reader's country has.
    """
    value = int(cell.value) if isinstance(cell.value, float) and cell.value.is_integer() else cell.value
    form = re.sub(r'"[^"]*"|\[[^]]*]|[_*\\].|[ $€£¥]', "", cell.number_format).partition(";")[0]
    if type(value) in (int, float) and (zeros := re.fullmatch(r"(?:#,##)?(0+(?:\.(0+))?)(%?)", form)):
        scale = 100 if zeros[3] else 1
        shown = f"{value * scale:0{len(zeros[1])}.{len(zeros[2] or '')}f}"
        value = shown + zeros[3] if math.isclose(float(shown), value * scale, rel_tol=1e-14) else value
    text = str(value).removesuffix(" 00:00:00" if isinstance(value, datetime) else "")
    return "" if value is None else text.replace("_x000D_", "").replace("\r\n", "\n").strip()
