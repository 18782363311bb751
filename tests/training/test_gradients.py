import random

import projects
import pytest
import tiny
import torch
from torch.testing import assert_close

from uniperceiver.data.records import Record
from uniperceiver.model import Features
from uniperceiver.parallel import parallelize
from uniperceiver.run.train import build
from uniperceiver.seeding import seeded
from uniperceiver.tasks.base import TaskData
from uniperceiver.tasks.candidates import sample_candidates
from uniperceiver.tasks.visuals import concatenate
from uniperceiver.training.solver import Solver, SolverConfig, fused_step
from uniperceiver.training.step import normalized, train_step


def prepare(data, folder, name, overrides=""):
    sharded, _, (entry,) = build(projects.configure(data, folder, [name], overrides))
    records = random.Random(0).choices(entry.train, k=8)
    visuals = [entry.task.visuals.training_view(record.file, (0,)) for record in records if record.file]
    with seeded(0):
        batch = entry.task.batch(records, concatenate(visuals) if visuals else None)
    return (
        sharded.model.train(),
        entry.task,
        entry.task.mix(batch, [(row,) for row in range(0, 8, entry.task.mixed_rows)]),
    )


def gradients(model, task, batch, **options):
    model.zero_grad()
    sharded = parallelize(model)
    solver = Solver(sharded, SolverConfig(**options))
    solver.update = lambda *_, **__: None
    result = train_step(sharded, solver, {"task": TaskData(task)}, {"task": batch}, 1)
    loss = result.outcomes["task"].loss
    return loss, {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("microbatches", [2, 3])
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, "") for name in projects.TASKS),
        ("caption", "MODEL.CAPTIONS probe MODEL.VOCABULARY encoded TASKS.caption.CANDIDATES 20"),
        ("classification", "TASKS.classification.AUGMENT.MIXUP 1 TASKS.classification.AUGMENT.CUTMIX 1"),
    ],
)
def test_accumulation_changes_no_gradient(data, tmp_path, name, overrides, microbatches):
    model, task, batch = prepare(data, tmp_path, name, overrides)
    whole = gradients(model, task, batch, balance_loss=0.1)
    assert_close(gradients(model, task, batch, balance_loss=0.1, accumulate=microbatches), whole, atol=2e-5, rtol=1e-4)
    assert any(".gates." in name for name in whole[1])
    if name == "retrieval":
        assert whole[1]["logit_scales.retrieval"].abs() > 0


def test_second_retrieval_pass_replays_dropout(data, tmp_path):
    model, task, batch = prepare(data, tmp_path, "retrieval", "MODEL.DROPOUT 0.3 MODEL.DROP_PATH 0.3 MOE.NOISE 0")
    _, found = gradients(model, task, batch, accumulate=2)
    model.zero_grad()
    parts = []
    for index, part in enumerate(batch.split(2)):
        with seeded(0, 1, "retrieval", index):
            parts.append(model(part.inputs, part.targets))
    joined = Features(torch.cat([part.inputs for part in parts]), torch.cat([part.targets for part in parts]), None)
    task.loss(model, joined, batch).backward()
    assert_close(found, {name: model.get_parameter(name).grad for name in found}, atol=2e-5, rtol=1e-4)


def test_two_captions_of_one_image_are_both_positives(data, tmp_path):
    model, task, batch = prepare(data, tmp_path, "retrieval")
    batch = batch.split(2)[0]
    batch.labels[:] = torch.tensor([[0, 10], [0, 11], [1, 12], [2, 13]])
    images = torch.eye(3)[[0, 0, 1, 2]]
    # A text that is nearer its image than the image's other caption is gains nothing by it.
    texts = images + torch.tensor([[0, 0, 0.0], [0, 0.3, 0], [0, 0, 0], [0, 0, 0]])
    logits = model.similarity(images, texts, "retrieval")
    right = torch.tensor([[0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    expected = -(right * (logits.log_softmax(1) + logits.T.log_softmax(1))).sum() / 4
    assert_close(task.loss(model, Features(images, texts, None), batch), expected)


@pytest.mark.parametrize("router", ["attribute", "token"])
def test_balance_gradient_doubles_with_its_weight(data, tmp_path, monkeypatch, router):
    model, task, batch = prepare(data, tmp_path, "caption", f"MOE.ROUTER {router}")
    monkeypatch.setattr(task, "loss", lambda *_: torch.zeros(()))
    once, twice = (gradients(model, task, batch, balance_loss=weight)[1] for weight in (0.01, 0.02))
    assert any(value.any() for name, value in once.items() if ".gates." in name or ".router." in name)
    assert_close(twice, {name: 2 * value for name, value in once.items()})


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("vocabulary", "router"), [("tied", "attribute"), ("encoded", "attribute"), ("tied", "context")]
)
def test_half_precision_with_large_logits_and_an_empty_caption(data, tmp_path, dtype, vocabulary, router):
    model, task, _ = prepare(
        data, tmp_path, "caption", f"MODEL.VOCABULARY {vocabulary} MODEL.TEMPERATURE 0.001 MOE.ROUTER {router}"
    )
    with torch.no_grad():
        model.encoder.embeddings.text.words.mul_(1000)
    records = [Record("x", captions=("",)), Record("y", captions=("a red wall",))]
    loss, _ = gradients(model, task, task.batch(records, torch.randn(2, 1, 3, 16, 16)), precision=dtype)
    assert loss.isfinite() and loss > 1


def test_each_task_adds_a_gradient_of_its_own_norm():
    sharded = parallelize(tiny.model())
    a, b = (sharded.parts[f"logit_scales.{name}"].value for name in ("caption", "retrieval"))
    c = sharded.parts["logit_scales.classification"].value
    with normalized(sharded, 1.0):
        (300 * a + 400 * c).backward()
    with normalized(sharded, 2.0):
        (0.003 * a + 0.004 * b).backward()
    assert_close(torch.stack([a.grad, c.grad, b.grad]), torch.tensor([0.6 + 1.2, 0.8, 1.6]))


def test_fused_adamw_still_divides_and_skips_on_the_device():
    weight = torch.ones(3, requires_grad=True)
    weight.grad, optimizer = torch.full((3,), 8.0), torch.optim.AdamW([weight], betas=(0.5, 0.5), fused=True)
    fused_step(optimizer, torch.tensor(4.0), skip=torch.tensor(True))
    assert weight.tolist() == [1, 1, 1] and optimizer.state[weight]["step"] == 0
    fused_step(optimizer, torch.tensor(4.0), skip=torch.tensor(False))
    assert optimizer.state[weight]["exp_avg"].tolist() == [1, 1, 1] and (weight < 1).all()


def test_sampled_candidates_estimate_the_full_softmax():
    logits, needed = torch.linspace(0, 2, 200), torch.tensor([7, 150, 7])
    totals = []
    with seeded(0):
        for _ in range(300):
            chosen, places, offsets = sample_candidates(needed, 200, 20)
            assert len(chosen) == 22 and chosen[places[needed]].equal(needed)
            totals.append((logits[chosen] + offsets).exp().sum())
    assert torch.stack(totals).mean().item() == pytest.approx(logits.exp().sum().item(), rel=0.02)
