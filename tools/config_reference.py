#!/usr/bin/env python3
"""Prints docs/config.md from the schema."""

import json
from collections.abc import Mapping

from uniperceiver.config.schema import KEYS, TASK_KEYS
from uniperceiver.config.tree import MAX_BASES, MAX_BYTES, MAX_DEPTH, MAX_NODES
from uniperceiver.config.values import Key

INTRODUCTION = f"""\
# Config reference

<!-- Made by tools/config_reference.py from uniperceiver/config/schema.py. -->

- `_BASE_` names one parent or a list: files relative to this one, or shipped configs such as `models/base`.
  Mappings merge and lists replace. `null` in place of a task drops it.
- Overrides follow the file on the command line: `SOLVER.BASE_LR 1e-4 TASKS.caption.BATCH_SIZE 8`.
- The key decides what a value is, so `1e-4` is a number, and the labels `[no, 010]` stay as typed. `null` and `None`
  clear an optional key.
- An unknown or repeated key, a wrong type, and a task key that has no effect on its task are errors that give the
  file and line. YAML tags are refused and never run.
- With `MODEL.WEIGHTS` or `MODEL.INIT`, a key marked * keeps the starting model's value unless it is given.
- Limits: {MAX_BYTES >> 20} MiB a file, {MAX_DEPTH} levels of nesting, {MAX_NODES:,} values with aliases expanded, and \
{MAX_BASES} `_BASE_` files.
"""


def table(keys: Mapping[str, Key]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, key in keys.items():
        default = key.default if isinstance(key.default, str) else json.dumps(key.default)
        notes = [key.doc]
        if key.choices and (key.type is str or key.is_list):
            notes.append(", ".join(f"`{choice}`" for choice in key.choices) + (" or a list." if key.is_list else "."))
        if key.kinds:
            notes.append(f"({', '.join(key.kinds)})")
        rows.append(f"| `{name}`{' *' if key.field else ''} | `{default}` | {' '.join(notes)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(INTRODUCTION)
    print(f"## The run\n\n{table(KEYS)}\n")
    print("## A task\n\nUnder `TASKS.<name>`. A key that applies to only some types lists them in brackets.\n")
    print(table(TASK_KEYS))
