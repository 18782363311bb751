"""From a YAML file and overrides to a checked, frozen config, and back to YAML."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from uniperceiver.config.original import translate as original
from uniperceiver.config.schema import KEYS, TASK_KEY_TYPES, TASK_KEYS
from uniperceiver.config.tree import Node, Overrides, find_config, merge, nest, read_overrides, read_tree
from uniperceiver.config.values import Key, refuse_tag, suggest_key
from uniperceiver.errors import InputError, suggest
from uniperceiver.files import shipped_configs
from uniperceiver.renamed import OLD_TASK_DEFAULTS
from uniperceiver.tasks import TASK_TYPES

RESOLVED_HEADING = "# The resolved config of this run."

Config = CfgNode
"""A checked, frozen config, or a part of one."""
_FIXED_PERIODS = {"SOLVER.WARMUP_ITERS": 100, "SOLVER.EVAL_PERIOD": 0}


def load_config(file: str | os.PathLike[str], overrides: Overrides = ()) -> CfgNode:
    """Read a config file, a shipped config by name, or a config of the original Uni-Perceiver.

    `overrides` maps dotted keys to values, or lists keys and values in turn, as on the command line.
    """
    path = find_config(str(file))
    (tree, repeats), changes = read_tree(path), read_overrides(overrides)
    if original.is_original(tree):
        tree, changes = original.translate(tree, changes)
    elif repeats:  # The original's configs have some, and there the last value counts.
        raise InputError(repeats[0])
    for parts, node in changes:
        tree = merge(tree, nest(parts, node))
    assert isinstance(tree.value, dict)
    sections = dict(tree.value)
    tasks = sections.pop("TASKS", Node({}, str(path)))
    given = dict(_read(Node(sections, tree.where), KEYS))
    if is_resolved(path):  # A run that does not list this key is from before it existed.
        given.setdefault("MOE.BASE", False)
    # With a starting model, a null says that the value is that model's.
    inherits = any(given.get(name) for name in ("MODEL.WEIGHTS", "MODEL.INIT.IMAGE", "MODEL.INIT.TEXT"))
    values = {name: None if inherits and key.field else copy.copy(key.default) for name, key in KEYS.items()}
    values |= {name: value for name, value in given.items() if value is not None}
    if not (values["SOLVER.EPOCHS"] or values["SOLVER.PATIENCE"]):  # With those, they follow the amount of data.
        values |= {name: steps for name, steps in _FIXED_PERIODS.items() if values[name] is None}
    names = {shipped.resolve(): name for name, shipped in shipped_configs().items()}
    values["OUTPUT_DIR"] = values["OUTPUT_DIR"] or f"runs/{names.get(path.resolve(), path.stem)}"
    config = CfgNode({**_nested(values), "TASKS": _read_tasks(tasks)})
    config.freeze()
    return config


def is_resolved(path: Path) -> bool:
    """Whether it is the config that a run wrote into its folder, with every key."""
    return path.is_file() and path.read_bytes().startswith(RESOLVED_HEADING.encode())


def _read(node: Node, keys: Mapping[str, Key], prefix: str = "", shown: str = "") -> Iterator[tuple[str, Any]]:
    """The typed value of each key under `node`, which stands for `prefix`. Messages put `shown` before a key."""
    refuse_tag(shown + prefix.rstrip("."), node)
    if node.is_null:
        return
    if not isinstance(node.value, dict):
        example = next(name for name in keys if name.startswith(prefix))
        raise InputError(
            f"{node.where}: {(shown + prefix).rstrip('.')} is a section, with keys such as {shown}{example}."
        )
    for part, child in node.value.items():
        name = prefix + part
        if "." in part:
            raise InputError(f"{child.where}: in a file, write {part} as nested keys, without the dots.")
        if name in keys:
            yield name, keys[name].read(shown + name, child)
        elif any(known.startswith(f"{name}.") for known in keys):
            yield from _read(child, keys, f"{name}.", shown)
        else:
            while isinstance(child.value, dict) and child.value:
                part, child = next(iter(child.value.items()))
                name += f".{part}"
            raise InputError(f"{child.where}: {shown}{name} is not a config key. {suggest_key(name, keys)}")


def _read_tasks(node: Node) -> dict[str, Any]:
    refuse_tag("TASKS", node)
    if not isinstance(node.value, dict) and not node.is_null:
        raise InputError(f"{node.where}: TASKS is a mapping from a name of your choice to that task's keys.")
    tasks = {}
    entries = node.value if isinstance(node.value, dict) else {}
    for name, entry in entries.items():
        if entry.is_null:  # How a config or an override drops an inherited task.
            continue
        if not re.fullmatch(r"\w[\w -]{0,99}", name):
            raise InputError(f"{entry.where}: the task name {name!r} may hold only letters, digits, spaces, _ and -.")
        given = dict(_read(entry, TASK_KEYS, shown=f"TASKS.{name}."))
        if not given.get("TYPE"):
            others = [other for other in entries if other != name]
            hint = f" If it should be an existing task: {suggest(name, others)}" if others else ""
            raise InputError(f"{entry.where}: TASKS.{name} needs a TYPE: one of {', '.join(TASK_TYPES)}.{hint}")
        for key, value in given.items():
            kinds = next((kinds for prefix, kinds in TASK_KEY_TYPES.items() if key.startswith(prefix)), TASK_TYPES)
            is_default = value in (TASK_KEYS[key].default, OLD_TASK_DEFAULTS.get(key))
            if given["TYPE"] in TASK_TYPES and given["TYPE"] not in kinds and not is_default:
                raise InputError(
                    f"{entry.where}: TASKS.{name}.{key} has no effect on a {given['TYPE']} task; remove it."
                )
        tasks[name] = _nested({key: copy.copy(each.default) for key, each in TASK_KEYS.items()} | given)
    if not tasks:
        raise InputError(f"{node.where}: the config has no TASKS.")
    return tasks


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for name, value in flat.items():
        *sections, last = name.split(".")
        place = root
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    return root


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys and their values."""
    flat = {}
    for name, value in config.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value})
    return flat


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        # Unquoted, None would come back as a cleared value; and only double quotes keep every kind of line break.
        if isinstance(data, str) and (data == "None" or not data.isprintable()):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        if isinstance(data, list):
            return self.represent_sequence("tag:yaml.org,2002:seq", list(data), flow_style=True)
        return super().represent_data(dict(data) if isinstance(data, CfgNode) else data)


def dump_config(config: CfgNode) -> str:
    """YAML that `load_config` reads back to the same config."""
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def with_keys(config: CfgNode, values: Mapping[str, Any]) -> CfgNode:
    """A copy with other values for some dotted keys. They are not checked."""
    changed = config.clone()
    for name, value in values.items():
        *sections, last = name.split(".")
        reduce(getitem, sections, changed)[last] = value
    return changed


def changes_between(old: CfgNode, new: CfgNode) -> dict[str, tuple[Any, Any]]:
    before, after = flatten(old), flatten(new)
    return {name: (before.get(name), after.get(name)) for name in before | after if before.get(name) != after.get(name)}


def data_path(config: CfgNode, name: str | None) -> Path | None:
    return None if name is None else Path(config.DATA_ROOT).expanduser() / Path(name.replace("\\", "/")).expanduser()
