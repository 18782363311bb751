"""YAML as untyped text under dotted keys, which remembers its lines. The schema decides what a value means."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from os.path import isfile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from uniperceiver.errors import InputError, suggest
from uniperceiver.files import shipped_configs
from uniperceiver.textfiles import read_text

MAX_BYTES, MAX_DEPTH, MAX_NODES, MAX_BASES = 8 << 20, 32, 500_000, 64
COMMAND_LINE = "the command line"
_TOO_LARGE = f"more than {MAX_DEPTH} levels of nesting or {MAX_NODES} values, with anchors' aliases included."
_PLAIN_TAGS = [f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "seq", "map")]
_FRACTION = ("POSEMBED_SCALE", "tag:yaml.org,2002:python/object/apply:eval")
"""The key and the tag with which the original writes a fraction. It stays text here."""
_HINTS = {
    "\\t": "Indent with spaces, not tabs.",
    "escape": "Put a Windows path in single quotes, or use forward slashes.",
    "alias": "Quote text that starts with *.",
}


class Node(NamedTuple):
    value: "str | list[Node] | Nodes"
    where: str
    """The file and line, or `the command line`."""
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL", "None")

    @classmethod
    def of(cls, value: Any, where: str) -> "Node":
        """From a Python value."""
        if isinstance(value, Mapping):
            return cls(_dotted({str(key): cls.of(each, where) for key, each in value.items()}), where)
        if isinstance(value, list | tuple):
            return cls([cls.of(each, where) for each in value], where)
        return cls(str(value), where, quoted=value is not None)


Nodes = dict[str, Node]
Overrides = Mapping[str, Any] | Sequence[Any]


def _dotted(mapping: Nodes) -> Nodes:
    """With the keys of inner mappings joined to their own."""
    joined: Nodes = {}
    for name, node in mapping.items():
        inner = node.value if isinstance(node.value, dict) else {}
        joined |= {f"{name}.{key}": each for key, each in inner.items()} or {name: node}
    return joined


def _sections(name: str) -> list[str]:
    """Those that a dotted key lies in, outermost first."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def entries(nodes: Nodes, section: str) -> dict[str, Nodes]:
    """The keys of each entry of a section, such as `TASKS`. An entry that is a value has it under the key ""."""
    found: dict[str, Nodes] = {}
    for name, node in nodes.items():
        first, _, rest = name.partition(".")
        entry, _, key = rest.partition(".")
        if first == section and rest and (key or not node.is_null):
            found.setdefault(entry, {})[key] = node
    return found


def merge(base: Nodes, over: Nodes) -> Nodes:
    """Mappings merge. A list or a null replaces a mapping, and is replaced by one."""
    whole = {name for name, node in (base | over).items() if node.is_null or isinstance(node.value, list)}
    old, new = ({each for name in nodes for each in _sections(name)} for nodes in (base, over))
    # Of the two ways to give a run's length, the later one counts.
    replaced = whole & new | ({"SOLVER.EPOCHS"} if "SOLVER.MAX_ITER" in over else set())
    cleared = whole & over.keys()
    kept = {name: node for name, node in base.items() if name not in replaced and cleared.isdisjoint(_sections(name))}
    return kept | {name: node for name, node in over.items() if node.value != {} or name not in old}


def find_config(name: str, beside: Path = Path(), where: str = "") -> Path:
    path, shipped = beside / Path(name.replace("\\", "/")).expanduser(), shipped_configs()
    short = name.removeprefix("configs/").removesuffix(".yaml")
    if not isfile(path) and short not in shipped:
        raise InputError(f"{where}{path} is neither a file nor a shipped config. {suggest(short, shipped)}")
    return path if isfile(path) else shipped[short]


def read_tree(path: Path) -> tuple[Nodes, list[str]]:
    """The keys in a file, merged over those of its `_BASE_` files, and a message for each key given twice."""
    opened = count(1)
    repeats: list[str] = []

    def read(path: Path, within: tuple[Path, ...]) -> Nodes:
        if path.resolve() in within:
            raise InputError(f"_BASE_ goes in a circle: {' -> '.join(map(str, (*within, path)))}.")
        if next(opened) > MAX_BASES:
            raise InputError(f"{within[0]} draws on more than {MAX_BASES} _BASE_ files.")
        root = _parse(_as_typed(read_text(path, max_bytes=MAX_BYTES)), str(path), repeats)
        if not isinstance(root.value, dict):
            raise InputError(f"{root.where}: a config is a mapping, with lines such as `SEED: 0`.")
        merged: Nodes = {}
        if (bases := root.value.pop("_BASE_", None)) and not bases.is_null:
            for base in bases.value if isinstance(bases.value, list) else [bases]:
                if not isinstance(base.value, str):
                    raise InputError(f"{base.where}: _BASE_ takes a file name or a list of them.")
                found = find_config(base.value, path.parent, f"{base.where}: _BASE_ ")
                merged = merge(merged, read(found, (*within, path.resolve())))
        return merge(merged, root.value)

    return read(path, ()), repeats


