"""Finding what is wrong with a data set before a long run does."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from uniperceiver.data.read import make_records, read_rows
from uniperceiver.data.records import Need, Record, Source, dominant_class
from uniperceiver.data.rows import Annotations, plain
from uniperceiver.errors import InputError
from uniperceiver.inputs.members import Member
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.stills import check_media
from uniperceiver.progress import ProgressBar

MAX_LABEL_LENGTH = 1000
"""In characters."""
MAX_TEXT_LENGTH = 20_000


@dataclass(frozen=True)
class Finding:
    """Something wrong, and where it was written."""

    kind: Literal["missing", "unreadable", "empty", "too_long", "duplicate", "leak", "copy", "class"]
    origin: str
    message: str


@dataclass(frozen=True)
class Report:
    """What a source holds. Problems spoil training or evaluation; warnings may be intended."""

    kind: Need
    records: list[Record]
    problems: list[Finding]
    warnings: list[Finding]
    pages: int
    """Of the readable files together. A plain picture or a clip counts as one."""

    def counts(self) -> dict[str, int | dict[str, int]]:
        """The numbers of records, files, pages and captions, and of records in each split and class."""
        return {
            "records": len(self.records),
            "files": len({file for record in self.records for file in record.files}),
            "pages": self.pages,
            "caption_count": sum(len(record.captions) for record in self.records),
            "splits": dict(Counter(record.split for record in self.records if record.split)),
            "classes": dict(sorted(Counter(record.label for record in self.records if record.label).items())),
        }


def check_data(source: Source) -> Report:
    """Read a source and decode each of its files. A source that cannot be read at all raises InputError."""
    annotations = read_rows(source, None)
    records = make_records(annotations)
    origins: dict[Path, str] = {}
    for row in (shown for each in annotations.rows for shown in each.shown):
        if row.file:
            origins.setdefault(row.file, row.origin)
    files = list(origins)
    findings = list(_text_findings(annotations))
    digests, pages = {}, 0
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool, ProgressBar("Checking", len(files)) as progress:
        for start in range(0, len(files), 256):  # In parts, so that Ctrl-C does not wait for every file.
            part = files[start : start + 256]
            for file, result in zip(part, pool.map(_inspect, part, map(origins.get, part)), strict=True):
                if isinstance(result, Finding):
                    findings.append(result)
                else:
                    digests[file], pages = result[0], pages + result[1]
            progress.update(len(part))
    findings += [*_repeats(records, annotations.kind, digests), *_repeated_ids(records), *_class_findings(records)]
    problems = [finding for finding in findings if finding.kind not in ("copy", "class")]
    warnings = [finding for finding in findings if finding.kind in ("copy", "class")]
    return Report(annotations.kind, records, problems, warnings, pages)


def _inspect(file: Path, origin: str) -> tuple[bytes, int] | Finding:
    """A digest of the file's content and its number of pages, or what is wrong with it."""
    if isinstance(file, Member):
        if file.extent is None:
            return Finding("missing", origin, f"the shard has no {file.name}. Add it, or remove the sample.")
    elif not os.path.exists(file):
        return Finding("missing", origin, f"{file} is missing. Correct the name, or give its folder with --media.")
    try:
        check_media(file)
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest(), len(pages_of(file))
    except (InputError, OSError) as error:
        return Finding("unreadable", origin, str(error))


def _text_findings(annotations: Annotations) -> Iterator[Finding]:
    for row in annotations.rows:
        of = f" of {row.file.name}" if row.file else ""
        if row.gap:
            yield Finding("empty", row.origin, f"the {row.gap}{of} is empty. Fill it in or remove it.")
        long = (*row.captions, *row.answers, row.question or "", *row.texts)
        for texts, limit in (((row.label or "",), MAX_LABEL_LENGTH), (long, MAX_TEXT_LENGTH)):
            if (length := max(map(len, texts), default=0)) > limit:
                message = f"a text{of} is too long: {length:,} characters, above {limit:,}. Shorten or split it."
                yield Finding("too_long", row.origin, message)


def _repeats(records: list[Record], kind: Need, digests: dict[Path, bytes]) -> Iterator[Finding]:
    """The same file, content or sentences twice: across splits a leak, within one a duplicate."""
    if kind == "text":  # Headings and stock phrases recur in any corpus.
        return
    firsts: dict[object, dict[str | None, Record]] = {}
    listed: dict[tuple[Path | None, str | None], Record] = {}
    shown = ((each, path) for each in records for path in list[Path | None](each.files) or [None])
    for record, file in shown:
        by_split = firsts.setdefault(digests.get(file, file) if file else record.conversation or record.texts, {})
        is_new_split = record.split not in by_split
        first, same = by_split.setdefault(record.split, record), listed.setdefault((file, record.split), record)
        other = next((found for split, found in by_split.items() if split and split != record.split), None)
        if is_new_split and record.split and other:
            copy = f" as {other.file}" if file and file not in other.files else ""
            message = f"{file or 'this text'} is in {record.split} and also in {other.split}{copy} ({other.origin})."
            yield Finding("leak", record.origin, f"{message} Keep it in one split.")
        elif file and same is not record:
            if kind != "question":
                yield Finding("duplicate", record.origin, f"{file} is already listed ({same.origin}). Keep one.")
        elif file and file not in first.files:
            message = f"{file} is a duplicate of {first.file} ({first.origin})"
            if first.label != record.label:
                yield Finding("duplicate", record.origin, f"{message}, which has another label. Keep one.")
            else:
                yield Finding("copy", record.origin, f"{message}.")


def _repeated_ids(records: list[Record]) -> Iterator[Finding]:
    firsts: dict[tuple[str, str | None], Record] = {}
    for record in records:
        if record.id is not None and record.file:
            first = firsts.setdefault((str(record.id), record.split), record)
            if first.file != record.file:
                yield Finding("duplicate", record.origin, f"the id {record.id} is also that of {first.file}.")


def _class_findings(records: list[Record]) -> Iterator[Finding]:
    firsts = {record.label: record for record in reversed(records) if record.label}
    if share := dominant_class(records):
        yield Finding("class", firsts[share[0]].origin, f"the class {share[0]!r} has {share[1]:.0%} of the records.")
    trained = {record.label for record in records if record.split == "train"}
    spellings: dict[str, str] = {}
    for label, record in sorted(firsts.items()):
        if trained and label not in trained:
            yield Finding("class", record.origin, f"the class {label!r} is not in the train split.")
        if (other := spellings.setdefault(plain(label) if label[0].isalpha() else label, label)) != label:
            yield Finding("class", record.origin, f"{label!r} and {other!r} count as two classes.")
