"""The model's files in a model folder: `config.json`, `model.safetensors` and perhaps `vocabulary.safetensors`."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import atomic_file, checksum, read_versioned_json, restore, write_json
from uniperceiver.model.config import ModelConfig

FORMAT_VERSION = 1
CONFIG, WEIGHTS, VOCABULARY = "config.json", "model.safetensors", "vocabulary.safetensors"
EXPORT = "export.json"
"""Marks a folder that holds ONNX graphs in place of the weights."""


class Stored(NamedTuple):
    config: ModelConfig
    weights: dict[str, Tensor]
    vocabularies: dict[str, Tensor]
    """Encoded vocabularies [V, F] that were computed from exactly these weights."""


def find_folder(model: str | os.PathLike[str]) -> Path:
    """A model folder, given as itself, as the run that holds it, or as a Hugging Face id."""
    path = Path(model).expanduser()
    for folder in (path, path / "model"):
        if (folder / CONFIG).is_file():
            return folder
    if path.is_file():
        raise InputError(f"{path} is a file, not a model folder. `uniperceiver convert` reads published checkpoints.")
    if path.is_dir():
        raise InputError(f"{path} is not a model folder: it has no {CONFIG}. A finished run leaves one in model/.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(model)) or path.parent.is_dir():
        raise InputError(f"The model folder {path} does not exist.")
    return download(str(model), ["*.json", "*.safetensors", "*.onnx", "*.data"], {})


def download(model: str, patterns: list[str], options: Mapping[str, Any]) -> Path:
    """The folder with those files of a hub id that match `patterns`. `options` go to `snapshot_download`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=patterns, **options))
    except Exception as error:  # The hub client's errors have no common base.
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise InputError(f"{model} is neither a folder nor a model that the hub will serve: {reason}") from error


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of a safetensors file, and its metadata."""
    try:
        with safe_open(path, "pt") as stored:
            return {name: stored.get_tensor(name) for name in stored.keys()}, stored.metadata() or {}  # noqa: SIM118
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing.") from error
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or cut off: {error}") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_file(path) as temporary:
        try:
            save_file(plain, temporary, {"format": "pt", **(metadata or {})})
        except SafetensorError as error:  # How it reports a full disk.
            raise OSError(f"Could not write {path}: {error}") from error


def read_config(folder: Path) -> ModelConfig:
    stored = read_versioned_json(folder / CONFIG, FORMAT_VERSION)
    config = restore(ModelConfig, stored.get("architecture"), f"{folder / CONFIG}: architecture")
    try:
        config.check()
    except InputError as error:
        raise InputError(f"{folder / CONFIG}: {error}") from error
    return config


def read(folder: Path) -> Stored:
    weights = _read_weights(folder)
    vocabularies: dict[str, Tensor] = {}
    if (folder / VOCABULARY).exists():
        tables, metadata = read_tensors(folder / VOCABULARY)
        if metadata.get("weights") == checksum(folder / WEIGHTS):
            vocabularies = tables
    return Stored(read_config(folder), weights, vocabularies)


def _read_weights(folder: Path, visited: tuple[Path, ...] = ()) -> dict[str, Tensor]:
    if (folder / EXPORT).is_file():
        raise InputError(
            f"{folder} is an exported model, which only predicts: it has no PyTorch weights to train, fold, inspect "
            "or load. Use the model that it came from, or `Predictor`."
        )
    base = read_versioned_json(folder / CONFIG, FORMAT_VERSION).get("base")
    weights, _ = read_tensors(folder / WEIGHTS)
    if base is None:
        return weights
    places = [folder / str(base.get(key)) for key in ("relative_path", "path")] if isinstance(base, dict) else []
    for place in places:
        if (
            (place / WEIGHTS).is_file()
            and place.resolve() not in visited
            and checksum(place / WEIGHTS) == base.get("checksum")
        ):
            return _read_weights(place, (*visited, folder.resolve())) | weights
    raise InputError(
        f"{folder} holds only tuned weights, and the model they were tuned from ({places[-1] if places else base}) has "
        f"moved or changed. Put it back, or give its new place as base.path in {folder / CONFIG}."
    )


def write(folder: Path, stored: Stored, base: Path | None = None) -> None:
    """With `base`, the folder keeps only the weights that differ from those of that model folder."""
    description = {"model_type": "uniperceiver", "format_version": FORMAT_VERSION}
    weights = stored.weights
    if base is not None:
        if base.resolve() == folder.resolve():
            raise InputError(f"{folder} cannot be its own base model.")
        original = _read_weights(base)
        weights = {
            name: value
            for name, value in weights.items()
            if name not in original or not value.cpu().equal(original[name])
        }
        places = {"path": str(base.resolve()), "relative_path": os.path.relpath(base.resolve(), folder.resolve())}
        description["base"] = {**places, "checksum": checksum(base / WEIGHTS)}
    write_tensors(folder / WEIGHTS, weights)
    if stored.vocabularies:
        write_tensors(folder / VOCABULARY, stored.vocabularies, {"weights": checksum(folder / WEIGHTS)})
    else:
        (folder / VOCABULARY).unlink(missing_ok=True)
    write_json(folder / CONFIG, {**description, "architecture": dataclasses.asdict(stored.config)})


def mismatches(expected: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name that is missing, unknown or of another shape, what is wrong."""
    problems = {name: "is not part of the model" for name in given if name not in expected}
    for name, wanted in expected.items():
        if name not in given:
            problems[name] = "is missing"
        elif given[name].shape != wanted.shape:
            problems[name] = f"has shape {list(given[name].shape)}, but the model needs {list(wanted.shape)}"
    return problems


def describe_mismatches(problems: Mapping[str, str]) -> str:
    shown = "; ".join(f"{name} {problem}" for name, problem in list(problems.items())[:3])
    return shown + (f"; and {len(problems) - 3} more" if len(problems) > 3 else "")
