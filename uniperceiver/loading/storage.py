"""The model's files in a model folder: `config.json`, `model.safetensors` and perhaps `vocabulary.safetensors`."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder, checksum, read_versioned_json, restore, write_json
from uniperceiver.loading.locating import CONFIG, MODEL_TYPE, Source, find_folder
from uniperceiver.model.config import ModelConfig
from uniperceiver.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 1
WEIGHTS, VOCABULARY = "model.safetensors", "vocabulary.safetensors"
EXPORT = "export.json"
"""Marks a folder that holds ONNX graphs in place of the weights."""


class Stored(NamedTuple):
    config: ModelConfig
    weights: dict[str, Tensor]
    vocabularies: dict[str, Tensor]
    """Encoded vocabularies [V, F] that were computed from exactly these weights."""


def read_config(folder: Path) -> ModelConfig:
    stored = read_versioned_json(folder / CONFIG, FORMAT_VERSION)
    config = restore(ModelConfig, stored.get("architecture"), f"{folder / CONFIG}: architecture")
    try:
        config.check()
    except InputError as error:
        raise InputError(f"{folder / CONFIG}: {error}") from error
    return config


def read(folder: Path, *, mapped: bool = False) -> Stored:
    weights = _read_weights(folder, mapped=mapped)
    vocabularies: dict[str, Tensor] = {}
    if (folder / VOCABULARY).exists():
        tables, metadata = read_tensors(folder / VOCABULARY)
        if metadata.get("weights") == checksum(folder / WEIGHTS):
            vocabularies = tables
    return Stored(read_config(folder), weights, vocabularies)


def _read_weights(folder: Path, *, mapped: bool) -> dict[str, Tensor]:
    if (folder / EXPORT).is_file():
        raise InputError(
            f"{folder} is an exported model, which only predicts: it has no PyTorch weights to train, fold, inspect "
            "or load. Use the model that it came from, or `Predictor`."
        )
    weights: dict[str, Tensor] = {}
    for each in reversed(lineage(folder)):
        weights |= read_tensors(each / WEIGHTS, mapped=mapped)[0]
    return weights


def lineage(folder: Path) -> list[Path]:
    """A model folder, the one that it refers to for its other weights, and so on."""
    found = [folder.resolve()]
    while (base := read_versioned_json(found[-1] / CONFIG, FORMAT_VERSION).get("base")) is not None:
        base = base if isinstance(base, dict) else {}
        if "id" in base:
            return [*found, _converted_base(found[-1], base)]
        places = [(found[-1] / str(base.get(key))).resolve() for key in ("relative_path", "path")]
        places += [_earlier(place, str(base.get("checksum"))) for place in places]
        there = (place for place in places if place not in found and (place / WEIGHTS).is_file())
        if (match := next((each for each in there if checksum(each / WEIGHTS) == base.get("checksum")), None)) is None:
            raise InputError(
                f"{found[-1]} holds only tuned weights, and the model they were tuned from ({places[1]}) has moved or "
                f"changed. Put it back, or give its new place as base.path in {found[-1] / CONFIG}."
            )
        found.append(match)
    return found


def _converted_base(folder: Path, base: dict[str, Any]) -> Path:
    """The outside model that `folder` refers to, which is fetched and converted if need be."""
    wanted = restore(Source, base, f"{folder / CONFIG}: base")
    try:
        place = find_folder(wanted.name)
    except InputError as error:
        raise InputError(f"{folder} holds only what was learned, and needs its starting model. {error}") from error
    if (source := Source.of(place)) is None or source.checksum != wanted.checksum:
        raise InputError(
            f"{folder} holds only what was learned, and the weights of {wanted.name} are no longer those that it "
            f"started from. Put those back, or give their new place as base.id in {folder / CONFIG}."
        )
    return place.resolve()


def _earlier(folder: Path, weights_checksum: str) -> Path:
    return folder.parent / f"earlier-{weights_checksum}"


def keep_earlier(folder: Path) -> Path:
    """Copy a model that is about to be replaced to where the models that were tuned from it will look for it."""
    place = _earlier(folder, checksum(folder / WEIGHTS))
    if not place.exists():
        with atomic_folder(place) as temporary:
            shutil.copytree(folder, temporary, symlinks=True, dirs_exist_ok=True)
    return place


def write(folder: Path, stored: Stored, base: Path | None = None) -> None:
    """With `base`, the folder keeps only the weights that differ from those of that model folder.

    If that refers to another in turn, the folder refers to the first of the line, and needs none in between.
    """
    weights, reference = stored.weights, None
    if base is not None:
        base = lineage(base)[-1]
        if base == folder.resolve():
            raise InputError(f"{folder} cannot be its own base model.")
        original = _read_weights(base, mapped=True)
        weights = {
            name: value
            for name, value in weights.items()
            if name not in original or not value.cpu().equal(original[name].to(value.dtype))
        }
        places = {"path": str(base), "relative_path": os.path.relpath(base, folder.resolve())}
        source = Source.of(base)
        reference = dataclasses.asdict(source) if source else {**places, "checksum": checksum(base / WEIGHTS)}
    write_tensors(folder / WEIGHTS, weights)
    if stored.vocabularies:
        write_tensors(folder / VOCABULARY, stored.vocabularies, {"weights": checksum(folder / WEIGHTS)})
    else:
        (folder / VOCABULARY).unlink(missing_ok=True)
    write_config(folder, stored.config, reference)


def write_config(folder: Path, config: ModelConfig, base: Mapping[str, str] | None = None) -> None:
    description = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION} | ({"base": base} if base else {})
    write_json(folder / CONFIG, {**description, "architecture": dataclasses.asdict(config)})
