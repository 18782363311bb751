"""CSV and TSV, with a tab, comma, semicolon or bar between cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from uniperceiver.data.formats import grid
from uniperceiver.data.formats.folders import find_class_file
from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import MEDIA_KINDS, MEDIA_SUFFIX, Annotations
from uniperceiver.errors import InputError
from uniperceiver.textfiles import MAX_LINE_LENGTH, numbered_lines

SEPARATORS = "\t,;|"
_LINE = re.compile(".*\n?")
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))  # It cannot be set for one reader.


def read(source: Source, text: str, need: Need | None) -> Annotations | None:
    """None unless the text has a header with known columns."""
    heads = _heads(source.path, text)
    header = grid.find_header(source, heads.values(), need)
    if not header or (header.columns.kind == "text" and source.path.suffix.lower() not in (".csv", ".tsv")):
        return None
    separator = next(each for each in heads if (header.line, header.names) in heads[each])
    return _read_below(source.path, text, separator, header)


def read_headerless(source: Source, text: str, need: Need | None) -> Annotations | None:
    """None unless the text has two columns: files, and their captions or labels."""
    for separator, head in _heads(source.path, text).items():
        if header := grid.imply_header(head, need):
            annotations = _read_below(source.path, text, separator, header)
            return replace(annotations, class_file=find_class_file(source.path.parent))
    return None


def unrecognised(source: Source, text: str, need: Need | None) -> InputError:
    rows = max(_heads(source.path, text).values(), key=lambda rows: sum(len(cells) > 1 for _, cells in rows))
    return grid.unrecognised(source, f"{source.path}, line", rows, need)


def split_rows(
    path: Path, text: str, separator: str, *, quoted: bool, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The untrimmed cells of each row that is not blank, with the line on which it starts."""
    end, done, opens = 0, 0, re.compile(rf'(?<![^{separator}]) *+"')
    for number, line in numbered_lines(path, text):
        end = text.index(line, end) + len(line)
        if number <= done:
            continue
        cells = line.split(separator)
        if quoted and '"' in line and opens.search(line):
            if found := _quoted_row(line, text, end - len(line), separator):
                cells, done = found, number + sum(cell.count("\n") for cell in found)
            elif strict and any(cell.lstrip().startswith('"') and cell.count('"') % 2 for cell in cells):
                raise InputError(
                    f"{path}, line {number}: a quote is opened and not closed. Close it, and write a quote inside a "
                    'quoted cell as "".'
                )
        if any(map(str.strip, cells)):
            yield number, cells


def _quoted_row(line: str, text: str, start: int, separator: str) -> list[str] | None:
    """The row that starts on a line, as `csv` reads it, or else as people type it: with \\" or a space after a cell."""
    typed = re.sub(rf'(?<=") ++(?![^{separator}])', "", line).replace('\\"', '""')
    for rest in ((match[0] for match in _LINE.finditer(text, start)), [typed]):
        with suppress(csv.Error):
            cells = next(csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True))
            # After a stray quote, the following rows run into one cell until the next quote.
            if not any("\n" in c and re.search(rf"\n.{{0,300}}?{MEDIA_SUFFIX} *[{separator}]", c) for c in cells):
                return cells
    return None


def _heads(path: Path, text: str) -> dict[str, grid.Grid]:
    """The trimmed cells of the first rows, under each separator. A title may have a stray quote."""
    top = "\n".join(line[:100_000] for line in text[:MAX_LINE_LENGTH].split("\n", 2000)[:2000])
    rows = {each: islice(split_rows(path, top, each, quoted=True, strict=False), grid.HEAD) for each in SEPARATORS}
    return {each: [(line, [cell.strip() for cell in cells]) for line, cells in rows[each]] for each in SEPARATORS}


def _read_below(path: Path, text: str, separator: str, header: grid.Header) -> Annotations:
    above = [match[0] for match in islice(_LINE.finditer(text), header.line)]
    body, quoted = "\n" * header.line + text[sum(map(len, above)) :], True
    if separator in "\t|":  # Much is written without CSV's quoting, and then a quote is a letter like any other.
        quoted = '"' in body and '"' not in re.sub(
            rf'(?<![^{separator}\n]) *+"(?:[^"]++|"")*+" *+(?![^{separator}\n])', "", body
        )
        if separator == "\t" and header.columns.kind not in MEDIA_KINDS:
            # GLUE has whole sentences in quotes. A writer that quotes gives itself away by doubling them.
            quoted = quoted and ('""' in body or '"' in above[-1])
    try:
        rows = split_rows(path, body, separator, quoted=quoted)
        return grid.read(path, f"{path}, line", _mended(rows, separator, header), header)
    except InputError:
        if not quoted or separator in ",;":
            raise
        return grid.read(path, f"{path}, line", split_rows(path, body, separator, quoted=False), header)


def _mended(
    rows: Iterable[tuple[int, list[str]]], separator: str, header: grid.Header
) -> Iterator[tuple[int, list[str]]]:
    last, positions = grid.width(header.names) - 1, header.columns.positions
    ends_in_prose = separator in ",;" and last in (*positions.get("captions", ()), *positions.get("texts", ()))
    is_flickr30k = header.names == ["image_name", "comment_number", "comment"]
    for line, cells in rows:
        # Prose has a space after a comma and a separator has none, which tells an unquoted comma from a new cell.
        if ends_in_prose and len(cells) > last + 1 and not cells[last].startswith(" "):
            extra = cells[last + 1 : grid.width(cells)]
            if all(cell.startswith(" ") for cell in extra):
                cells[last:] = [separator.join([cells[last], *extra])]
        elif is_flickr30k and len(cells) == 2:  # One published row has spaces in place of its second bar.
            cells[1:] = cells[1].strip().split("  ", 1)
        yield line, cells
