"""`uniperceiver check-data`."""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from uniperceiver.data import Record, Source
from uniperceiver.errors import InputError
from uniperceiver.inputs.conversation import Message, Picture
from uniperceiver.printing import printable

if TYPE_CHECKING:
    from uniperceiver.data.check import Report

_SHOWN = 50


def source_of(options: argparse.Namespace) -> Source:
    """The data that this command's flags describe, or those of `eval`."""
    for pair in options.columns:
        if "=" not in pair:
            raise InputError(f"--columns takes FIELD=NAME, such as captions=Legende, not {pair!r}.")
    columns = dict(pair.split("=", 1) for pair in options.columns)
    return Source(options.data, options.media, options.split, columns, options.label_names, options.encoding)


def check_data(options: argparse.Namespace) -> int:
    from uniperceiver.data import check  # It imports PyTorch, which `score` does without.

    report = check.check_data(source_of(options))
    if options.records:
        for record in report.records:
            fields = _fields(record)
            text = "  ".join(f"{name}={value!r}" for name, value in fields.items())
            print(json.dumps(fields) if options.json else printable(text))
    if options.json and not options.records:
        findings = {"problems": list(map(asdict, report.problems)), "warnings": list(map(asdict, report.warnings))}
        print(json.dumps({"kind": report.kind, **report.counts(), **findings}))
    else:
        print(printable("\n".join(_summary(report))), file=sys.stderr if options.json else sys.stdout)
    return 1 if report.problems else 0


def _fields(record: Record) -> dict[str, Any]:
    fields = {
        "file": record.file and str(record.file),
        "id": record.id,
        "captions": list(record.captions),
        "label": record.label,
        "question": record.question,
        "answers": list(record.answers),
        "fields": record.fields,
        "texts": list(record.texts),
        "messages": _messages(record),
    }
    return {name: value for name, value in fields.items() if value is not None and value != []}


def _messages(record: Record) -> list[dict[str, Any]]:
    """Its conversation and then its answer, as transformers' chat templates take them."""
    if record.conversation is None:
        return []

    def shown(part: str | Picture) -> dict[str, str]:
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": str(part.source)}

    messages = [*record.conversation.messages, *(Message("assistant", (answer,)) for answer in record.answers[:1])]
    return [{"role": message.role, "content": list(map(shown, message.parts))} for message in messages]


def _summary(report: "Report") -> list[str]:
    lines = []
    seen: Counter[str] = Counter()
    for prefix, findings in (("", report.problems), ("warning, ", report.warnings)):
        for finding in findings:
            seen[finding.kind] += 1
            if seen[finding.kind] <= _SHOWN:
                lines.append(f"{prefix}{finding.kind}: {finding.origin}: {finding.message}")
    lines += [f"{kind}: {count - _SHOWN} more; --json lists all." for kind, count in seen.items() if count > _SHOWN]
    lines.append(f"kind: {report.kind}")
    for name, value in (counts := report.counts()).items():
        if isinstance(value, dict) and value:
            shown = ", ".join(f"{key} {count}" for key, count in list(value.items())[:_SHOWN])
            lines.append(f"{name} ({len(value)}): {shown}{', ...' if len(value) > _SHOWN else ''}")
        elif value and (name != "pages" or value != counts["files"]):
            lines.append(f"{name.replace('_', ' ')}: {value}")
    return [*lines, f"problems: {len(report.problems)}"]
