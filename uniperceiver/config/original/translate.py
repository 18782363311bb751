"""The one translator from the original Uni-Perceiver's configs to our keys."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from uniperceiver.config.original.keys import OldKeys, dotted, is_blank
from uniperceiver.config.original.model import model_keys
from uniperceiver.config.original.tasks import KINDS, task_keys
from uniperceiver.config.schema import KEYS, TASK_KEYS
from uniperceiver.config.tree import Node, merge, nest
from uniperceiver.config.values import suggest_key
from uniperceiver.errors import InputError, suggest

Overrides = list[tuple[list[str], Node]]
Nodes = dict[str, Node]

_LISTS = ("TASKS", "SHARED_TARGETS")
_LABEL_FILE = "SHARED_TARGETS_CFG.FILE_PATH"
# In a file, these names of ours mean something else: a flag, and the workers of a cluster's node.
_FALSE_FRIENDS = ("MODEL.LAYER_SCALE", "DATALOADER.NUM_WORKERS")
_RENAMED = {
    "SOLVER.WRITE_PERIOD": "SOLVER.LOG_PERIOD",
    "SOLVER.GRAD_CLIP": "SOLVER.CLIP_NORM",
    "LR_SCHEDULER.WARMUP": "SOLVER.WARMUP_ITERS",
    "LR_SCHEDULER.MIN_LR": "SOLVER.MIN_LR",
}

logger = logging.getLogger(__name__)


def is_original(tree: Node) -> bool:
    """Whether a tree, already merged with its `_BASE_` files, is in the original's format."""
    model = tree.value.get("MODEL") if isinstance(tree.value, dict) else None
    return model is not None and isinstance(model.value, dict) and bool({"META_ARCHITECTURE", "BERT"} & {*model.value})


def translate(tree: Node, overrides: Overrides) -> tuple[Node, Overrides]:
    """A tree of our keys, and the overrides that are left to apply to it: those not in the original's names."""
    assert isinstance(tree.value, dict)
    top = dotted(replace(tree, value={name: node for name, node in tree.value.items() if name not in _LISTS}))
    tasks, targets = (_by_name(section, tree.value.get(section)) for section in _LISTS)
    in_file = {name for nodes in (top, *tasks.values(), *targets.values()) for name in nodes}
    left, changed = _apply(overrides, top, tasks, targets)

    old = OldKeys(top)
    result = _tree({"DATA_ROOT": os.environ.get("DATA_PATH") or None} | model_keys(old) | _solver_keys(old), tree.where)
    result = merge(result, _tree(_already_ours(old, KEYS.keys() - _FALSE_FRIENDS), tree.where))
    label_sets = {name: OldKeys(nodes, old.asked).text(_LABEL_FILE) for name, nodes in targets.items()}
    for name, nodes in tasks.items():
        task = OldKeys(top | nodes, old.asked, f"TASKS.{name}.")
        where, kind = next(iter(nodes.values()), tree).where, task.text("DATASETS.TASK_TYPE")
        if kind and kind not in KINDS:
            raise InputError(
                f"{where}: the task {name} has the TASK_TYPE {kind}, which has no translation. {suggest(kind, KINDS)} "
                f"The override `TASKS.{name} null` leaves the task out."
            )
        keys = task_keys(task, KINDS[kind], label_sets) if kind else {}
        keys |= _already_ours(OldKeys(nodes, old.asked), TASK_KEYS)
        result = merge(result, nest(["TASKS", name], _tree(keys, where)))

    for name, node in changed.items():
        if name not in in_file and name not in old.asked:
            hint = suggest_key(name, {*KEYS, *TASK_KEYS, *in_file, *old.asked})
            raise InputError(f"{node.where}: {name} is neither a config key nor one that this config can use. {hint}")
    if idle := (in_file | changed.keys()) - old.asked:
        logger.warning("These keys of the original have no effect here: %s.", ", ".join(sorted(idle)))
    if "DATALOADER.TRAIN_BATCH_SIZE" in in_file:
        logger.info("TRAIN_BATCH_SIZE is per GPU in the original. Here it is the whole batch of a step.")
    return result, left


