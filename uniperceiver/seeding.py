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


def _has_generator(device: torch.device | None) -> bool:
    """Whether it has one of its own, as CUDA's and Apple's GPUs do."""
    return device is not None and device.type not in ("cpu", "meta")


def reseed(*key: object, device: torch.device | None = None) -> None:
    """Seed the ambient generators, which dropout and timm's augmentations draw from. Call it inside `seeded`."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if _has_generator(device):
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


@contextmanager
def seeded(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the ambient generators, and restore them afterwards, which takes much longer than seeding."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    own = [device] if device is not None and _has_generator(device) else []
    with torch.random.fork_rng(own, device_type=own[0].type if own else "cpu"):
        reseed(*key, device=device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
