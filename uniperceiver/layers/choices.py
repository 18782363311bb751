"""What a route hands to a block."""

from typing import NamedTuple

from uniperceiver.moe.fused import Choice


class Choices(NamedTuple):
    """What one route chose for the four projections of one block. None where a projection is dense."""

    qkv: Choice = None
    out: Choice = None
    up: Choice = None
    down: Choice = None
