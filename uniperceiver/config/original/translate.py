"""The one translator from the original Uni-Perceiver's configs to our keys."""

import logging
import os
from collections.abc import Collection
from typing import Any

from uniperceiver.config.original.keys import OldKeys, is_blank
from uniperceiver.config.original.model import model_keys
from uniperceiver.config.original.tasks import KINDS, task_keys
from uniperceiver.config.schema import KEYS, TASK_KEYS
from uniperceiver.config.tree import Node, Nodes, entries
from uniperceiver.config.values import suggest_key
from uniperceiver.errors import InputError, suggest

Overrides = list[tuple[str, Node]]

_LISTS = ("TASKS", "SHARED_TARGETS")
_LABEL_FILE, _LAYER_SCALE = "SHARED_TARGETS_CFG.FILE_PATH", "MODEL.LAYER_SCALE"
# In a file, these names of ours mean something else: a flag, and the workers of a cluster's node.
_FALSE_FRIENDS = (_LAYER_SCALE, "DATALOADER.NUM_WORKERS")
_RENAMED = {
    "SOLVER.WRITE_PERIOD": "SOLVER.LOG_PERIOD",
    "SOLVER.GRAD_CLIP": "SOLVER.CLIP_NORM",
    "LR_SCHEDULER.WARMUP": "SOLVER.WARMUP_ITERS",
    "LR_SCHEDULER.MIN_LR": "SOLVER.MIN_LR",
}

logger = logging.getLogger(__name__)


def is_original(nodes: Nodes) -> bool:
    """Whether a config, already merged with its `_BASE_` files, is in the original's format."""
    return bool({"META_ARCHITECTURE", "BERT"} & entries(nodes, "MODEL").keys())


def translate(nodes: Nodes, overrides: Overrides, file: str) -> tuple[Nodes, Overrides]:
    """Our keys, and the overrides that are left to apply to them: those not in the original's names."""
    top = {name: node for name, node in nodes.items() if name.partition(".")[0] not in _LISTS and node.value != {}}
    tasks, targets = (_by_name(nodes, section) for section in _LISTS)
    in_file = {name for each in (top, *tasks.values(), *targets.values()) for name in each}
    left, changed = _apply(overrides, top, tasks, targets)

    old = OldKeys(top)
    keys = {"DATA_ROOT": os.environ.get("DATA_PATH") or None} | model_keys(old) | _solver_keys(old)
    result = _as_nodes(keys, file) | _already_ours(old, KEYS.keys() - _FALSE_FRIENDS)
    label_sets = {name: OldKeys(own, old.asked).get(_LABEL_FILE, "") for name, own in targets.items()}
    for name, own in tasks.items():
        task = OldKeys(top | own, old.asked, f"TASKS.{name}.")
        where, kind = next((node.where for node in own.values()), file), task.get("DATASETS.TASK_TYPE", "")
        if kind and kind not in KINDS:
            raise InputError(
                f"{where}: the task {name} has the TASK_TYPE {kind}, which has no translation. {suggest(kind, KINDS)} "
                f"The override `TASKS.{name} null` leaves the task out."
            )
        translated = _as_nodes(task_keys(task, KINDS[kind], label_sets) if kind else {"TYPE": ""}, where)
        translated |= _already_ours(OldKeys(own, old.asked), TASK_KEYS)
        result |= {f"TASKS.{name}.{key}": node for key, node in translated.items()}

    for name, node in changed.items():
        if name not in in_file and name not in old.asked:
            hint = suggest_key(name, {*KEYS, *TASK_KEYS, *in_file, *old.asked})
            raise InputError(f"{node.where}: {name} is neither a config key nor one that this config can use. {hint}")
    if idle := (in_file | changed.keys()) - old.asked:
        logger.warning("These keys of the original have no effect here: %s.", ", ".join(sorted(idle)))
    if "DATALOADER.TRAIN_BATCH_SIZE" in in_file:
        logger.info("TRAIN_BATCH_SIZE is per GPU in the original. Here it is the whole batch of a step.")
    return result, left


