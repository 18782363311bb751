"""The model card: a README.md in the model folder, with the front matter that the Hugging Face hub reads."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from types import MappingProxyType
from typing import Any, NamedTuple

import yaml

from uniperceiver.files import write_text
from uniperceiver.loading.storage import Reference
from uniperceiver.model import BASE, ModelConfig, TaskCard

NAME = "README.md"

_HUB_TASKS = {
    ("caption", "image"): "image-to-text",
    ("caption", "video"): "video-text-to-text",
    ("classification", "image"): "image-classification",
    ("classification", "video"): "video-classification",
    ("retrieval", "image"): "zero-shot-image-classification",
    ("retrieval", "video"): "feature-extraction",
    ("vqa", "image"): "image-text-to-text",
    ("vqa", "video"): "video-text-to-text",
    ("fields", "image"): "image-text-to-text",
    ("masked_words", "text"): "fill-mask",
    ("text_classification", "text"): "text-classification",
}
_CALLS = {
    "caption": 'caption("{file}")',
    "classification": 'classify("{file}"{labels})',
    "retrieval": 'match("{file}", ["a dog", "a red car"])',
    "vqa": 'answer("{file}", "what is this?")',
    "fields": 'extract("{file}")',
    "masked_words": 'fill("the sky is [MASK]")',
    "text_classification": 'classify_text("a fine film")',
}
# Config keys that hold text, which may begin with a slash and still be no path.
_TEXT_KEYS = ("LABELS", "LABEL_TEXTS", "TEMPLATE", "COLUMNS", "PROMPT")


class TaskData(NamedTuple):
    source: str
    """The annotation file or folder."""
    train: int
    """The number of samples trained on."""
    test: int
    """The number of records scored."""


def write_model_card(
    folder: Path,
    config: ModelConfig,
    *,
    parameters: int,
    run_config: str | None = None,
    data: Mapping[str, TaskData] = MappingProxyType({}),
    scores: Mapping[str, Mapping[str, float]] = MappingProxyType({}),
    exported: str | None = None,
) -> None:
    """Write `folder`/README.md. `data` and `scores` are by task, and `run_config` is the run's YAML.

    `exported` is the precision of a folder that holds ONNX graphs.

    The card is meant to be uploaded, so a path that reaches outside the project keeps only its last name.
    """
    data = {name: each._replace(source=short_path(each.source)) for name, each in data.items()}
    # The tasks of this run say more about the model than those that it inherited.
    cards = sorted(
        config.tasks, key=lambda card: (not (card.name in data and data[card.name].train), card.name == BASE)
    )
    sections = [
        "# Uni-Perceiver model",
        "One transformer for images, video and text, trained with the `uniperceiver` library.",
        _table(("Part", "Is"), describe_model(config, parameters).items()),
        "## Use",
        _fenced("python", _example(cards)),
        f"This is an ONNX export in {exported}. It runs on the CPU, and needs `onnxruntime`."
        if exported
        else "After `import uniperceiver.hf`, the Auto classes and pipelines of transformers load it too.",
        "## Data",
        _table(("Task", "Kind", "Data", "Trained on", "Scored on"), (_data_row(card, data) for card in cards)),
        "## Scores",
        _scores(scores),
    ]
    if run_config is not None:
        summary = "The config of the run, with paths outside the project cut to their last name"
        shown = config_to_share(run_config)
        sections += ["## Config", f"<details><summary>{summary}</summary>", _fenced("yaml", shown), "</details>"]
    _write(folder, _front_matter(cards, data, scores), sections)


def write_task_card(
    folder: Path, card: TaskCard, base: Reference, library: str, notes: Sequence[str], *, chat: bool, activated: bool
) -> None:
    """The README.md of one task that was written for `library`: transformers, or peft. `notes` say how to call it."""
    kind = "image-text-to-text" if chat else "zero-shot-image-classification"
    front = {"library_name": library, "tags": ["uniperceiver"], "pipeline_tag": kind}
    front |= {"base_model": base.id} if base.commit else {}  # The hub takes only an id there.
    facts = {"Starting model": short_path(base.id), "Task": f"{card.name} ({card.kind})", "Prompt": card.prompt}
    form = "a LoRA adapter to" if library == "peft" else "a checkpoint of the same class as"
    # For an adapter, a pipeline would otherwise take the preprocessing of the starting model.
    parts = ("processor",) if chat else ("image_processor", "tokenizer")
    code = [f'pipe = pipeline("{kind}", folder, {", ".join(f"{part}=folder" for part in parts)})']
    if card.labels:
        code.append(f"labels = {list(card.label_texts or card.labels)!r}")
        code += [] if chat else [f'pipe("a.jpg", candidate_labels=labels, hypothesis_template={card.template!r})']
    lines = ["from transformers import pipeline", "", 'folder = "FOLDER_OR_HUB_ID"', *code]
    if activated:  # transformers alone would load the adapter, and never turn it on.
        lines = [
            "from peft import PeftModel\nfrom transformers import AutoModelForImageTextToText\n",
            f"base = AutoModelForImageTextToText.from_pretrained({short_path(base.id)!r})",
            'model = PeftModel.from_pretrained(base, "FOLDER_OR_HUB_ID")',
        ]
        notes = [
            "It is an activated LoRA, which starts at the prompt. Load it with `PeftModel`, and no other way.",
            *notes,
        ]
    sections = [
        "# A task taught with uniperceiver",
        f"This is {form} its starting model. It loads with {library} alone.",
        _table(("Part", "Is"), (each for each in facts.items() if each[1])),
        _fenced("python", "\n".join(lines)),
    ]
    if library == "peft" and not base.commit:
        sections.append("The starting model is a folder, named as seen from this one. Run the code from here.")
    _write(folder, front, [*sections, *notes])


def _write(folder: Path, front: Mapping[str, Any], sections: Sequence[str]) -> None:
    heading = f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True)}---"
    write_text(folder / NAME, "\n\n".join([heading, *sections]) + "\n")


def _front_matter(
    cards: Sequence[TaskCard], data: Mapping[str, TaskData], scores: Mapping[str, Mapping[str, float]]
) -> dict[str, Any]:
    tags = [(card.name, _HUB_TASKS[card.kind, card.media]) for card in cards if (card.kind, card.media) in _HUB_TASKS]
    kinds = dict(tags)  # A starting model has several kinds under its one name.
    front: dict[str, Any] = {
        "library_name": "uniperceiver",
        "tags": ["uniperceiver", *dict.fromkeys(tag for _, tag in tags)],
    }
    if tags:
        front["pipeline_tag"] = tags[0][1]
    results = []
    for name in (name for name in scores if name in data):
        finite = {metric: value for metric, value in scores[name].items() if metric != "n" and math.isfinite(value)}
        if finite:
            results.append(
                {
                    "task": {"type": kinds.get(name, "other"), "name": name},
                    "dataset": {"type": "custom", "name": data[name].source or name},
                    "metrics": [{"type": metric, "value": round(float(value), 2)} for metric, value in finite.items()],
                }
            )
    return front | ({"model-index": [{"name": "uniperceiver", "results": results}]} if results else {})


def _example(cards: Sequence[TaskCard]) -> str:
    calls: dict[str, str] = {}
    for card in (card for card in cards if card.kind in _CALLS):
        file = "a.mp4" if card.media == "video" else "a.jpg"
        calls.setdefault(
            card.kind, _CALLS[card.kind].format(file=file, labels="" if card.labels else ', ["cat", "dog"]')
        )
    start = ["from uniperceiver import Predictor", "", 'predictor = Predictor.from_pretrained("FOLDER_OR_HUB_ID")']
    return "\n".join([*start, *(f"predictor.{call}" for call in calls.values())])


def _data_row(card: TaskCard, data: Mapping[str, TaskData]) -> tuple[str, ...]:
    kind = f"{card.kind.replace('_', ' ')} ({card.media}{f', {len(card.labels):,} labels' if card.labels else ''})"
    if card.name not in data:
        return card.name, kind, "that of the starting model" if data else "not recorded here", "", ""
    source, train, test = data[card.name]
    return card.name, kind, source, f"{train:,}", f"{test:,}"


def _scores(scores: Mapping[str, Mapping[str, float]]) -> str:
    rows = [
        (name, ", ".join(f"{metric} {format_score(value)}" for metric, value in metrics.items()))
        for name, metrics in scores.items()
    ]
    if not rows:
        return "These weights have not been scored."
    legend = "Metrics other than perplexity are times 100, as papers print them, and n counts samples."
    return f"{legend}\n\n{_table(('Task', 'Scores'), rows)}"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |"

    return "\n".join([line(heading), "|---" * len(heading) + "|", *map(line, rows)])


def _fenced(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def short_path(value: str) -> str:
    """`value` itself, unless it is a path that starts at a root, a home or a parent folder."""
    path = PureWindowsPath(value)  # It understands both kinds of slash, on any system.
    if not (path.root or value.startswith("~") or path.parts[:1] == ("..",)):
        return value
    is_home = path.name.startswith("~") or path.parent.name in ("home", "Users") or path.name == Path.home().name
    return "..." if is_home else f".../{path.name}"


def config_to_share(text: str) -> str:
    """A run's YAML with a `short_path` for each path."""
    return yaml.safe_dump(_without_paths(yaml.safe_load(text)), sort_keys=False, allow_unicode=True)


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key in _TEXT_KEYS else _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    return short_path(value) if isinstance(value, str) else value


