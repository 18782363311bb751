"""What each parameter is, read from the modules that hold it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import nn

from uniperceiver.layers.block import Block, Branch
from uniperceiver.layers.connector import Connector
from uniperceiver.layers.embeddings import PatchEmbedding, WordEmbedding
from uniperceiver.layers.head import Head
from uniperceiver.model.encoder import Encoder
from uniperceiver.model.routing import Gates
from uniperceiver.moe import MLP, FusedExperts, TokenMoE

Place = Literal["embeddings", "gates", "blocks", "connector", "heads", "scoring"]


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
