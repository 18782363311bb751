"""The model's files in a model folder: `config.json`, `model.safetensors` and perhaps `vocabulary.safetensors`."""

import dataclasses
import shutil
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder, checksum, read_versioned_json, restore
from uniperceiver.hub import NO_OPTIONS, HubOptions
from uniperceiver.loading.folder import CONFIG, FORMAT_VERSION, WEIGHTS, Reference, read_config, relative, write_config
from uniperceiver.loading.locating import find_base
from uniperceiver.model import ModelConfig
from uniperceiver.tensor_files import read_tensors, write_tensors

VOCABULARY = "vocabulary.safetensors"
EXPORT = "export.json"
"""Marks a folder that holds ONNX graphs in place of the weights."""


class Stored(NamedTuple):
    config: ModelConfig
    weights: dict[str, Tensor]
    vocabularies: dict[str, Tensor]
    """Encoded vocabularies [V, F] that were computed from exactly these weights."""


def read(folder: Path, *, mapped: bool = False, options: HubOptions = NO_OPTIONS) -> Stored:
    if (folder / EXPORT).is_file():
        raise InputError(
            f"{folder} is an exported model, which only predicts: it has no PyTorch weights to train, fold, inspect "
            "or load. Use the model that it came from, or `Predictor`."
        )
    weights: dict[str, Tensor] = {}
    for each in reversed(lineage(folder, options)):
        weights |= read_tensors(each / WEIGHTS, mapped=mapped)[0]
    tables, metadata = read_tensors(folder / VOCABULARY) if (folder / VOCABULARY).exists() else ({}, {})
    is_current = tables and metadata.get("weights") == checksum(folder / WEIGHTS)
    return Stored(read_config(folder), weights, tables if is_current else {})


def lineage(folder: Path, options: HubOptions = NO_OPTIONS) -> list[Path]:
    """A model folder, the one that it refers to for its other weights, and so on."""
    found = [folder.resolve()]
    while (base := read_versioned_json(file := found[-1] / CONFIG, FORMAT_VERSION).get("base")) is not None:
        base = base if isinstance(base, dict) else {}
        if "id" in base:
            return [*found, find_base(restore(Reference, base, f"{file}: base"), file, options)]
        places = [(found[-1] / str(base.get(key))).resolve() for key in ("relative_path", "path")]
        places += [_earlier(place, str(base.get("checksum"))) for place in places]
        there = (place for place in places if place not in found and (place / WEIGHTS).is_file())
        if (match := next((each for each in there if checksum(each / WEIGHTS) == base.get("checksum")), None)) is None:
            raise InputError(
                f"{found[-1]} holds only tuned weights, and the model they were tuned from ({places[0]}) has moved or "
                f"changed. Put it back, or give its new place as base.relative_path in {file}."
            )
        found.append(match)
    return found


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
    weights, first = stored.weights, None if base is None else lineage(base)[-1]
    reference = None if first is None else _reference(first, folder)
    if first is not None and reference is not None:
        original = read_tensors(first / WEIGHTS, mapped=True)[0]
        weights = {
            name: value
            for name, value in weights.items()
            if name not in original or not value.cpu().equal(original[name].to(value.dtype))
        }
    write_tensors(folder / WEIGHTS, weights)
    if stored.vocabularies:
        write_tensors(folder / VOCABULARY, stored.vocabularies, {"weights": checksum(folder / WEIGHTS)})
    else:
        (folder / VOCABULARY).unlink(missing_ok=True)
    write_config(folder, stored.config, reference)


def _reference(base: Path, folder: Path) -> dict[str, str] | None:
    """Never an absolute path, since users publish their folders. None if there is no other way to name `base`."""
    if base == folder.resolve():
        raise InputError(f"{folder} cannot be its own base model.")
    if source := Reference.of(base):
        return dataclasses.asdict(source.seen_from(folder))
    way = relative(base, folder)
    return None if way is None else {"relative_path": way, "checksum": checksum(base / WEIGHTS)}
