"""Randomness keyed by what it is for, so that no result depends on the order in which things run."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: object) -> int:
    """A 63-bit seed that depends only on the text of `key`, in any process."""
    digest = hashlib.blake2b("\x1f".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*key: object) -> torch.Generator:
    """A CPU generator seeded by `key`."""
    return torch.Generator().manual_seed(derive_seed(*key))


def _ambient(device: torch.device | None) -> list[torch.Generator]:
    if device is not None and device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    on_gpu = [torch.cuda.default_generators[device.index or 0]] if device is not None and device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def reseed(*key: object, device: torch.device | None = None) -> None:
    """Seed the ambient generators, which dropout and timm's augmentations draw from. Call it inside `seeded`."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for each in _ambient(device):
        each.manual_seed(seed)


@contextmanager
def seeded(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the ambient generators, and restore them afterwards, which takes much longer than seeding."""
    torch_states = [(each, each.get_state()) for each in _ambient(device)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    reseed(*key, device=device)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for each, state in torch_states:
            each.set_state(state)
