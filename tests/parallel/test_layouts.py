"""Every layout gives one process's loss, raw gradients and clipping norm."""

import copy
import math
import os
from itertools import islice

import projects
import pytest
import torch
from ranks import on_ranks
from torch.testing import assert_close

from uniperceiver import InputError, UniPerceiver, comm
from uniperceiver.data.sampling import Plan, Pool, plans
from uniperceiver.model import ExpertConfig, ModelConfig
from uniperceiver.parallel import Parallelism, Recompute
from uniperceiver.parallel.parts import holding
from uniperceiver.run.build_solver import build_solver_config
from uniperceiver.run.train import build
from uniperceiver.training.loader import load_steps
from uniperceiver.training.solver import Solver, SolverConfig
from uniperceiver.training.step import train_step
from uniperceiver.training.trainer import Trainer

TASKS = ["caption", "retrieval", "classification", "masked_words"]
BASE = (
    "MODEL.DEPTH 4 MODEL.HEADS 4 MODEL.TEXT.MAX_LENGTH 33 MOE.NUM_EXPERTS 4 MOE.LAYERS [0,3] MOE.BALANCE_LOSS 0.1 "
    "SOLVER.TASKS_PER_STEP 0 SOLVER.EPS 1"  # With a small one, Adam turns rounding errors into whole steps.
)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def whole_gradients(sharded):
    """On rank 0, of the parameters that have one on any rank."""
    own = {name: part for name, part in sharded.parts.items() if part.value.grad is not None}
    present = set().union(*comm.gather_results(set(own), comm.world()))
    gradients = copy.copy(sharded)
    gradients.parts = {name: part._replace(value=part.value.grad) for name, part in own.items()}
    gradients.shapes = {name: shape for name, shape in sharded.shapes.items() if name in present}
    return gradients.gather()


def two_steps(data, folder, overrides, tasks=TASKS):
    """For each step the loss, the norm and the raw gradients; and the number of values that this rank stores."""
    config = projects.configure(data, folder / str(comm.rank(comm.world())), tasks, f"{BASE} {overrides}")
    sharded, processor, tasks = build(config, device=torch.device("cpu"))
    model = sharded.model
    trainer, steps = Trainer(sharded, tasks, build_solver_config(config, model.config, tasks), folder, processor), []
    update = trainer.solver.update

    def record(*arguments, **options):
        steps.append({name: each.clone() for name, each in whole_gradients(sharded).items()})
        update(*arguments, **options)

    trainer.solver.update = record
    model.train()
    pools = [Pool(entry.name, len(entry.train), entry.batch_size, 1) for entry in tasks]
    for loaded in islice(load_steps(tasks, plans(pools, 0, 0, 0, 2), 0, 0, sharded.mesh.data), 2):
        trainer.take_step(loaded)
        trainer.tally.read()
        steps[-1] |= {name: torch.tensor(value) for name, value in trainer.tally.last.items()}
    for name, parameter in model.named_parameters():  # The optimizer must have moved the model's own tensors.
        assert (parameter.to_local() if hasattr(parameter, "to_local") else parameter).equal(sharded.parts[name].value)
    return steps, sum(part.value.numel() for part in sharded.parts.values())


def each_of(data, folder, layouts, tasks):
    return [two_steps(data, folder, overrides, tasks) for overrides in layouts]


def compare(data, folder, ranks, model, layouts, tasks=TASKS, alone=""):
    """Returns the share of the parameters that rank 0 stores under each layout."""
    expected, whole = two_steps(data, folder, f"{model} {alone}", tasks)
    results = on_ranks(ranks, each_of, data, folder, [f"{model} {layout}" for layout in layouts], tasks)
    for index, layout in enumerate(layouts):
        found = results[0][index][0]
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.keys() == theirs.keys(), layout
            for name, value in theirs.items():
                # Some gradients reach 20, where fp32 itself resolves little better than 1e-5.
                assert (ours[name] - value).abs().max() <= 1e-5 * value.abs().max().clamp(min=1), (layout, name)
        assert all(rank[index][0][1]["grad_norm"] == found[1]["grad_norm"] for rank in results)
    return [stored / whole for _, stored in results[0]]


@pytest.mark.parametrize("ranks", [2, *slow(4)])
@pytest.mark.parametrize("router", ["none", "attribute", "token", *slow("modality", "task", "context")])
def test_data_and_expert_parallelism(data, tmp_path, router, ranks):
    layouts = (
        ["", "SOLVER.ACCUMULATE 2", "PARALLEL.OVERLAP_GRADIENTS false"]
        if router == "none"
        else ["", "PARALLEL.EXPERT 2 SOLVER.ACCUMULATE 2"]
    )
    layouts += [f"PARALLEL.EXPERT {ranks}"] * (router != "none")
    shares = compare(data, tmp_path, ranks, f"MOE.ROUTER {router} MOE.TOKEN.Z_LOSS 0.01", layouts)
    assert shares[0] == 1 and (router == "none" or shares[-1] < 0.8)


