"""Excel workbooks. Sheets that are named after splits are those splits; otherwise the first with known columns."""

import logging
from dataclasses import replace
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
        if header := grid.find_header(source, [head], need) or (not source.columns and grid.imply_header(head, need)):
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
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    rows = {sheet.title: enumerate(([*map(_text, row)] for row in sheet.iter_rows()), 1) for sheet in visible}
    return {name: [(number, cells) for number, cells in rows[name] if any(cells)] for name in rows}


def _text(cell: Any) -> str:
    """What the cell shows: 7 for 7.0, and 007 under the format 000."""
    value = int(cell.value) if isinstance(cell.value, float) and cell.value.is_integer() else cell.value
    if type(value) is int and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n").strip()
