"""Initial weights. Each depends on the seed and its own name alone, so adding or sharding a part changes no other."""

import math

import torch
from torch import Tensor, nn

from uniperceiver.layers.embeddings import sincos_positions
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.roles import Role
from uniperceiver.moe.gates import TableGate, dealt_scores
from uniperceiver.seeding import generator

_ZERO = ("bias", "temporal", "marker_prompt", "b", "shares")


def initial_value(config: ModelConfig, name: str, role: Role, seed: int) -> Tensor:
    """The fp32 CPU tensor that the parameter called `name` starts from."""
    shape, experts = role.shape, config.experts

    def normal(deviation: float) -> Tensor:
        return torch.empty(shape, device="cpu").normal_(0, deviation, generator=generator(seed, name))

    def constant(value: float) -> Tensor:
        return torch.full(shape, value, device="cpu")

    if role.place == "scoring":  # The logit scales, and the FC prompt with the factor on the similarities beside it.
        if role.module is nn.ParameterDict:
            return constant(min(-math.log(config.initial_temperature), math.log(config.max_logit_scale)))
        return constant(0.0 if role.module is nn.Linear else 1.0)
    if role.module is TableGate:
        return dealt_scores(shape[0], experts.num_experts, experts.top_k, experts.router, "cpu")
    is_difference = role.expert is not None and experts.base and not (experts.by_token or experts.rank)
    if role.attribute in _ZERO or is_difference:
        return constant(0.0)
    if role.is_norm:
        return constant(1.0)
    if role.attribute in ("scale1", "scale2"):
        return constant((config.shared if role.tower == "shared" else config.tower(str(role.tower))).layer_scale)
    if role.attribute == "spatial":
        return sincos_positions(config.image.size // config.image.patch, shape[1], config.image.position_scale)
    if role.attribute == "a" or role.place == "gates" or role.part == "router":
        return normal(shape[1] ** -0.5)
    if not role.is_matrix:  # Tables, class tokens and prompts.
        return normal(0.02)
    value = normal(math.sqrt(2 / (math.prod(shape[1:]) + shape[0])))
    if role.place == "blocks" and config.shared.sub_norm and role.tower == "shared" and role.part != "shared_gate":
        # The gain of sub-LN (Wang et al., 2022) goes to the MLP, the attention's output and its values.
        value[2 * config.width if role.part == "qkv" else 0 :] *= math.sqrt(math.log(2 * config.depth))
    elif role.place == "blocks" and role.part in ("out", "down"):
        # Shrinking what is added to the residual stream keeps its variance independent of the depth.
        value /= math.sqrt(2 * config.depth)
    return value
