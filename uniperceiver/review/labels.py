"""The file of labels: JSON Lines that training reads as they are, with a row for each picture that was checked."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from uniperceiver.errors import InputError
from uniperceiver.fields.schema import properties_of
from uniperceiver.fields.values import field_of, leaves, with_leaves
from uniperceiver.files import atomic_file, check_version
from uniperceiver.review.job import KEYS, Job
from uniperceiver.textfiles import read_text

FORMAT_VERSION = 1
_MOST_HINTS = 500
_LEAST_LETTERS = 4
"""Of a value that is offered again. Dates and amounts that look alike are different."""

Row = dict[str, Any]


class LabelFile:
    """Each change starts from the file as it is then, and keeps the other lines as they were written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: tuple[int, ...] | None = None
        self._lines: list[tuple[str, str, Row]] = []

    def name_of(self, file: str | Path) -> str:
        """What a row calls a file: its path from the folder of the labels or, if it is outside that, its full path."""
        full = Path(os.path.normpath(self.path.parent / file))
        return (full.relative_to(self.path.parent) if full.is_relative_to(self.path.parent) else full).as_posix()

    @property
    def rows(self) -> dict[str, Row]:
        """By their file's name, the oldest first."""
        return {name: row for name, _, row in self._read()}

    def put(self, name: str, row: Row | None) -> None:
        """In place of any that the file had. With None, it has none."""
        lines = [each for each in self._read() if each[0] != name]
        if row is not None:
            # Training would leave out a row that is in no split.
            split = {"split": "train"} if any("split" in each for _, _, each in lines) else {}
            row = {"image": name, **row, **split, "format_version": FORMAT_VERSION}
            lines.append((name, json.dumps(row, ensure_ascii=False), row))
        with atomic_file(self.path) as temporary:
            temporary.write_text("".join(f"{text}\n" for _, text, _ in lines), "utf-8", "backslashreplace")
            if self.path.exists():
                shutil.copymode(self.path, temporary)
        self._lines, self._stamp = lines, self._stat()

    def check(self, job: Job, *, fields: bool) -> None:
        """Refuse the labels of another kind of job, and with `fields` those that have other fields."""
        for name, row in (rows := self.rows).items():
            if KEYS[job.kind] not in row:
                raise InputError(f"{self.path} has no {KEYS[job.kind]} for {name}. Give this job another --out.")
        if fields and job.schema and rows:
            # An earlier row would teach the model that its picture lacks a field which nobody has looked for.
            had = dict.fromkeys(key for row in rows.values() for key in row["fields"] or ())
            if had.keys() != (wanted := properties_of(json.loads(job.schema))).keys():
                raise InputError(
                    f"{self.path} has the fields {', '.join(had)}, and not {', '.join(wanted)}. Give those, or "
                    "another --out."
                )

    def _stat(self) -> tuple[int, ...]:
        status = self.path.stat() if self.path.exists() else None
        return (status.st_ino, status.st_mtime_ns, status.st_size) if status else ()

    def _read(self) -> list[tuple[str, str, Row]]:
        if (stamp := self._stat()) != self._stamp:
            lines = enumerate(read_text(self.path).split("\n") if stamp else [], 1)
            self._lines, self._stamp = [self._parse(number, text) for number, text in lines if text.strip()], stamp
        return self._lines

    def _parse(self, number: int, text: str) -> tuple[str, str, Row]:
        try:
            row = json.loads(text)
            name, version = self.name_of(row["image"]), int(row.get("format_version", FORMAT_VERSION))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(
                f'{self.path}, line {number}: expected an object such as {{"image": "a.jpg", "label": "cat"}}. Mend '
                "it, or choose another --out."
            ) from error
        check_version(self.path, version, FORMAT_VERSION)
        return name, text, row


def make_row(job: Job, value: Any, suggested: Any) -> Row:
    """`status` says of each value whether it is the one that was suggested."""
    words = {True: "accepted", False: "corrected"}
    status: object = words[value == suggested]
    if job.kind == "fields":
        shown = {at: None if each == "" else each for at, each in leaves(suggested).items()}
        status = {at: words[at in shown and shown[at] == each] for at, each in leaves(value).items()}
    return ({"question": job.question} if job.question else {}) | {KEYS[job.kind]: value, "status": status}


def accepted_part(job: Job, row: Row) -> Any:
    """A suggestion from which `make_row` makes this row again: in place of a corrected value, one that equals none."""
    value, status = row[KEYS[job.kind]], row.get("status")
    if not isinstance(status, dict):
        return value if status == "accepted" else None
    return with_leaves(value, {at: {} for at in status if status[at] != "accepted"})


def accepted_share(rows: Iterable[Row]) -> float | None:
    """Of the values in rows that `make_row` made."""
    counts = Counter(word for row in rows for word in leaves({"": row.get("status")}).values())
    return counts["accepted"] / total if (total := counts["accepted"] + counts["corrected"]) else None


def earlier_value(values: Iterable[Any], pointer: str, text: str) -> str | None:
    """The commonest that this field has had and that starts with `text`, or else one that nearly is `text`."""
    field, typed = field_of(f"/{pointer}"), text.strip().casefold()
    found = (x for each in values for at, x in leaves({"": each}).items() if field_of(at) == field)
    counts = Counter(x for x in found if isinstance(x, str) and sum(map(str.isalpha, x)) >= _LEAST_LETTERS)
    if not typed or text in counts:
        return None
    common = [value for value, _ in counts.most_common()]
    if started := next((value for value in common if value.casefold().startswith(typed)), None):
        return started
    by_folded = {value.casefold(): value for value in reversed(common[:_MOST_HINTS])}
    return next((by_folded[near] for near in get_close_matches(typed, by_folded, n=1, cutoff=0.7)), None)
