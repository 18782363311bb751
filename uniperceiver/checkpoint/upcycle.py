"""Turns a dense model into one with gated experts and the same outputs. E experts, k choices.

With a base weight, the dense weights become that, and the experts start at zero.

For whole experts, the gates score every expert 0, so in evaluation each route takes experts 0 to k - 1 in equal shares.
Those differ from the dense weights by perturbations that cancel in the merge, which gives the gates a gradient.

Token experts are copies of the dense MLP. They see different tokens, and so come apart.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import ExpertConfig, ModelConfig
from uniperceiver.model.roles import initial_value
from uniperceiver.seeding import generator

_PERTURBATION = 0.01
"""As a share of a tensor's root mean square. Gate noise picks other experts in training, where it does not cancel."""

_FAINT = 1e-7
"""Scales a top-1 token router, which then still spreads the tokens but gives each expert the probability 1 / E."""


def upcycle(weights: Mapping[str, Tensor], config: ModelConfig, seed: int = 0) -> dict[str, Tensor]:
    """`weights`, with each dense projection that has experts in `config` replaced by those experts and their gate.

    Everything else passes through. Outputs stay the same up to rounding, which `merge_in_half` makes coarser.
    """
    roles, experts, result = UniPerceiver.outline(config).roles, config.experts, dict(weights)
    if experts.merges and experts.has_base:
        new = {name: role for name, role in roles.items() if role.place == "gates" or role.expert is not None}
        return {name: initial_value(config, name, role, seed) for name, role in new.items()} | result
    single, layers = experts.top_k == 1, set()
    for name, role in roles.items():
        if role.expert == 0 and (dense := name.replace(".experts.0.", ".")) in weights:
            value = result.pop(dense)
            gain = experts.num_experts if single and role.part == "down" else 1
            copies = (gain * value for _ in range(experts.num_experts))
            for index, each in enumerate(copies if experts.by_token else _experts(value, experts, dense, seed)):
                result[name.replace(".experts.0.", f".experts.{index}.")] = each
            layers.add(role.layer)
    for name, role in roles.items():
        if role.layer in layers and re.search(r"^encoder\.gates\.|\.mlp\.(router|shared|shared_gate)\.", name):
            is_zero = name.endswith((".score.weight", ".mlp.shared.down.weight"))
            scale = _FAINT if single and name.endswith(".router.weight") else 1
            result[name] = torch.zeros(role.shape) if is_zero else scale * initial_value(config, name, role, seed)
    return result


def add_experts(model: UniPerceiver, experts: ExpertConfig, seed: int = 0) -> UniPerceiver:
    """A copy of a dense `model` with `experts`, on its device, in its precision and in its mode."""
    layers = range(model.config.depth)
    if any(map(model.config.has_experts, layers)):
        raise InputError("The model already has gated experts. Experts can be added to a dense model only.")
    config = replace(model.config, experts=experts)
    config.check()
    if not any(map(config.has_experts, layers)) or not (experts.attention or experts.mlp):
        raise InputError(
            "These settings add no experts. Choose a router, attention or MLP experts, and layers in which a modality "
            "uses the shared tower."
        )
    if experts.by_token and experts.token.mlp_ratio not in (0, config.shared.mlp_ratio):
        raise InputError("Token experts start as copies of the dense MLP, so leave their `mlp_ratio` at 0.")
    weights = upcycle(model.state_dict(), config, seed)
    return UniPerceiver(config, weights, seed).to(model.device, model.dtype).train(model.training)


def _experts(dense: Tensor, experts: ExpertConfig, name: str, seed: int) -> list[Tensor]:
    """E tensors near `dense`, whose first k merge to it."""
    dense = dense.detach().float()
    noise = torch.stack(
        [torch.randn(dense.shape, generator=generator(seed, name, index)) for index in range(experts.num_experts)]
    ).to(dense.device)
    noise[: experts.top_k] -= noise[: experts.top_k].mean(dim=0)
    # A single choice is weighted by its raw probability, 1 / E.
    gain = experts.num_experts if experts.top_k == 1 else 1
    size = _PERTURBATION * dense.square().mean().sqrt()
    return [gain * (dense + size * each) for each in noise]
