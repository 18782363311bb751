"""Low-rank updates as files for other libraries: a checkpoint of the base model's class, or a PEFT adapter."""

import json
import shutil
from pathlib import Path, PureWindowsPath
from typing import Any

from uniperceiver.files import read_json, write_json
from uniperceiver.hub import ADAPTER_CONFIG, CONFIG, SMALL_FILES, Repository
from uniperceiver.loading.adapters import ACTIVATION, ADAPTER_WEIGHTS, Updates
from uniperceiver.loading.storage import WEIGHTS, Reference
from uniperceiver.tensor_files import write_tensors

_MODEL_FILES = (CONFIG, "generation_config.json")


def write_transformers(folder: Path, base: Repository, updates: Updates) -> None:
    """In fp32, since rounding the sum to the bf16 that some models are published in would lose much of an update."""
    _copy_settings(folder, base, without=())
    tensors = {name: value.float() if value.is_floating_point() else value for name, value in base.tensors().items()}
    for name, (a, b) in updates.items():
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].addmm(b, a)
    write_tensors(folder / WEIGHTS, tensors)
    config = read_json(folder / CONFIG)
    for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, "float32")
    write_json(folder / CONFIG, config)


def write_peft(
    folder: Path, base: Repository, updates: Updates, source: Reference, model_class: str, activation: list[int]
) -> None:
    """With `activation`, the adapter applies only from those tokens on."""
    _copy_settings(folder, base, without=_MODEL_FILES)
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": factor.clone()
        for name, factors in updates.items()
        for letter, factor in zip("AB", factors, strict=True)
    }
    write_tensors(folder / ADAPTER_WEIGHTS[0], tensors)
    rank = max(len(a) for a, _ in updates.values())
    others = {name: len(a) for name, (a, _) in updates.items() if len(a) != rank}
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
    settings |= {"target_modules": list(updates), "base_model_name_or_path": source.id, "revision": source.commit}
    settings |= {"auto_mapping": {"base_model_class": model_class, "parent_library": "transformers"}}
    settings |= {ACTIVATION: activation, "task_type": "CAUSAL_LM"} if activation else {"task_type": None}
    write_json(folder / ADAPTER_CONFIG, settings | {"inference_mode": True})


def _copy_settings(folder: Path, base: Repository, without: tuple[str, ...]) -> None:
    for filename in ("processor_config.json", *_MODEL_FILES):
        base.file(filename)  # Refuses a part of a download, which would give an export that fails later.
    for path in (path for pattern in SMALL_FILES for path in base.settings.glob(pattern)):
        if path.name.endswith(".index.json") or path.name in without:
            continue
        if path.name.endswith("config.json"):
            write_json(folder / path.name, json.loads(path.read_bytes(), object_hook=_without_paths))
        else:
            shutil.copyfile(path, folder / path.name)


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it loaded from, in keys such as `_name_or_path` and `tokenizer_file`."""
    paths = [key for key in settings if key.endswith(("_path", "_file")) and PureWindowsPath(str(settings[key])).root]
    return {key: value for key, value in settings.items() if key not in paths}
