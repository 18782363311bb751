"""YAML as a tree of untyped text that remembers its lines. The schema, not YAML, decides what a value means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml

from uniperceiver.errors import InputError, suggest
from uniperceiver.files import shipped_configs
from uniperceiver.textfiles import read_text

MAX_BYTES, MAX_DEPTH, MAX_NODES, MAX_BASES = 8 << 20, 32, 500_000, 64
_OVERRIDES = "the command line"
Overrides = Mapping[str, Any] | Sequence[Any]
_TOO_LARGE = f"more than {MAX_DEPTH} levels of nesting or {MAX_NODES} values, with anchors' aliases included."
_PLAIN_TAGS = [f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "seq", "map")]


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    where: str
    """The file and line, or `the command line`."""
    quoted: bool = False
    tag: str = ""
    """A YAML tag other than those of plain values. It is kept as text and never acted on."""

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL", "None")


def find_config(name: str, beside: Path = Path(), where: str = "") -> Path:
    path = beside / Path(name.replace("\\", "/")).expanduser()
    try:
        if path.is_file():
            return path
    except (OSError, ValueError):
        pass  # Not a possible file name, which the message below covers.
    shipped = shipped_configs()
    short = name.removeprefix("configs/").removesuffix(".yaml")
    if short not in shipped:
        raise InputError(f"{where}{path} is neither a file nor a shipped config. {suggest(short, shipped)}")
    return shipped[short]


def read_tree(path: Path) -> tuple[Node, list[str]]:
    """The mapping in a file, merged over those of its `_BASE_` files, and a message for each key given twice."""
    opened = 0
    repeats: list[str] = []

    def read(path: Path, within: tuple[Path, ...]) -> Node:
        nonlocal opened
        if path.resolve() in within:
            raise InputError(f"_BASE_ goes in a circle: {' -> '.join(map(str, (*within, path)))}.")
        if (opened := opened + 1) > MAX_BASES:
            raise InputError(f"{within[0]} draws on more than {MAX_BASES} _BASE_ files.")
        tree = parse(_as_typed(read_text(path, max_bytes=MAX_BYTES)), str(path), repeats)
        if tree.is_null:
            return Node({}, tree.where)
        if not isinstance(tree.value, dict):
            raise InputError(f"{tree.where}: a config is a mapping, with lines such as `SEED: 0`.")
        merged = Node({}, tree.where)
        if (bases := tree.value.pop("_BASE_", None)) and not bases.is_null:
            for base in bases.value if isinstance(bases.value, list) else [bases]:
                if not isinstance(base.value, str):
                    raise InputError(f"{base.where}: _BASE_ takes a file name or a list of them.")
                found = find_config(base.value, path.parent, f"{base.where}: _BASE_ ")
                merged = merge(merged, read(found, (*within, path.resolve())))
        return merge(merged, tree)

    return read(path, ()), repeats


def _as_typed(text: str) -> str:
    """Undo what pasting from a web page adds: a code fence, and no-break spaces before values. Lines stay in place."""
    if text.startswith("```"):
        text = re.sub(r"\A```\w*", "", text.rstrip().removesuffix("```"))
    return re.sub(r"(?m)^[ \xa0-]*+(?:[\w.-]++:[ \xa0]*+)?", lambda match: match[0].replace("\xa0", " "), text)


def merge(base: Node, over: Node) -> Node:
    """Mappings merge; anything else is replaced."""
    if not (isinstance(base.value, dict) and isinstance(over.value, dict)):
        return over
    merged = {key: merge(base.value[key], node) if key in base.value else node for key, node in over.value.items()}
    # Of the two ways to give a run's length, the later one counts.
    kept = {key: node for key, node in base.value.items() if key != "EPOCHS" or "MAX_ITER" not in over.value}
    return replace(over, value=kept | merged)


def read_overrides(overrides: Overrides) -> list[tuple[list[str], Node]]:
    """The parts of each key, and its value. A list may also hold `KEY=VALUE` words."""
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides as a dict or a list, not as the one text {overrides!r}.")
    words = chain.from_iterable(overrides.items()) if isinstance(overrides, Mapping) else iter(overrides)
    pairs = []
    for word in words:
        key, equals, text = str(word).partition("=")
        if (value := text if equals else next(words, ...)) is ...:
            raise InputError(f"The override {key} has no value. Overrides come in pairs: KEY VALUE.")
        pairs.append((key.split("."), _from_word(value) if isinstance(value, str) else _from_python(value)))
    return pairs


def _from_word(text: str) -> Node:
    if text[:1] + text[-1:] == "()":  # Detectron2's way to write a list.
        text = f"[{text[1:-1]}]"
    if text[:1] + text[-1:] not in ("[]", "''", '""') and not (text[:1] + text[-1:] == "{}" and ": " in text):
        return Node(text, _OVERRIDES)
    repeats: list[str] = []
    node = parse(text, _OVERRIDES, repeats, lines=False)
    if repeats:
        raise InputError(repeats[0])
    return node


def _from_python(value: Any) -> Node:
    if isinstance(value, Mapping):
        return Node({str(key): _from_python(each) for key, each in value.items()}, _OVERRIDES)
    if isinstance(value, list | tuple):
        return Node([_from_python(each) for each in value], _OVERRIDES)
    return Node(str(value), _OVERRIDES, quoted=value is not None)


def nest(parts: Sequence[str], node: Node) -> Node:
    for part in reversed(parts):
        node = Node({part: node}, node.where)
    return node


def parse(text: str, source: str, repeats: list[str], *, lines: bool = True) -> Node:
    """`yaml.compose` builds no Python objects, so no tag is acted on, and leaves aliases for us to count."""

    def place(mark: Any) -> str:
        return f"{source}, line {mark.line + 1}" if lines and mark is not None else source

    visited = count(1)

    def convert(node: yaml.Node, depth: int) -> Node:
        where, tag = place(node.start_mark), node.tag if node.tag not in _PLAIN_TAGS else ""
        if depth > MAX_DEPTH or next(visited) > MAX_NODES:
            raise InputError(f"{where}: {_TOO_LARGE}")
        if isinstance(node, yaml.ScalarNode):
            return Node(node.value, where, quoted=bool(node.style), tag=tag)
        if isinstance(node, yaml.SequenceNode):
            return Node([convert(item, depth + 1) for item in node.value], where, tag=tag)
        pairs = [(convert(key, depth + 1), convert(value, depth + 1)) for key, value in node.value]
        return Node(_mapping(pairs, repeats), where, tag=tag)

    try:
        documents = [convert(document, 0) for document in yaml.compose_all(text, yaml.BaseLoader)]
    except RecursionError:
        raise InputError(f"{source}: {_TOO_LARGE}") from None
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        hint = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Check the indentation and quotes."
        if "escape" in str(error.problem):
            hint = "Put a Windows path in single quotes, or use forward slashes."
        if "alias" in str(error):
            hint = "Quote text that starts with *."
        raise InputError(f"{place(error.problem_mark)}: not valid YAML: {error.problem}. {hint}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from error
    documents = [document for document in documents if not document.is_null]
    if len(documents) > 1:
        raise InputError(f"{documents[1].where}: a second YAML document begins; remove the `---` before it.")
    return documents[0] if documents else Node("", source)


def _mapping(pairs: list[tuple[Node, Node]], repeats: list[str]) -> dict[str, Node]:
    inherited: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for key, node in pairs:
        if not isinstance(key.value, str):
            raise InputError(f"{key.where}: a key must be plain text. Quote a value that starts with a brace.")
        if key.value == "<<" and not key.quoted:
            for source in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(source.value, dict):
                    raise InputError(f"{key.where}: << takes a mapping or a list of mappings.")
                inherited = source.value | inherited
        else:
            if key.value in own:
                repeats.append(f"{key.where}: {key.value} is given twice (also at {own[key.value].where}); keep one.")
            own[key.value] = replace(node, where=key.where)
    return inherited | own
