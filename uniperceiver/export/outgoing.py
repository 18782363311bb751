"""Low-rank updates as files for other libraries: a checkpoint of the starting model's class, or a PEFT adapter."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from uniperceiver.families import llama
from uniperceiver.families.repository import Repository
from uniperceiver.files import write_json
from uniperceiver.loading.locating import Source, download
from uniperceiver.model import ModelConfig
from uniperceiver.segments import Modality
from uniperceiver.tensor_files import write_tensors

Updates = Mapping[str, tuple[Tensor, Tensor]]
"""For each linear layer of the starting model, A [r, in] and B [out, r]."""

_CLIP_PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.out_proj",),
    "mlp.up": ("mlp.fc1",),
    "mlp.down": ("mlp.fc2",),
}
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def their_layers(config: ModelConfig, tower: Modality, layer: int, part: str, a: Tensor, b: Tensor) -> Updates:
    """One update of ours as those of the layers that it packs. They share A, and each has its own rows of B."""
    is_llama = tower == "text" and config.chat is not None
    stack = "text_model.layers" if is_llama else f"{'text' if tower == 'text' else 'vision'}_model.encoder.layers"
    block = f"{'model.' if config.chat else ''}{stack}.{layer - config.side(tower).first_layer}"
    names = (llama.PROJECTIONS if is_llama else _CLIP_PROJECTIONS)[part]
    rows = b.split(list(config.shape(tower).qkv)) if part == "qkv" else b.chunk(len(names))
    return {f"{block}.{name}": (a.clone(), own.clone()) for name, own in zip(names, rows, strict=True)}


def write_transformers(folder: Path, source: Source, updates: Updates) -> None:
    """In fp32, since rounding the sum to the bf16 that some models are published in would lose much of an update."""
    tensors = Repository(source.name).tensors()
    tensors = {name: value.float() if value.is_floating_point() else value for name, value in tensors.items()}
    for name, (a, b) in updates.items():
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].addmm(b, a)
    write_tensors(folder / "model.safetensors", tensors)
    _copy_settings(folder, source, with_model=True)
    config = json.loads((folder / "config.json").read_bytes())
    for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, "float32")
    write_json(folder / "config.json", config)


def write_peft(folder: Path, source: Source, updates: Updates) -> None:
    rank = max(len(a) for a, _ in updates.values())
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": factor
        for name, factors in updates.items()
        for letter, factor in zip("AB", factors, strict=True)
    }
    write_tensors(folder / "adapter_model.safetensors", tensors)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(updates)}
    settings |= {"base_model_name_or_path": source.id, "revision": source.commit, "inference_mode": True}
    write_json(folder / "adapter_config.json", settings)
    _copy_settings(folder, source, with_model=False)


def _copy_settings(folder: Path, source: Source, *, with_model: bool) -> None:
    """The source's processor, set to the one view of an image that the task was trained on; and perhaps its config."""
    place = download(source.id, _SMALL_FILES, {"revision": source.commit}) if source.commit else Path(source.id)
    for path in (path for pattern in _SMALL_FILES for path in place.glob(pattern)):
        describes_model = path.name in ("config.json", "generation_config.json")
        if not path.name.endswith(".index.json") and (with_model or not describes_model):
            shutil.copyfile(path, folder / path.name)
    for path in folder.glob("*processor_config.json"):
        settings = json.loads(path.read_bytes())
        if "max_image_size" in (images := settings.get("image_processor", settings)):
            images["do_image_splitting"] = False
            write_json(path, settings)