def _as_typed(text: str) -> str:
    """Undo what pasting from a web page adds: a code fence, and no-break spaces before values. Lines stay in place."""
    if text.startswith("```"):
        text = re.sub(r"\A```\w*", "", text.rstrip().removesuffix("```"))
    return re.sub(r"(?m)^[ \xa0-]*+(?:[\w.-]++:[ \xa0]*+)?", lambda match: match[0].replace("\xa0", " "), text)


def read_overrides(overrides: Overrides) -> list[tuple[str, Node]]:
    """Each dotted key and its value, in order. A list may also hold `KEY=VALUE` words."""
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides as a dict or a list, not as the one text {overrides!r}.")
    words = chain.from_iterable(overrides.items()) if isinstance(overrides, Mapping) else iter(overrides)
    pairs: list[tuple[str, Node]] = []
    for word in words:
        key, equals, text = str(word).partition("=")
        if (value := text if equals else next(words, ...)) is ...:
            raise InputError(f"The override {key} has no value. Overrides come in pairs: KEY VALUE.")
        pairs += _dotted({key: _from_word(value) if isinstance(value, str) else Node.of(value, COMMAND_LINE)}).items()
    return pairs


def _from_word(text: str) -> Node:
    ends = text[:1] + text[-1:]
    if ends not in ("[]", "()", "''", '""') and not (ends == "{}" and ": " in text):
        return Node(text, COMMAND_LINE)
    repeats: list[str] = []
    node = _parse(f"[{text[1:-1]}]" if ends == "()" else text, COMMAND_LINE, repeats)  # Detectron2 writes (a, b).
    if repeats:
        raise InputError(repeats[0])
    return node


def _parse(text: str, source: str, repeats: list[str]) -> Node:
    """`yaml.compose` builds no Python objects, so no tag is acted on, and leaves aliases for us to count."""
    visited = count(1)

    def place(mark: Any) -> str:
        return f"{source}, line {mark.line + 1}" if source != COMMAND_LINE and mark is not None else source

    def convert(node: yaml.Node, depth: int, key: Any = None) -> Node:
        where = place(node.start_mark)
        if depth > MAX_DEPTH or next(visited) > MAX_NODES:
            raise InputError(f"{where}: {_TOO_LARGE}")
        if node.tag not in _PLAIN_TAGS and (key, node.tag) != _FRACTION:
            raise InputError(f"{where}: this has the YAML tag {node.tag}. Tags are never run; write the plain value.")
        if isinstance(node, yaml.ScalarNode):
            return Node(node.value, where, quoted=bool(node.style))
        if isinstance(node, yaml.SequenceNode):
            return Node([convert(item, depth + 1) for item in node.value], where)
        pairs = [(convert(key, depth + 1), convert(value, depth + 1, key.value)) for key, value in node.value]
        return Node(_mapping(pairs, repeats), where)

    try:
        composed = list(yaml.compose_all(text, yaml.BaseLoader))
    except RecursionError:
        raise InputError(f"{source}: {_TOO_LARGE}") from None
    except yaml.MarkedYAMLError as error:
        said = f"{error.context} {error.problem}"
        hint = next((hint for word, hint in _HINTS.items() if word in said), "Check the indentation and quotes.")
        raise InputError(f"{place(error.problem_mark)}: not valid YAML: {error.problem}. {hint}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from error
    documents = [document for each in composed if not (document := convert(each, 0)).is_null]
    if len(documents) > 1:
        raise InputError(f"{documents[1].where}: a second YAML document begins; remove the `---` before it.")
    return documents[0] if documents else Node({}, source)


def _mapping(pairs: list[tuple[Node, Node]], repeats: list[str]) -> Nodes:
    inherited: Nodes = {}
    own: Nodes = {}
    places: dict[str, str] = {}
    for key, node in pairs:
        if not isinstance(key.value, str):
            raise InputError(f"{key.where}: a key must be plain text. Quote a value that starts with a brace.")
        if key.value == "<<" and not key.quoted:
            for source in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(source.value, dict):
                    raise InputError(f"{key.where}: << takes a mapping or a list of mappings.")
                inherited = source.value | inherited
            continue
        for name in (name for name in (key.value, *_dotted({key.value: node})) if name in places):
            repeats.append(f"{key.where}: {name} is given twice (also at {places[name]}); keep one.")
        places |= dict.fromkeys((key.value, *_dotted({key.value: node})), key.where)
        own[key.value] = node._replace(where=key.where)
    return {name: node for name, node in inherited.items() if name.partition(".")[0] not in own} | _dotted(own)
