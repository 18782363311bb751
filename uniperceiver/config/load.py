"""From a YAML file and overrides to a checked, frozen config, and back to YAML."""

import os
import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import fields
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

import yaml
from yacs.config import CfgNode

from uniperceiver.config.original import translate as original
from uniperceiver.config.schema import KEYS, TASK_KEYS
from uniperceiver.config.tree import Node, Nodes, Overrides, entries, find_config, merge, read_overrides, read_tree
from uniperceiver.config.values import Key, suggest_key
from uniperceiver.errors import InputError, suggest
from uniperceiver.files import shipped_configs
from uniperceiver.tasks import TASK_TYPES

RESOLVED_HEADING = "# The resolved config of this run."

Config = CfgNode
"""A checked, frozen config, or a part of one."""
Typed = TypeVar("Typed")
_FIXED_PERIODS = {"SOLVER.WARMUP_ITERS": 100, "SOLVER.EVAL_PERIOD": 0}


def load_config(file: str | os.PathLike[str], overrides: Overrides = ()) -> CfgNode:
    """Read a config file, a shipped config by name, or a config of the original Uni-Perceiver.

    `overrides` maps dotted keys to values, or lists keys and values in turn, as on the command line.
    """
    path = find_config(str(file))
    (nodes, repeats), changes = read_tree(path), read_overrides(overrides)
    if original.is_original(nodes):
        nodes, changes = original.translate(nodes, changes, str(path))
    elif repeats:  # The original's configs have some, and there the last value counts.
        raise InputError(repeats[0])
    elif is_resolved(path):
        nodes = _from_any_release(nodes, str(path))
    for name, node in changes:
        nodes = merge(nodes, {name: node})
    given = _read({name: node for name, node in nodes.items() if name.partition(".")[0] != "TASKS"}, KEYS)
    # With a starting model, a null says that the value is that model's.
    inherits = any(given.get(name) for name in ("MODEL.WEIGHTS", "MODEL.INIT.IMAGE", "MODEL.INIT.TEXT"))
    values = {name: None if inherits and key.field else key.default for name, key in KEYS.items()}
    values |= {name: value for name, value in given.items() if value is not None}
    if not (values["SOLVER.EPOCHS"] or values["SOLVER.PATIENCE"]):  # With those, they follow the amount of data.
        values |= {name: steps for name, steps in _FIXED_PERIODS.items() if values[name] is None}
    names = {shipped.resolve(): name for name, shipped in shipped_configs().items()}
    values["OUTPUT_DIR"] = values["OUTPUT_DIR"] or f"runs/{names.get(path.resolve(), path.stem)}"
    if "TASKS" in nodes and nodes["TASKS"].value and not nodes["TASKS"].is_null:
        raise InputError(f"{nodes['TASKS'].where}: TASKS is a mapping from a name of your choice to that task's keys.")
    if not (tasks := entries(nodes, "TASKS")):
        raise InputError(f"{path}: the config has no TASKS.")
    config = CfgNode({**_nested(values), "TASKS": {name: _read_task(name, tasks) for name in tasks}})
    config.freeze()
    return config


def is_resolved(path: Path) -> bool:
    """Whether it is the config that a run wrote into its folder, with every key."""
    return path.is_file() and path.read_bytes().startswith(RESOLVED_HEADING.encode())


def _from_any_release(nodes: Nodes, where: str) -> Nodes:
    """A run's config spells out the defaults of its own release, even those with no effect on a task."""
    is_first = "MOE.BASE" not in nodes  # That release had only whole experts, and no task wrote its answers.
    changed = {"MOE.BASE": Node("false", where)} if is_first else {}
    if nodes.get("TOKENIZER.NAME", Node("", where)).value == "published":
        changed["TOKENIZER.NAME"] = Node("original", where)
    idle = {
        f"TASKS.{name}.{key}"
        for name, task in entries(nodes, "TASKS").items()
        for key in (task if "TYPE" in task else ())
        if not _has_effect(key, kind := str(task["TYPE"].value)) or (is_first and kind == "vqa" and "DECODE." in key)
    }
    return {name: node for name, node in nodes.items() if name not in idle} | changed


def _has_effect(key: str, kind: str) -> bool:
    kinds = TASK_KEYS[key].kinds if key in TASK_KEYS else ()
    return not kinds or kind in kinds or kind not in TASK_TYPES


def _read(nodes: Nodes, keys: Mapping[str, Key], shown: str = "") -> dict[str, Any]:
    """The typed value of each key that is given. Messages put `shown` before a key."""
    given: dict[str, Any] = {}
    for name, node in nodes.items():
        if name in keys:
            given[name] = keys[name].read(shown + name, node)
        elif key := next((key for key in keys if name.startswith(f"{key}.")), None):  # An entry of a mapping.
            entry = keys[key].read(shown + key, Node({name.removeprefix(f"{key}."): node}, node.where))
            given[key] = given.get(key, {}) | entry
        elif not (inside := [key for key in keys if key.startswith(f"{name}.") or not name]):
            raise InputError(f"{node.where}: {shown}{name} is not a config key. {suggest_key(name, keys)}")
        elif node.value != {} and not node.is_null:
            section = (shown + name).rstrip(".")
            raise InputError(f"{node.where}: {section} is a section, with keys such as {shown}{inside[0]}.")
    return given


def _read_task(name: str, tasks: Mapping[str, Nodes]) -> dict[str, Any]:
    where = next(iter(tasks[name].values())).where
    if not re.fullmatch(r"\w[\w -]{0,99}", name):
        raise InputError(f"{where}: the task name {name!r} may hold only letters, digits, spaces, _ and -.")
    given = _read(tasks[name], TASK_KEYS, f"TASKS.{name}.")
    if not (kind := given.get("TYPE")):
        hint = f" If it should be an existing task: {suggest(name, tasks.keys() - {name})}" * (len(tasks) > 1)
        raise InputError(f"{where}: TASKS.{name} needs a TYPE: one of {', '.join(TASK_TYPES)}.{hint}")
    for key, value in given.items():
        if value != TASK_KEYS[key].default and not _has_effect(key, kind):
            where = tasks[name][key].where if key in tasks[name] else where
            raise InputError(f"{where}: TASKS.{name}.{key} has no effect on a {kind} task; remove it.")
    return _nested({key: each.default for key, each in TASK_KEYS.items()} | given)


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for name, value in flat.items():
        *sections, last = name.split(".")
        reduce(lambda place, section: place.setdefault(section, {}), sections, root)[last] = value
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


def from_keys(kind: type[Typed], *sections: CfgNode) -> Typed:
    """A dataclass, with each field that has the name of a key in these sections set to its value, unless null."""
    keys = ChainMap(*sections)
    values = {field.name: keys.get(field.name.upper()) for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in values.items() if x is not None})


def output_folder(config: CfgNode) -> Path:
    return Path(config.OUTPUT_DIR).expanduser()


def data_path(config: CfgNode, name: str) -> Path:
    return Path(config.DATA_ROOT).expanduser() / Path(name.replace("\\", "/")).expanduser()
