"""Donut's `ground_truth`: JSON, mostly inside a text, with fields in `gt_parse` or questions in `gt_parses`."""

from collections.abc import Sequence
from typing import Any

from uniperceiver.data.formats.json_text import json_value
from uniperceiver.data.rows import as_json
from uniperceiver.errors import InputError


def is_row(value: dict[str, Any]) -> bool:
    return "gt_parse" in str(value.get("ground_truth"))


def flatten(rows: Sequence[tuple[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """An object for each parse. Fields are also given as a caption, so that a captioning task can learn them."""
    flat = []
    for origin, row in rows:
        truth = row.get("ground_truth")
        truth = json_value(f"{origin}, ground_truth", truth) if isinstance(truth, str) else truth
        parses = truth.get("gt_parses", [truth.get("gt_parse")]) if isinstance(truth, dict) else None
        if not isinstance(parses, list) or not all(isinstance(parse, dict) for parse in parses):
            raise InputError(f"{origin}: expected a ground_truth with an object in gt_parse, or a list in gt_parses.")
        for parse in parses:
            is_question = parse.keys() == {"question", "answer"}
            flat.append((origin, row | (parse if is_question else {"fields": parse, "caption": as_json(parse)})))
    return flat
