"""Initial weights. Each depends on the seed and its own name alone, so adding or sharding a part changes no other."""

import math
import re

import torch
from torch import Tensor

from uniperceiver.layers.embeddings import sincos_positions
from uniperceiver.model.config import ModelConfig
from uniperceiver.seeding import generator


def initial_value(config: ModelConfig, name: str, shape: torch.Size, seed: int) -> Tensor:
    """The fp32 CPU tensor that the parameter called `name` starts from."""

    def normal(deviation: float) -> Tensor:
        return torch.empty(shape, device="cpu").normal_(0, deviation, generator=generator(seed, name))

    def constant(value: float) -> Tensor:
        return torch.full(shape, value, device="cpu")

    if name.startswith("logit_scales."):
        return constant(-math.log(config.initial_temperature))
    if name.endswith((".bias", ".temporal", ".marker_prompt")) or name.startswith("fc_prompt."):
        return constant(0.0)
    if re.search(r"norm\d?\.weight$", name) or name == "similarity_prompt":
        return constant(1.0)
    if scaled := re.search(r"towers\.(\w+)\.scale\d$", name):
        return constant((config.shared if scaled[1] == "shared" else config.tower(scaled[1])).layer_scale)
    if name.endswith(".spatial"):
        return sincos_positions(config.image.size // config.image.patch, config.width, config.image.position_scale)
    if not name.endswith(".weight"):  # Tables, leads and prompts.
        return normal(0.02)
    fan_in = math.prod(shape[1:])
    if ".gates." in name or name.endswith(".router.weight"):
        return normal(fan_in**-0.5)
    value = normal(math.sqrt(2 / (fan_in + shape[0])))
    if config.shared.sub_norm and ".towers.shared." in name and ".shared_gate." not in name:
        # The gain of sub-LN (Wang et al., 2022) goes to the MLP, the attention's output and its values.
        value[2 * config.width if ".qkv." in name else 0 :] *= math.sqrt(math.log(2 * config.depth))
    elif re.search(r"blocks\..*\.(out|down)\.", name):
        # Shrinking what is added to the residual stream keeps its variance independent of the depth.
        value /= math.sqrt(2 * config.depth)
    return value
