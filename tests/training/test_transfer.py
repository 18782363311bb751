"""What a run does for a GPU around its steps, checked without one."""

import projects
import pytest
import torch

from uniperceiver.data.sampling import Plan
from uniperceiver.run.train import build
from uniperceiver.tasks import Classification
from uniperceiver.training.loader import default_workers, load_steps, pack_pixels, unpack_pixels

CPU = torch.device("cpu")


def first_step(data, folder, name, overrides="", workers=0, device=CPU):
    (entry,) = build(projects.configure(data, folder, [name], overrides))[2]
    (loaded,) = load_steps([entry], [Plan(1, {name: [0, 1]})], 0, workers, device=device)
    return loaded, entry.task.visuals.format


@pytest.mark.parametrize(
    ("name", "augment", "travels_as"),
    [
        ("caption", "FLIP 0.5", torch.uint8),
        ("video_classification", "MIN_SCALE 0.5", torch.uint8),
        ("classification", "ERASE 1", torch.float32),
    ],
)
def test_pixels_travel_as_bytes_where_that_is_exact(data, tmp_path, name, augment, travels_as):
    loaded, format = first_step(data, tmp_path, name, f"TASKS.{name}.AUGMENT.{augment}")
    packed = pack_pixels(loaded.batches[name], format)
    assert packed.inputs[0].data.dtype == travels_as
    assert unpack_pixels(packed, format, CPU).inputs[0].data.equal(loaded.batches[name].inputs[0].data)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_a_workers_pixels_arrive_on_the_device(data, tmp_path):
    pixels = (
        first_step(data, tmp_path, "caption", workers=1, device=torch.device("meta"))[0]
        .batches["caption"]
        .inputs[0]
        .data
    )
    assert pixels.is_meta and pixels.dtype == torch.float32


def test_ranks_share_the_cores_that_they_may_use(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (default_workers(torch.device("cuda")), default_workers(CPU)) == (3, 0)


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_is_allowed_only_within_steps(data, tmp_path, monkeypatch, allowed):
    seen, loss, before = [], Classification.loss, torch.backends.cuda.matmul.fp32_precision
    monkeypatch.setattr(
        Classification, "loss", lambda *x: seen.append(torch.backends.cuda.matmul.fp32_precision) or loss(*x)
    )
    projects.run(data, tmp_path, ["classification"], f"SOLVER.MAX_ITER 1 SOLVER.TF32 {allowed}")
    assert seen == ["tf32" if allowed else before] and torch.backends.cuda.matmul.fp32_precision == before != "tf32"
