"""Splitting delimited text into cells.

The `csv` module cannot serve: after a stray quote it takes the following rows into one cell without a word, and its
limit on a cell's length is global.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from uniperceiver.data.entries import MEDIA_SUFFIX
from uniperceiver.errors import InputError
from uniperceiver.textfiles import MAX_LINE_LENGTH

SEPARATORS = "\t,;|"


def split_rows(
    path: Path, text: str, separator: str, *, quoted: bool, line: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """The untrimmed cells of each row that is not blank, with the line on which it starts. `text` starts on `line`."""
    mark = re.escape(separator)
    after = rf" *+(?={mark}|\n|\Z)"
    doubled = re.compile(rf' *+"((?:[^"]++|"")*+)"{after}')
    escaped = re.compile(rf' *+"((?:[^"\\\n]++|\\.)*+)"{after}')
    bare = re.compile(rf"[^{mark}\n]*")
    next_row = re.compile(rf"\n[^\n]{{0,300}}?{MEDIA_SUFFIX} *{mark}")
    position = 0
    while position < len(text):
        start, end = position, text.find("\n", position)
        end = len(text) if end < 0 else end
        if end - start > MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {line}: longer than {MAX_LINE_LENGTH:,} characters. Split the line.")
        if not quoted or text.find('"', start, end) < 0:
            cells, position = text[start:end].split(separator), end + 1
        else:
            cells = []
            while not cells or text[position - 1 : position] == separator:
                if (match := doubled.match(text, position)) and not next_row.search(match[1]):
                    cells.append(match[1].replace('""', '"'))
                elif match := escaped.match(text, position):
                    cells.append(re.sub(r'\\(["\\])', r"\1", match[1]))
                else:
                    match = bare.match(text, position)
                    assert match
                    cells.append(match[0])
                    if match[0].lstrip().startswith('"') and match[0].count('"') % 2:
                        raise InputError(
                            f"{path}, line {line}: a quote is opened and not closed. Close it, and write a quote "
                            'inside a quoted cell as "".'
                        )
                position = match.end() + 1
        if any(cell.strip() for cell in cells):
            yield line, cells
        line += text.count("\n", start, position)


def uses_quoting(path: Path, text: str, separator: str) -> bool:
    """Whether text was written with CSV's quoting. With tabs or bars much is not, and then a quote is a letter."""
    if separator in ",;":
        return True
    if '"' not in text:
        return False
    rest = re.sub(rf'(?<![^{separator}\n]) *+"(?:[^"]++|"")*+" *+(?![^{separator}\n])', "", text)
    try:
        return '"' not in rest and all(split_rows(path, text, separator, quoted=True))
    except InputError:
        return False