def sums_before_the_backward_pass_ends(data, folder, overrides):
    """How many buckets were sent while the embeddings still had no gradient."""
    sent, early, all_reduce = [], [], torch.distributed.all_reduce
    sharded, _, tasks = build(projects.configure(data, folder, ["caption"], overrides), device=torch.device("cpu"))
    patches = sharded.model.encoder.embeddings.image.patches.weight
    patches.register_hook(lambda _: early.append(sum(sent)))
    torch.distributed.all_reduce = lambda *x, **y: sent.append(y.get("async_op", False)) or all_reduce(*x, **y)
    (loaded,) = load_steps(tasks, [Plan(1, {"caption": [0, 1]})], 0, 0, sharded.mesh.data)
    train_step(sharded, Solver(sharded, SolverConfig()), {"caption": tasks[0]}, loaded.batches, 1)
    torch.distributed.all_reduce = all_reduce
    return early[0]


def overlapped_and_not(data, folder):
    wide = "MODEL.WIDTH 512 MODEL.DEPTH 4 MOE.ROUTER none PARALLEL.OVERLAP_GRADIENTS"  # More than one bucket.
    return [sums_before_the_backward_pass_ends(data, folder / str(os.getpid()), f"{wide} {on}") for on in (True, False)]


def test_gradients_are_summed_during_the_backward_pass(data, tmp_path):
    assert all(overlapped > 0 == plain for overlapped, plain in on_ranks(2, overlapped_and_not, data, tmp_path))


@pytest.mark.parametrize("case", [("attribute", 2), *slow(("attribute", 4), ("context", 4))], ids=str)
def test_sharding_alone_and_with_experts(data, tmp_path, case):
    router, tasks = case
    layouts = [
        "PARALLEL.SHARD 4",
        "PARALLEL.SHARD 2 SOLVER.ACCUMULATE 2",
        "PARALLEL.SHARD 2 PARALLEL.EXPERT 2",
        "PARALLEL.SHARD 4 PARALLEL.EXPERT 2 RECOMPUTE.BLOCKS -1",
        "PARALLEL.SHARD 4 PARALLEL.EXPERT 4 RECOMPUTE.ACTIVATIONS -1",
    ]
    shares = compare(data, tmp_path, 4, f"MOE.ROUTER {router}", layouts, TASKS[:tasks])
    assert shares[0] == pytest.approx(0.25, abs=0.01) and shares[1] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    "model",
    [
        "MOE.ROUTER attribute",
        *slow("MODEL.GATED_MLP true MODEL.SUB_NORM true MODEL.ACTIVATION silu", "MOE.ROUTER context"),
    ],
)
def test_tensor_grids(data, tmp_path, model):
    layouts = [
        "PARALLEL.TENSOR [2,2]",
        "PARALLEL.TENSOR [2,2] PARALLEL.OVERLAP true RECOMPUTE.BLOCKS 1 RECOMPUTE.ACTIVATIONS -1",
        "PARALLEL.TENSOR [4,1] PARALLEL.OVERLAP true",
        "PARALLEL.TENSOR [1,2] PARALLEL.EXPERT 2",
        "PARALLEL.TENSOR [2,1] PARALLEL.SHARD 2",
    ]
    assert max(compare(data, tmp_path, 4, model, layouts, TASKS[:2])) < 0.8


@pytest.mark.parametrize("router", ["token", *slow("attribute")])
def test_pipelines(data, tmp_path, router):
    layouts = [
        "PARALLEL.PIPELINE 4",
        "PARALLEL.PIPELINE 2 PARALLEL.STAGE_LAYERS [1,3] PARALLEL.EXPERT 2",
        "PARALLEL.PIPELINE 2 PARALLEL.VIRTUAL_STAGES 2 RECOMPUTE.BLOCKS 1 RECOMPUTE.PER_RANK true",
        "PARALLEL.PIPELINE 2 PARALLEL.TENSOR [2,1] SOLVER.ACCUMULATE 4",
    ]
    alone = "SOLVER.ACCUMULATE 4 SOLVER.NEGATIVES microbatch"
    assert max(compare(data, tmp_path, 4, f"MOE.ROUTER {router}", layouts, alone=alone)) < 0.8


@pytest.mark.parametrize("router", ["context", *slow("attribute")])
def test_ranks_with_unequal_rows_or_none(data, tmp_path, router):
    sizes = " ".join(f"TASKS.{name}.BATCH_SIZE {size}" for name, size in zip(TASKS, [3, 5, 7, 1], strict=True))
    layouts = ["SOLVER.ACCUMULATE 2", "PARALLEL.EXPERT 4", "PARALLEL.SHARD 4 PARALLEL.EXPERT 2 SOLVER.ACCUMULATE 2"]
    compare(data, tmp_path, 4, f"MOE.ROUTER {router} TASKS.classification.AUGMENT.MIXUP 1 {sizes}", layouts)