def describe_model(config: ModelConfig, parameters: int) -> dict[str, str]:
    """In a few lines, as the card and the report both give it."""
    towers = [modality for modality in ("image", "text") if config.tower_name(modality) != "shared"]
    return {
        "Parameters": f"{parameters:,}",
        "Blocks": _blocks(config),
        "Towers": f"a separate one for {' and for '.join(towers)}" if towers else "one, shared by images and text",
        "Experts": _experts(config),
        "Images": f"{config.image.size} pixels a side, in patches of {config.image.patch}",
        "Text": f"{config.text.vocab_size:,} tokens, {config.text.max_length} positions",
    }


def format_score(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"


def _blocks(config: ModelConfig) -> str:
    sides = {}
    for side in ("image", "text"):
        count, shape = sum(side in config.modalities_in(at) for at in range(config.depth)), config.shape(side)
        sides[side] = f"{count} of width {shape.width}, with {shape.heads} heads"
    return sides["image"] if sides["image"] == sides["text"] else "; ".join(f"{k}: {v}" for k, v in sides.items())


def _experts(config: ModelConfig) -> str:
    experts, layers = config.experts, [str(layer) for layer in range(config.depth) if config.has_experts(layer)]
    if not layers:
        return "none"
    is_range = len(layers) > 3 and int(layers[-1]) - int(layers[0]) == len(layers) - 1
    where = f"layer{'s' * (len(layers) > 1)} " + (f"{layers[0]} to {layers[-1]}" if is_range else ", ".join(layers))
    if experts.folded:
        return f"folded into {len(experts.folded)} dense weights, picked by the {experts.router} router, in {where}"
    rank = f", of rank {' or '.join(map(str, sorted({experts.rank, *experts.ranks})))}" if experts.rank else ""
    return f"{experts.top_k} of {experts.total}{rank}, chosen by the {experts.router} router, in {where}"