def _as_nodes(keys: dict[str, Any], where: str) -> Nodes:
    return {name: Node.of(value, where) for name, value in keys.items() if value is not None}


def _by_name(nodes: Nodes, section: str) -> dict[str, Nodes]:
    """The keys of each entry of a list, by its NAME. A file that builds on the original's may have our mapping."""
    found, listed = entries(nodes, section), nodes.get(section, Node([], ""))
    for entry in listed.value if isinstance(listed.value, list) else ():
        name = OldKeys(own := dict(entry.value) if isinstance(entry.value, dict) else {}).get("NAME", "")
        if not name or name in found:
            raise InputError(f"{entry.where}: each entry of {section} needs a NAME of its own.")
        found[name] = {key: node for key, node in own.items() if key != "NAME"}
    return found


def _apply(
    overrides: Overrides, top: Nodes, tasks: dict[str, Nodes], targets: dict[str, Nodes]
) -> tuple[Overrides, Nodes]:
    """Write the overrides in the original's names into its keys. Returns the others, and those that were written."""
    left: Overrides = []
    changed: Nodes = {}
    for name, node in overrides:
        section, _, rest = name.partition(".")
        if section in _LISTS and rest:
            named, (entry, _, key) = tasks if section == "TASKS" else targets, rest.partition(".")
            entry = entry if entry in named else {str(at): each for at, each in enumerate(named)}.get(entry, entry)
            if named is tasks and (not key or _is_ours(key, TASK_KEYS)):
                left.append((f"TASKS.{entry}.{key}" if key else f"TASKS.{entry}", node))
                if not key and node.is_null:
                    tasks.pop(entry, None)
                continue
            if entry not in named and key not in ("DATASETS.TASK_TYPE", _LABEL_FILE):
                raise InputError(f"{node.where}: {section} has no entry {entry}. {suggest(entry, named)}")
            named.setdefault(entry, {})[key] = changed[key] = node
        elif (name in _LISTS or _is_ours(name, KEYS)) and not (name == _LAYER_SCALE and str(node.value).isalpha()):
            left.append((name, node))
        else:  # A task's own value would hide it, and the override would do nothing.
            for place in (top, changed, *(own for own in tasks.values() if name in own)):
                place[name] = node
    return left, changed


def _is_ours(name: str, keys: Collection[str]) -> bool:
    """A key of ours, an entry of one that is a mapping, or a section."""
    return any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in keys)


def _already_ours(old: OldKeys, keys: Collection[str]) -> Nodes:
    """The keys that have one name and meaning in both formats, and any of ours that were added to the file."""
    found = {name: node for name, node in old.nodes.items() if _is_ours(name, keys)}
    old.asked.update(found)
    if "SEED" in found and str(found["SEED"].value).startswith("-"):  # The original's way to ask for a random one.
        del found["SEED"]
    return {name: node for name, node in found.items() if not is_blank(node)}


def _solver_keys(old: OldKeys) -> dict[str, Any]:
    old.accept("SOLVER.NAME", "Adam", "AdamW", "LAMB")
    old.accept("SOLVER.GRAD_CLIP_TYPE", "norm")
    old.accept("LR_SCHEDULER.NAME", "WarmupCosine")
    for part in ("NORM", "BIAS", "EMBEDDING"):
        old.accept(f"SOLVER.WEIGHT_DECAY_{part}", "0", "0.0")
    return {
        **{ours: old.read(theirs, KEYS[ours]) for theirs, ours in _RENAMED.items()},
        "SOLVER.OPTIMIZER": "lamb" if OldKeys(old.nodes).get("SOLVER.NAME", "") == "LAMB" else "adamw",
        "SOLVER.PRECISION": "auto" if old.get("SOLVER.AMP_FP16", False) else "fp32",
        "SOLVER.EMA_DECAY": old.get("MODEL.MODEL_EMA_DECAY", 0.9999) * old.get("MODEL.MODEL_EMA", False),
    }
