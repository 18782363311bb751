from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from uniperceiver.parallel import joining_ranks


@pytest.mark.parametrize(
    ("cause", "is_dead"),
    [
        ("NCCL error: invalid usage\nLast error:\nDuplicate GPU detected", False),
        ("The server socket has failed to listen. " + "x" * 200 + " address already in use", False),
        ("Connection closed by peer [127.0.0.1]:1234", True),
    ],
)
def test_an_error_between_ranks_keeps_its_cause(cause, is_dead):
    with pytest.raises(ConnectionError) as raised, joining_ranks(torch.device("cpu"), timedelta(seconds=1)):
        raise dist.DistError(f"{cause}\nException raised from a.cpp:1\nframe #0")
    assert str(raised.value).endswith(" ".join(cause.split())) and ("has died" in str(raised.value)) == is_dead
