import pytest
import torch

from uniperceiver.inference.devices import pick_device


@pytest.mark.parametrize(
    ("cuda", "mps", "ranks", "expected"),
    [(True, False, "2", "cuda"), (False, True, "1", "mps"), (False, True, "2", "cpu"), (False, False, "1", "cpu")],
)
def test_the_default_is_the_gpu_if_there_is_one(monkeypatch, cuda, mps, ranks, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setenv("WORLD_SIZE", ranks)
    assert pick_device(None) == torch.device(expected) and pick_device("cpu") == torch.device("cpu")
