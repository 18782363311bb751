"""`uniperceiver check-data`."""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uniperceiver.cli.common import add_source_arguments, source_of
from uniperceiver.inputs.conversation import Message, Picture
from uniperceiver.printing import printable

if TYPE_CHECKING:
    from uniperceiver.data import Record
    from uniperceiver.data.check import Report

_SHOWN = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="D", help="an annotation file, a folder of classes, or .tar shards")
    parser.add_argument("--split", metavar="S", help="check only this split: its name, or a file that lists it")
    add_source_arguments(parser)
    parser.add_argument("--records", action="store_true", help="print each record as it was understood")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")


def run(options: argparse.Namespace) -> int:
    from uniperceiver.data.check import check_data

    report = check_data(source_of(options))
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


def _fields(record: "Record") -> dict[str, Any]:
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


def _messages(record: "Record") -> list[dict[str, Any]]:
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