def _by_name(section: str, node: Node | None) -> dict[str, Nodes]:
    """The keys of each entry of a list, by its NAME."""
    if node is None or node.is_null:
        return {}
    if isinstance(node.value, dict):  # Our own form of TASKS, in a file that takes the model from an original one.
        return {name: dotted(entry) for name, entry in node.value.items() if not entry.is_null}
    entries: dict[str, Nodes] = {}
    for entry in node.value if isinstance(node.value, list) else [node]:
        nodes = dotted(entry)
        name = OldKeys(nodes).text("NAME")
        if not name or name in entries:
            raise InputError(f"{entry.where}: each entry of {section} needs a NAME of its own.")
        entries[name] = {key: value for key, value in nodes.items() if key != "NAME"}
    return entries


def _apply(
    overrides: Overrides, top: Nodes, tasks: dict[str, Nodes], targets: dict[str, Nodes]
) -> tuple[Overrides, Nodes]:
    """Write the overrides in the original's names into its keys. Returns the others, and those that were written."""
    left: Overrides = []
    changed: Nodes = {}
    for parts, node in overrides:
        if parts[0] in _LISTS and len(parts) > 1:
            entries = tasks if parts[0] == "TASKS" else targets
            entry = {str(index): name for index, name in enumerate(entries) if parts[1] not in entries}.get(parts[1])
            parts = [parts[0], entry or parts[1], *parts[2:]]
            name = ".".join(parts[2:])
            if entries is tasks and (not name or _is_ours(name, TASK_KEYS)):
                left.append((parts, node))
                if not name and node.is_null:
                    tasks.pop(parts[1], None)
                continue
            if parts[1] not in entries and name not in ("DATASETS.TASK_TYPE", _LABEL_FILE):
                raise InputError(f"{node.where}: {parts[0]} has no entry {parts[1]}. {suggest(parts[1], entries)}")
            places = [entries.setdefault(parts[1], {})]
        else:
            name = ".".join(parts)
            is_flag = name == "MODEL.LAYER_SCALE" and str(node.value).isalpha()
            if (name in _LISTS or _is_ours(name, KEYS)) and not is_flag:
                left.append((parts, node))
                continue
            # A task's own value would hide it, and the override would do nothing.
            places = [top, *(nodes for nodes in tasks.values() if name in nodes)]
        for place in places:
            place.update(dotted(node, name))
        changed |= dotted(node, name)
    return left, changed


def _is_ours(name: str, keys: Collection[str]) -> bool:
    """A key of ours, an entry of one that is a mapping, or a section."""
    return any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in keys)


def _already_ours(old: OldKeys, keys: Collection[str]) -> Nodes:
    """The keys that have one name and meaning in both formats, and any of ours that were added to the file."""
    found = {name: node for name, node in old.nodes.items() if _is_ours(name, keys)}
    old.asked.update(found)
    # The original's negative seed asks for a random one.
    return {
        name: node
        for name, node in found.items()
        if not is_blank(node) and not (name == "SEED" and str(node.value).startswith("-"))
    }


def _solver_keys(old: OldKeys) -> dict[str, Any]:
    old.accept("SOLVER.NAME", "Adam", "AdamW", "LAMB")
    old.accept("SOLVER.GRAD_CLIP_TYPE", "norm")
    old.accept("LR_SCHEDULER.NAME", "WarmupCosine")
    for part in ("NORM", "BIAS", "EMBEDDING"):
        old.accept(f"SOLVER.WEIGHT_DECAY_{part}", "0", "0.0")
    return {
        **{ours: old.read(theirs, KEYS[ours]) for theirs, ours in _RENAMED.items()},
        "SOLVER.OPTIMIZER": "lamb" if OldKeys(old.nodes).text("SOLVER.NAME") == "LAMB" else "adamw",
        "SOLVER.PRECISION": "auto" if old.flag("SOLVER.AMP_FP16") else "fp32",
        "SOLVER.EMA_DECAY": old.number("MODEL.MODEL_EMA_DECAY", 0.9999) * old.flag("MODEL.MODEL_EMA"),
    }


def _tree(keys: Mapping[str, Any], where: str) -> Node:
    def node(value: Any) -> Node:
        if isinstance(value, Node):
            return value
        return Node([node(item) for item in value] if isinstance(value, list) else str(value), where, quoted=True)

    tree = Node({}, where)
    for name, value in keys.items():
        tree = tree if value is None else merge(tree, nest(name.split("."), node(value)))
    return tree
