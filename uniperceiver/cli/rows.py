"""`--out`: a file of results that grows a row at a time, so that a second call can go on where the first stopped."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

from filelock import FileLock

from uniperceiver.errors import InputError
from uniperceiver.files import strict_json

_OWN_COLUMNS = ("file", "page", "finish_reason", "error")
_OPENINGS = b'{"file": ', "\ufefffile,page,".encode()
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[\d.,]+")


class RowFile:
    """JSON Lines or CSV. Several processes may add to it at once.

    Args:
        key: what holds the result in a row.
        names: for a result with several values, those that get a column each. By default the first result's.
    """

    def __init__(self, path: Path, key: str, names: list[str] | None = None) -> None:
        if path.suffix.lower() not in (".jsonl", ".csv"):
            raise InputError(f"--out {path} must end in .jsonl or .csv.")
        self.path, self.key, self.names, self.is_csv = path, key, names, path.suffix.lower() == ".csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock, self._waiting = FileLock(path.with_name(f".{path.name}.lock")), list[dict[str, Any]]()
        with self._lock:
            self._done = {_digest(row["file"], row.get("page")) for row in self._stored()}

    def __len__(self) -> int:
        return len(self._done)

    def has(self, row: Mapping[str, Any]) -> bool:
        """Whether an earlier call wrote a row for this file and page."""
        return _digest(_cell(row["file"]) if self.is_csv else row["file"], row.get("page")) in self._done

    def add(self, row: dict[str, Any]) -> None:
        if self.is_csv and self.names is None and isinstance(row.get(self.key), dict):
            self.names = list(row[self.key])
        self._waiting.append(row)
        if not self.is_csv or self.names is not None or self.key != "scores":  # Or the columns are not yet known.
            self.flush()

    def flush(self) -> None:
        rows, self._waiting = self._waiting, []
        with self._lock, self.path.open("ab") as file:
            text = self._as_csv(rows) if self.is_csv else "".join(f"{strict_json(row)}\n" for row in rows)
            file.write(text.encode(errors="backslashreplace") if rows else b"")

    def _as_csv(self, rows: list[dict[str, Any]]) -> str:
        own = [self.key] if self.names is None else [self._column(name) for name in self.names]
        own += [f"confidence/{name}" for name in self.names or () if self.key == "fields"]
        header = ["file", "page", *map(_cell, own), *["finish_reason"] * (self.key != "scores"), "error"]
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            stored = next(csv.reader(file), None)
        cells = [{_cell(name): _cell(value) for name, value in self._flat(row).items()} for row in rows]
        if not {*header, *(name for each in cells for name in each)} <= set(stored or header):
            raise InputError(f"{self.path} has other columns than these results. Name another file, or use .jsonl.")
        writer = csv.DictWriter(text := io.StringIO(), stored or header)
        if stored is None:
            text.write("\ufeff")  # Without this mark, Excel misreads all but ASCII.
            writer.writeheader()
        writer.writerows(cells)
        return text.getvalue()

    def _column(self, name: str) -> str:
        return f"{self.key}/{name}" if name in _OWN_COLUMNS or name.startswith("confidence/") else name

    def _flat(self, row: dict[str, Any]) -> dict[str, Any]:
        """A list or an object stays in one cell, as JSON, and has the confidence of its least sure value."""
        flat = {name: value for name, value in row.items() if not isinstance(value, dict)}
        if isinstance(row.get(self.key), dict):
            flat |= {self._column(name): value for name, value in row[self.key].items()}
        for pointer, chance in row.get("confidence", {}).items():
            name = f"confidence/{pointer.split('/')[1].replace('~1', '/').replace('~0', '~')}"
            flat[name] = min(chance, flat.get(name, 1.0))
        return flat

    def _stored(self) -> Iterator[Mapping[str, Any]]:
        """Its rows. Half a row at its end, left by a process that was killed, is removed."""
        if not self.path.exists():
            return
        whole, is_cut = 0, False
        with self.path.open("rb") as file:
            lines = (line.decode("utf-8-sig", "replace") for line in iter(file.readline, b""))
            try:
                for row in csv.DictReader(lines, strict=True) if self.is_csv else map(json.loads, lines):
                    is_ours = isinstance(row, dict) and "file" in row and row.keys() & {self.key, "error"}
                    if not is_ours or (self.is_csv and "page" not in row):
                        raise self._foreign()
                    file.seek(-1, os.SEEK_CUR)
                    if is_cut := file.read(1) != b"\n":
                        break
                    whole = file.tell()
                    yield row
            except InputError:
                raise
            except (ValueError, csv.Error) as error:
                is_last = not file.read(1)
                file.seek(0)
                if not (is_cut := is_last and file.read(13).startswith(_OPENINGS)):
                    raise self._foreign() from error
        if is_cut:
            os.truncate(self.path, whole)

    def _foreign(self) -> InputError:
        return InputError(f"{self.path} holds something other than this command's results. Name another file.")


def _digest(file: object, page: object) -> bytes:
    return blake2b(f"{file}\0{page or ''}".encode(errors="backslashreplace"), digest_size=12).digest()


def _cell(value: Any) -> str:
    """A spreadsheet would run a text that starts like a formula, so such a one gets an apostrophe in front."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
