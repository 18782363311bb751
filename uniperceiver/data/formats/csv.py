"""CSV and TSV, with a tab, comma, semicolon or bar between cells."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from uniperceiver.data.formats import grid
from uniperceiver.data.rows import MEDIA_KINDS, MEDIA_SUFFIX, Annotations
from uniperceiver.errors import InputError
from uniperceiver.textfiles import MAX_LINE_LENGTH

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))  # It cannot be set for one reader.


def heads(path: Path, text: str) -> dict[str, grid.Grid]:
    """The first rows under each separator."""
    top = text[:MAX_LINE_LENGTH]
    return {each: list(islice(split_rows(path, top, each, strict=False), grid.HEAD)) for each in "\t,;|"}


def read(path: Path, text: str, separator: str, header: grid.Header) -> Annotations:
    """The rows below a header."""
    quoted = True
    if separator in "\t|":  # Much is written without CSV's quoting, and then a quote is a letter like any other.
        body = text.split("\n", max(header.line - 1, 0))[-1]
        cell = rf'(?<![^{separator}\n]) *+"(?:[^"]++|"")*+"(?![^{separator}\n])'
        quoted = '"' not in re.sub(cell, lambda match: '"' if _swallows_rows(match[0], separator) else "", body)
        if header.columns.kind not in MEDIA_KINDS:
            # GLUE has whole sentences in quotes. A writer that quotes gives itself away by doubling them.
            quoted = quoted and ('""' in body or body.startswith('"'))
    if header.names == ["image_name", "comment_number", "comment"]:  # A row of Flickr30k lacks its second bar.
        text = re.sub(r"(?m)^(\w+\.jpg\| \d)  ", r"\1|", text)
    return grid.read(path, f"{path}, line", split_rows(path, text, separator, quoted, header.line), header)


def split_rows(
    path: Path, text: str, separator: str, quoted: bool = True, skip: int = 0, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The trimmed cells of each row that is not blank, after `skip` lines, with the line on which it starts."""
    lines = islice((match[0] for match in re.finditer(".*\n?", text)), skip, None)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, line = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if strict and reader.line_num > line and any(_swallows_rows(cell, separator) for cell in cells):
                raise csv.Error("the next rows run into this one")
            if any(cells := [cell.strip() for cell in cells]):
                yield skip + line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {skip + line}: a quote is opened and not closed at the end of its cell ({error}). "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        ) from error


def _swallows_rows(cell: str, separator: str) -> bool:
    """After a stray quote, the following rows run into one cell until the next quote."""
    return "\n" in cell and re.search(rf"\n.{{0,300}}?{MEDIA_SUFFIX} *[{separator}]", cell) is not None
