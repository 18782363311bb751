import pytest
import torch

from uniperceiver import InputError
from uniperceiver.inference.devices import pick_device


@pytest.mark.parametrize(
    ("cuda", "mps", "ranks", "expected"),
    [(True, False, "2", "cuda"), (False, True, "1", "mps"), (False, True, "2", "cpu"), (False, False, "1", "cpu")],
)
def test_the_default_is_the_gpu_if_there_is_one(monkeypatch, cuda, mps, ranks, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setenv("WORLD_SIZE", ranks)
    assert pick_device(None) == torch.device(expected) and pick_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize(("capability", "runs"), [((6, 1), False), ((7, 0), False), ((8, 9), True), ((13, 0), True)])
def test_a_gpu_without_kernels_is_not_picked(monkeypatch, caplog, capability, runs):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert (pick_device(None).type == "cuda") == runs == ("no kernels" not in caplog.text)
    if not runs:
        with pytest.raises(InputError, match="no kernels"):
            pick_device("cuda")
