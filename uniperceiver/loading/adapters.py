"""A PEFT LoRA adapter as a model folder: its base model with one stage of low-rank experts."""

import dataclasses
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families.table import whole_model
from uniperceiver.families.towers import source_layers
from uniperceiver.files import restore
from uniperceiver.hub import Repository
from uniperceiver.loading.storage import SETTINGS, TOKENIZER, WEIGHTS, Reference, read_config, write_config
from uniperceiver.model import ExpertConfig, ModelConfig, Network, TaskCard
from uniperceiver.tensor_files import read_tensors, write_tensors

TASK_FILE = "uniperceiver_task.json"
"""In an adapter that we exported: its task, and the model that it was trained on."""
ACTIVATION = "alora_invocation_tokens"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

Updates = dict[str, tuple[Tensor, Tensor]]
"""For each linear layer, A [r, in] and B [out, r], whose product is added to its weight."""

# What is read here, or only says which weights the adapter has or how they were trained. Any other setting that is on
# is refused, so that a variant which PEFT adds later cannot pass for plain LoRA.
_PLAIN = (
    *("peft_version", "base_model_name_or_path", "revision", "auto_mapping", "task_type", "inference_mode"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
)
# The other ways to start, such as PiSSA, change the base model's weights too.
_ALLOWED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_ADAPTER, _FOREIGN = "(adapter)", "(any task)"
"""Listed among the tasks of the stage that an adapter has become. The second, if it came with no task of its own."""
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_EXPERT = re.compile(r"encoder\.blocks\.(\d+)\.towers\.(\w+)\..+")
_TEMPORAL = "encoder.embeddings.image.temporal"


def check_plain_lora(name: str, settings: Mapping[str, Any], *, is_ours: bool) -> None:
    """One that we exported may be an activated LoRA, which starts after the pictures."""
    for key, value in settings.items():
        if value and key not in (*_PLAIN, *[ACTIVATION] * is_ours) and value not in _ALLOWED.get(key, ()):
            raise InputError(
                f"The adapter {name} has {key} = {value}, and only plain LoRA can be read. Merge it with PEFT's "
                "merge_and_unload(), and give the saved model."
            )


def write_adapter(adapter: Repository, settings: Mapping[str, Any], base: Path, folder: Path) -> list[Path]:
    """Fill `folder` for an adapter to the converted model in `base`. Returns the weight files that were read."""
    source = Reference.of(base)
    assert source is not None
    config, stored = read_config(base), read_tensors(base / WEIGHTS, mapped=True)[0]
    layers = source_layers(config, whole_model(Repository(source.name, adapter.options)))
    own, updates = _cards(adapter, config), _packed(adapter.name, _read_updates(adapter, settings), layers, stored)
    stage = (_ADAPTER, *[_FOREIGN] * (adapter.file(TASK_FILE) is None), *(card.name for card in own))
    inside = {name: each for name, each in updates.items() if _EXPERT.match(name)}
    config, weights = with_experts(config, {stage: inside}, [x.name for x in own if settings.get(ACTIVATION)])
    # Only blocks have experts. A change elsewhere is merged, so that the base model is no longer to be had.
    outside = {name: b @ a for name, (a, b) in updates.items() if not _EXPERT.match(name) and b.any()}
    weights |= {f"{name}.weight": stored[f"{name}.weight"].float() + change for name, change in outside.items()}
    scale = restore(float, (adapter.json(TASK_FILE) or {}).get("logit_scale", 0.0), f"{TASK_FILE}: logit_scale")
    if scale > 0:  # Of a classifier that was fitted.
        own, weights["logit_scales.fitted"] = [replace(own[0], temperature="fitted")], torch.tensor(scale).log()
        most = max(config.max_logit_scale, 2 * scale)
        config = replace(config, temperatures=(*config.temperatures, "fitted"), max_logit_scale=most)
    config = replace(config, tasks=(*own, *(() if outside else config.tasks)))
    if (frames := max(card.clips.frames for card in own)) > config.image.max_frames:
        config = replace(config, image=replace(config.image, max_frames=frames))
        weights[_TEMPORAL] = torch.zeros(frames, stored[_TEMPORAL].shape[1])
    write_tensors(folder / WEIGHTS, weights)
    write_config(folder, config, dataclasses.asdict(source))
    for filename in (SETTINGS, TOKENIZER):
        shutil.copyfile(base / filename, folder / filename)
    return adapter.weight_files(ADAPTER_WEIGHTS)


def is_adapter(experts: ExpertConfig) -> bool:
    return len(experts.stages) == 1 and _ADAPTER in experts.stages[0]


def starting_shares(experts: ExpertConfig) -> Tensor | None:
    """[2 * tasks, 1]: the share of an adapter with which the tasks that are trained from it begin as it. One that
    continues a task of the adapter has it already. None if the start is not an adapter."""
    if len(experts.stages) != 2 or _ADAPTER not in experts.stages[0]:
        return None
    shares = [[float(task not in experts.stages[0])] for task in experts.stages[1]]
    return torch.tensor(shares, device="cpu").repeat_interleave(2, dim=0)


def is_stand_in(experts: ExpertConfig, task: str) -> bool:
    """Whether a task only stands for another's adapter, so that training from it need not keep it."""
    return bool(experts.stages) and _FOREIGN in experts.stages[0] and experts.stages_of(task) == [0]


def _cards(adapter: Repository, base: ModelConfig) -> list[TaskCard]:
    """The task that we exported. Another's adapter applies to all that its base model does."""
    if stored := adapter.json(TASK_FILE):
        return [restore(TaskCard, stored.get("task"), f"{adapter.folder / TASK_FILE}: task")]
    return [replace(card, name=card.kind, logit_bias=None) for card in base.tasks]


def _read_updates(adapter: Repository, settings: Mapping[str, Any]) -> Updates:
    """By the source's names, with PEFT's scale in B."""
    tensors, updates = adapter.tensors(ADAPTER_WEIGHTS), {}
    for key in tensors:
        layer = found[1] if (found := _FACTOR.fullmatch(key)) else ""
        a, b = (tensors.get(f"base_model.model.{layer}.lora_{letter}.weight") for letter in "AB")
        if a is None or b is None or (a.dim(), b.shape[1:]) != (2, a.shape[:1]):
            raise InputError(f"The adapter {adapter.name} holds {key}, which is not a LoRA pair of a linear layer.")
        try:
            patterns = (settings.get("alpha_pattern") or {}).items()
            own = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", layer))
            scale = next(own, settings.get("lora_alpha", 8)) / len(a) ** (0.5 if settings.get("use_rslora") else 1)
        except (re.error, AttributeError, TypeError) as error:
            raise InputError(f"The lora_alpha or alpha_pattern of {adapter.name} is not valid: {error}.") from error
        updates[layer] = a.float(), b.float() * scale
    if not updates:
        raise InputError(f"The adapter {adapter.name} holds no weights.")
    return updates


def _packed(
    name: str, theirs: Updates, layers: Mapping[str, Mapping[str, slice]], stored: Mapping[str, Tensor]
) -> Updates:
    """By our names. Where we pack several layers, each keeps its own part of the rank."""
    places = {layer: (ours, rows) for ours, parts in layers.items() for layer, rows in parts.items()}
    updates: Updates = {}
    for layer, (a, b) in theirs.items():
        ours, rows = places.get(layer, ("", slice(0)))
        if (weight := stored.get(f"{ours}.weight")) is None:
            raise InputError(f"The adapter {name} changes {layer}, which cannot be adapted here. Merge it with PEFT.")
        if weight[rows].shape != (len(b), a.shape[1]):
            raise InputError(f"The adapter {name} does not fit its base model: {layer} has another shape there.")
        tall = torch.zeros(len(weight), len(a))
        tall[rows] = b
        first_a, first_b = updates.get(ours, (a[:0], tall[:, :0]))
        updates[ours] = torch.cat([first_a, a]), torch.cat([first_b, tall], dim=1)
    return updates


def with_experts(
    config: ModelConfig, stages: Mapping[tuple[str, ...], Updates], text_only: Sequence[str]
) -> tuple[ModelConfig, dict[str, Tensor]]:
    """For each stage's tasks one expert, which a gate always gives the weight 1. Zeros fill up its smaller ranks."""
    places = [found.groups() for updates in stages.values() for name in updates if (found := _EXPERT.match(name))]
    places = places or [(str(config.depth - 1), "text")]
    ranks = tuple(max((len(a) for a, _ in updates.values()), default=1) for updates in stages.values())
    experts = ExpertConfig(
        "task",
        num_experts=1,
        top_k=1,
        layers=tuple(sorted({int(layer) for layer, _ in places})),
        noise=0.0,
        base=True,
        rank=ranks[0],
        towers=tuple(sorted({tower for _, tower in places})),
        stages=tuple(stages),
        text_only=tuple(text_only),
        ranks=ranks,
        apart=tuple(range(1, len(stages))),
    )
    config = replace(config, experts=experts)
    roles = Network.outline(config).roles
    weights = {
        name: torch.zeros(role.shape)
        for name, role in roles.items()
        if role.expert is not None or role.place == "gates"
    }
    for at, updates in enumerate(stages.values()):
        for name, (a, b) in updates.items():
            weights[f"{name}.experts.{at}.a"][: len(a)], weights[f"{name}.experts.{at}.b"][:, : len(a)] = a, b
    return config, weights
