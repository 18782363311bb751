"""What each parameter is, read from the modules that hold it, and the value that it therefore starts from."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from uniperceiver.layers.block import Block, Branch
from uniperceiver.layers.head import Connector, Head
from uniperceiver.model.config import ModelConfig
from uniperceiver.model.embedder import PatchEmbedding, WordEmbedding, sincos_positions
from uniperceiver.model.encoder import Encoder
from uniperceiver.model.routing import Gates
from uniperceiver.moe import MLP, FusedExperts, TokenMoE
from uniperceiver.moe.gates import TableGate, dealt_scores
from uniperceiver.seeding import generator

Place = Literal["embeddings", "gates", "blocks", "connector", "heads", "scoring"]

_ZERO = ("bias", "temporal", "marker_prompt", "b", "shares")


class Role(NamedTuple):
    place: Place = "scoring"
    tower: str | None = None
    """`image`, `text` or `shared`, where it belongs to one."""
    layer: int | None = None
    part: str | None = None
    """The nearest attribute of a branch, head, MLP or token router, such as `qkv`, `down` or `router`."""
    expert: int | None = None
    module: type[nn.Module] = nn.Module
    """The type of the module that holds it."""
    attribute: str = ""
    shape: torch.Size = torch.Size()

    @property
    def is_norm(self) -> bool:
        return issubclass(self.module, nn.LayerNorm | nn.RMSNorm)

    @property
    def is_matrix(self) -> bool:
        """The weight of a linear layer or of the patch convolution."""
        return self.attribute == "weight" and not self.is_norm

    @property
    def is_base(self) -> bool:
        """A matrix of the blocks or the connector that all routes share, or a table that only scores words."""
        is_shared = self.place in ("blocks", "connector") and self.is_matrix and self.expert is None
        return is_shared or self.attribute == "output_words"


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    """By name, in the order of `named_parameters`."""
    return dict(_walk(model, "", Role(), None))


def _walk(module: nn.Module, prefix: str, role: Role, parent: nn.Module | None) -> Iterator[tuple[str, Role]]:
    for name, parameter in module.named_parameters(recurse=False):
        own = role._replace(place="heads", tower="text") if isinstance(module, Encoder) else role
        yield prefix + name, own._replace(module=type(module), attribute=name, shape=parameter.shape)
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.", _refined(role, parent, module, name, child), module)


def _refined(role: Role, parent: nn.Module | None, module: nn.Module, name: str, child: nn.Module) -> Role:
    """The role of `child`, which `module` holds as `name`."""
    if isinstance(module, Encoder):
        return Role(name, "image" if isinstance(child, Connector) else None)  # type: ignore[arg-type]
    if isinstance(child, PatchEmbedding | WordEmbedding | Branch) or (role.place == "heads" and role.tower is None):
        return role._replace(tower=name)
    if isinstance(child, Block) or isinstance(module, Gates):
        return role._replace(layer=int(name))
    if isinstance(module, Branch | Head | MLP | TokenMoE):
        return role._replace(part=name)
    if isinstance(parent, FusedExperts | TokenMoE) and isinstance(module, nn.ModuleDict):
        return role._replace(expert=int(name))
    return role


def initial_value(config: ModelConfig, name: str, role: Role, seed: int) -> Tensor:
    """The fp32 CPU tensor that the parameter called `name` starts from.

    It depends on the seed and that name alone, so adding or sharding a part changes no other.
    """
    shape, experts = role.shape, config.experts

    def normal(deviation: float) -> Tensor:
        return torch.empty(shape, device="cpu").normal_(0, deviation, generator=generator(seed, name))

    def constant(value: float) -> Tensor:
        return torch.full(shape, value, device="cpu")

    if role.place == "scoring":  # The logit scales, the classifiers, and the FC prompt with its factor.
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
