"""`--out`: a file of results that grows a row at a time, so that a second call can go on where the first stopped."""

import csv
import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

from filelock import FileLock

from uniperceiver.errors import InputError
from uniperceiver.fields.values import as_text
from uniperceiver.files import strict_json

_REMARKS = ("task", "familiar", "fits")
_OWN_COLUMNS = ("file", "page", "finish_reason", *_REMARKS, "error")
_OPENINGS = b'{"file": ', "\ufefffile,page,".encode()
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[\d.,]+")

logger = logging.getLogger(__name__)


class RowFile:
    """JSON Lines or CSV. Several processes may add to it at once.

    Args:
        key: what holds the result in a row.
        request: all that decides the results. A file that answers another is refused.
        columns: for each key that may hold a result, the names of its values, which get a column each; none for a
            text. By default they are those of the first result.
    """

    def __init__(self, path: Path, key: str, request: object, columns: Mapping[str, list[str]] | None = None) -> None:
        if path.suffix.lower() not in (".jsonl", ".csv"):
            raise InputError(f"--out {path} must end in .jsonl or .csv.")
        self.path, self.key, self.columns, self.is_csv = path, key, columns or {}, path.suffix.lower() == ".csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock, self._waiting = FileLock(path.with_name(f".{path.name}.lock")), list[dict[str, Any]]()
        with self._lock:
            rows = ((self._digest(row), bool(row.get("error"))) for row in self._stored())
            self._done, note = dict(rows), path.with_name(f".{path.name}.request")
            """For each file and page that has a row, whether that is an error."""
            digest = blake2b(ascii(request).encode(), digest_size=12).hexdigest()
            if self._done and note.exists() and note.read_text() != digest:
                raise InputError(f"{path} holds the results of another model, question or option. Name another file.")
            note.write_text(digest)
        self.earlier_errors = sum(self._done.values())
        if self._done:
            notice = "%s has %d rows already, %d of them errors. Going on with the files that it lacks."
            logger.info(notice, path, len(self._done), self.earlier_errors)

    def has(self, row: Mapping[str, Any]) -> bool:
        """Whether an earlier call wrote a row for this file and page."""
        return self._digest({**row, "file": _cell(row["file"])} if self.is_csv else row) in self._done

    def add(self, row: dict[str, Any]) -> None:
        if self.is_csv and not self.columns and isinstance(row.get(self.key), dict):
            self.columns = {self.key: list(row[self.key])}
        self._waiting.append(row)
        if not self.is_csv or "error" not in row:  # An error does not show the columns.
            self.flush()

    def flush(self) -> None:
        rows, self._waiting = self._waiting, []
        with self._lock, self.path.open("ab") as file:
            text = self._as_csv(rows) if self.is_csv else "".join(f"{strict_json(row)}\n" for row in rows)
            file.write(text.encode(errors="backslashreplace") if rows else b"")

    def _as_csv(self, rows: list[dict[str, Any]]) -> str:
        columns = self.columns or ({} if self.key in _REMARKS else {self.key: []})
        own = [each for key, names in columns.items() for each in [_column(key, name) for name in names] or [key]]
        own += [f"confidence/{name}" for name in columns.get("fields", ())]
        own += ["finish_reason"] * bool(columns.keys() - {"scores"})
        header = ["file", "page", *map(_cell, dict.fromkeys(own)), "error"]
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            stored = next(csv.reader(file), None)
        if stored is None:  # Errors alone do not show which remarks later rows will have.
            header[-1:-1] = [name for name in _REMARKS if name in rows[-1] or "error" in rows[-1]] if rows else []
        cells = [{_cell(name): _cell(value) for name, value in self._flat(row).items()} for row in rows]
        needed = header if self.columns else []  # With no result, the labels are not known.
        if not {*needed, *(name for each in cells for name in each)} <= set(stored or header):
            raise InputError(f"{self.path} has other columns than these results. Name another file, or use .jsonl.")
        writer = csv.DictWriter(text := io.StringIO(), stored or header)
        if stored is None:
            text.write("\ufeff")  # Without this mark, Excel misreads all but ASCII.
            writer.writeheader()
        writer.writerows(cells)
        return text.getvalue()

    def _flat(self, row: dict[str, Any]) -> dict[str, Any]:
        """A list or an object stays in one cell, as JSON, and has the confidence of its least sure value."""
        flat = {name: value for name, value in row.items() if not isinstance(value, dict)}
        for key in (key for key in self.columns if isinstance(row.get(key), dict)):
            flat |= {_column(key, name): value for name, value in row[key].items()}
        for pointer, chance in row.get("confidence", {}).items():
            name = f"confidence/{pointer.split('/')[1].replace('~1', '/').replace('~0', '~')}"
            flat[name] = min(chance, flat.get(name, 1.0))
        return flat

    def _stored(self) -> Iterator[Mapping[str, Any]]:
        """Its rows. Half a row at its end, left by a process that was killed, is removed."""
        if not self.path.exists():
            return
        with self.path.open("r+b") as file:
            opening, whole = file.read(13), 0
            file.seek(0)
            lines = (line.decode("utf-8-sig", "replace") for line in iter(file.readline, b""))
            rows = csv.DictReader(lines, strict=True) if self.is_csv else map(json.loads, filter(str.strip, lines))
            try:
                for row in rows:
                    is_ours = isinstance(row, dict) and "file" in row and row.keys() & {self.key, "error"}
                    if not is_ours or (self.is_csv and "page" not in row):
                        raise self._foreign()
                    if self.is_csv and row["error"] is None and not file.peek(1):
                        break  # The last row lacks its last columns.
                    whole = file.tell()
                    yield row
            except InputError:
                raise
            except (ValueError, csv.Error):
                pass  # What follows the whole rows is judged below.
            if self.is_csv and not whole and opening.startswith(_OPENINGS):
                file.seek(0)
                whole = len(file.readline())  # The header.
            file.seek(whole)
            rest, ending = file.read(), b"\r\n" if self.is_csv else b"\n"
            if rest.strip() and (ending in rest or rest.endswith(b"\n") or not opening.startswith(_OPENINGS)):
                raise InputError(f"{self.path} cannot be read from {rest[:40]!r} on. Mend it, or name another file.")
            if rest.strip():
                logger.warning("Removing half a row from the end of %s.", self.path)
                file.truncate(whole)
            elif whole and file.seek(-1, os.SEEK_END) and file.read(1) != b"\n":
                file.write(b"\n")

    def _digest(self, row: Mapping[str, Any]) -> bytes:
        name = os.path.abspath(str(row["file"]).removeprefix("'" * self.is_csv))
        return blake2b(f"{name}\0{row.get('page') or ''}".encode(errors="backslashreplace"), digest_size=12).digest()

    def _foreign(self) -> InputError:
        return InputError(f"{self.path} holds something other than this command's results. Name another file.")


def _column(key: str, name: str) -> str:
    return f"{key}/{name}" if name in _OWN_COLUMNS or name.startswith("confidence/") else name


def _cell(value: Any) -> str:
    """A spreadsheet would run a text that starts like a formula, so such a one gets an apostrophe in front."""
    text = "" if value is None else as_text(value)
    return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