def test_fewer_experts_than_ranks(data, tmp_path):
    model = "MOE.ROUTER token MOE.NUM_EXPERTS 2 MOE.TOP_K 1 MOE.TOKEN.SHARED_EXPERTS 1 MOE.TOKEN.CAPACITY padded"
    assert compare(data, tmp_path, 4, model, ["PARALLEL.EXPERT 4"], TASKS[:1])[0] < 1


def test_every_kind_of_task_with_sampled_words_prompts_and_frozen_parts(data, tmp_path):
    model = (
        "MODEL.CAPTIONS probe MODEL.VOCABULARY encoded TASKS.caption.CANDIDATES 20 PROMPT.INPUT_LENGTH 2 "
        "PROMPT.FC true MODEL.FREEZE [embeddings.image,blocks.0] SOLVER.NORMALIZE_TASK_GRADIENTS true "
        "TASKS.classification.AUGMENT.MIN_SCALE 0.5 TASKS.video_caption.CANDIDATES 20 TASKS.masked_words.CANDIDATES 20"
    )
    layouts = ["RECOMPUTE.BLOCKS -1", "PARALLEL.EXPERT 2", "PARALLEL.SHARD 2", "PARALLEL.TENSOR [1,2]"]
    compare(data, tmp_path, 2, model, layouts, list(projects.TASKS))


@pytest.mark.parametrize("mode", ["RECOMPUTE.BLOCKS -1", "RECOMPUTE.ACTIVATIONS -1"])
@pytest.mark.parametrize("router", ["attribute", "token"])
def test_recompute_replays_noise_and_changes_nothing(data, tmp_path, router, mode):
    noisy = f"MOE.ROUTER {router} MODEL.DROPOUT 0.2 MODEL.DROP_PATH 0.2 MODEL.DROPOUT_IN_MLP 0.2 MODEL.GATED_MLP true"
    noisy += " MOE.TOKEN.NOISE 1 MOE.TOKEN.CAPACITY factor MOE.TOKEN.PRIORITY random" * (router == "token")
    assert_close(two_steps(data, tmp_path, f"{noisy} {mode}"), two_steps(data, tmp_path, noisy), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("virtual", "per_rank", "expected"),
    [
        (1, False, ["A---A---", "FAA-FAA-", "FAAAFAAA"]),
        (2, False, ["A-A-A-A-", "FAFAFAFA", "FAFAFAFA"]),
        (2, True, ["A-A-----", "FAFAA-A-", "FAFAAAAA"]),
    ],
)
def test_recompute_budgets_follow_the_stages(virtual, per_rank, expected):
    plan, letters = Parallelism(pipeline=2, virtual_stages=virtual), {"block": "F", "activation": "A", None: "-"}
    found = [Recompute(*budgets, per_rank).modes(plan, 8) for budgets in [(0, 1), (1, 2), (1, -1)]]
    assert ["".join(letters[mode] for mode in modes) for modes in found] == expected


CONFIG = ModelConfig(width=16, depth=4, heads=4, experts=ExpertConfig("attribute", 4, layers=(0,)))


@pytest.mark.parametrize(
    "plan",
    [Parallelism(expert=2, shard=3), Parallelism(shard=3, tensor=(2, 2)), Parallelism(2, pipeline=3, tensor=(1, 2))],
)
def test_the_first_holders_cover_every_value_once(plan):
    with torch.device("meta"):
        model = UniPerceiver(CONFIG)
    for name, parameter in model.named_parameters():
        seen, counts = set(), torch.zeros(parameter.shape)
        for rank in range(12):
            held = holding(model.roles[name], CONFIG, plan, rank, 12)
            key = tuple(getattr(plan.locate(rank, 12), each) for each in held.same)
            if held.stored is not None and key not in seen and math.prod(held.stored.local_shape):
                seen.add(key)
                held.stored.paste(held.stored.cut(counts) + 1, counts)
        assert (counts == 1).all(), name


@pytest.mark.parametrize(
    ("plan", "ranks", "reason"),
    [
        (Parallelism(expert=2), 1, "multiple of 2, but it is 1"),
        (Parallelism(shard=2, tensor=(2, 1)), 6, "multiple of 4"),
        (Parallelism(expert=3), 3, "one must divide the other"),
        (Parallelism(pipeline=2, shard=2), 4, "cannot be combined"),
        (Parallelism(tensor=(3, 1)), 3, "4 heads"),
        (Parallelism(pipeline=2, virtual_stages=3), 2, "6 stages for only 4 layers"),
        (Parallelism(pipeline=2, stage_layers=(1, 2)), 2, "add up to the 4 layers"),
        (Parallelism(virtual_stages=2), 2, "need a PARALLEL.PIPELINE"),
        (Parallelism(overlap=True), 2, "needs a PARALLEL.TENSOR"),
        (Parallelism(tensor=(2,)), 2, "two numbers"),
    ],
)
def test_an_impossible_layout_is_refused(plan, ranks, reason):
    with pytest.raises(InputError, match=reason):
        plan.check_ranks(ranks)
        plan.check_model(CONFIG)
