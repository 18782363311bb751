"""Whole runs on several ranks: evaluation, checkpoints and faults."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import projects
import pytest
import tiny
import torch
from projects import logged
from ranks import on_ranks
from torch.testing import assert_close

from uniperceiver import InputError, UniPerceiver, comm
from uniperceiver.config import load_config, train
from uniperceiver.data.records import Record
from uniperceiver.inference.evaluator import evaluate_sharded
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import TaskCard
from uniperceiver.parallel import Mesh, Parallelism, parallelize
from uniperceiver.segments import share_out
from uniperceiver.tasks import Classification, Retrieval, TaskOptions
from uniperceiver.training import resume
from uniperceiver.training.guards import Interrupted
from uniperceiver.training.solver import Solver, SolverConfig
from uniperceiver.training.step import train_step
from uniperceiver.training.trainer import Trainer

TASKS = ["caption", "retrieval"]
STEADY = "MOE.NUM_EXPERTS 4 MOE.LAYERS all SOLVER.EPS 0.01 SOLVER.TASKS_PER_STEP 0 SOLVER.EMA_DECAY 0.5"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rank():
    return comm.rank(comm.world())


def run_all(runs):
    """Each run is a config file, overrides, and what to do to the solver before each step, by name."""
    results, take_step = [], Trainer.take_step
    for file, overrides, action in runs:
        Trainer.take_step = lambda self, loaded, action=action: (
            action and globals()[action](self.solver, loaded.plan.step),
            take_step(self, loaded),
        )
        try:
            results.append(train(load_config(file, overrides.split()), resume=True))
        except (Interrupted, InputError) as error:
            results.append(str(error))
        finally:
            Trainer.take_step = take_step
    return results


def stop_at_two(_, step):
    if step == 2 and rank() == comm.size(comm.world()) - 1:  # Only one rank is told.
        for _ in ("scheduler", "launcher"):
            signal.raise_signal(signal.SIGTERM)


def stop_at_five(solver, step):
    stop_at_two(solver, step - 3)


def weights(folder):
    return UniPerceiver.from_pretrained(folder / "run").state_dict()


def assert_same_run(folder, reference, tolerance=1e-5):
    assert_close(weights(folder), weights(reference), atol=tolerance, rtol=tolerance)
    found, expected = (
        [[line["loss"], line["grad_norm"] or 0] for line in logged(each)] for each in (folder, reference)
    )
    assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        ("MOE.ROUTER attribute", "PARALLEL.EXPERT 2", "PARALLEL.TENSOR [2,1] PARALLEL.SHARD 2"),
        slow("MOE.ROUTER context MOE.TOKEN.CAPACITY padded", "PARALLEL.SHARD 2", "PARALLEL.EXPERT 4"),
        slow("MODEL.GATED_MLP true", "PARALLEL.TENSOR [1,2]", "PARALLEL.SHARD 4 PARALLEL.EXPERT 2"),
        slow("SOLVER.NEGATIVES microbatch", "PARALLEL.PIPELINE 2", "PARALLEL.PIPELINE 2 PARALLEL.EXPERT 2"),
    ],
)
def test_a_run_resumes_under_any_other_layout(data, tmp_path, model, first, second):
    """Saved on two ranks, in the background, and resumed on four and on one."""
    base = f"{STEADY} {model} SOLVER.ACCUMULATE 4 SOLVER.CHECKPOINT_IN_BACKGROUND true MOE.TOKEN.PADDING_PERIOD 3"
    files = {name: projects.write_config(data, tmp_path / name, TASKS) for name in ("whole", "four", "one")}
    (scores,) = run_all([(files["whole"], base, None)])
    stopped = on_ranks(2, run_all, [(files["four"], f"{base} {first}", "stop_at_two")])
    assert all("saved at step 2" in each[0] for each in stopped)
    saved = sorted(path.name for path in (tmp_path / "four/run/checkpoints/step_0000002").iterdir())
    assert "optimizer.1.safetensors" in saved and {name.rpartition(".")[2] for name in saved} == {"safetensors", "json"}
    shutil.copytree(tmp_path / "four/run", tmp_path / "one/run")
    results = on_ranks(4, run_all, [(files["four"], f"{base} {second} SOLVER.ACCUMULATE 2", None)])
    run_all([(files["one"], base, None)])
    for name in ("four", "one"):
        assert_same_run(tmp_path / name, tmp_path / "whole")
    assert results == [[scores]] * 4
    found, expected = (resume.load_checkpoint(tmp_path / name / "run/checkpoints") for name in ("one", "whole"))
    assert_close(dict(found.tensors["optimizer"]), dict(expected.tensors["optimizer"]), atol=1e-5, rtol=1e-4)
    assert [(each["steps"], len(each["needs"])) for each in found.values["solver"]["paddings"].values()] == (
        [(4, 4)] * 2 * ("padded" in model)
    )


def test_ten_steps_equal_five_and_five_on_two_ranks(data, tmp_path):
    noisy = (
        "SOLVER.MAX_ITER 10 SOLVER.EVAL_PERIOD 4 MODEL.DROPOUT 0.1 "
        "MODEL.DROP_PATH 0.1 MOE.NUM_EXPERTS 4 PARALLEL.EXPERT 2 "
        "TASKS.caption.AUGMENT.MIN_SCALE 0.5"
    )
    whole, parts = (projects.write_config(data, tmp_path / name, TASKS) for name in ("whole", "parts"))
    busy = f"{noisy} DATALOADER.NUM_WORKERS 2"
    on_ranks(2, run_all, [(whole, noisy, None), (parts, busy, "stop_at_five"), (parts, busy, None)])
    assert_same_run(tmp_path / "parts", tmp_path / "whole", tolerance=0)
    assert UniPerceiver.from_pretrained(tmp_path / "parts/run/best").config.experts.num_experts == 4


def test_every_task_is_scored_as_by_one_process(data, trained, tmp_path):
    file = projects.write_config(data, tmp_path, projects.TASKS)
    sizes = " ".join(f"TASKS.{name}.EVAL_BATCH_SIZE 2" for name in projects.TASKS)
    base = f"MODEL.WEIGHTS {trained} {sizes}"
    layouts = ["PARALLEL.EXPERT 3", "PARALLEL.SHARD 3"]
    runs = [(file, f"{base} {each} OUTPUT_DIR {tmp_path / str(n)}") for n, each in enumerate(["", *layouts])]
    (expected,) = score_all(runs[:1])
    for found in on_ranks(3, score_all, runs[1:])[2]:
        assert found == {name: pytest.approx(metrics) for name, metrics in expected.items()}
    predictions = [(tmp_path / str(n) / "predictions/caption.json").read_text() for n in range(3)]
    assert len(set(predictions)) == 1 and len(json.loads(predictions[0])) == 3


def score_all(runs):
    return [train(load_config(file, overrides.split()), eval_only=True) for file, overrides in runs]


def worked_scores():
    sharded = parallelize(tiny.model())
    processor = UniPerceiverProcessor(ImageFormat(16), TextTokenizer.train([], 259))
    options, seen = TaskOptions(eval_batch_size=1), []
    classifier = Classification(TaskCard("c", "classification", labels=("a", "b")), tiny.CONFIG, processor, options)
    classifier.load, classifier.encode_labels = lambda records: records, lambda *_: None
    classifier.predict = lambda _, some, __: seen.append(some) or torch.eye(2)[[int(each.id == 0) for each in some]]
    records = [Record("x", id=index, label="a") for index in range(5)]
    five, one = (evaluate_sharded(sharded, classifier, some).metrics for some in (records, records[1:2]))

    scores = torch.tensor([[0.1, 0.9, 0.8, 0.2, 0], [0.5, 0.3, 0.4, 0.7, 0.6]])
    texts = torch.cat([scores, (1 - scores.square().sum(dim=0, keepdim=True)).sqrt()]).T
    matcher = Retrieval(TaskCard("r", "retrieval"), tiny.CONFIG, processor, options)
    matcher.load, matcher.text = lambda records: records, lambda some, _: some
    matcher.embed_visuals = lambda _, some: torch.eye(3)[[each.id for each in some]]
    matcher.encode_texts = lambda _, some: texts[[int(each) for each in some]]
    records = [Record("A", id=0, captions=("0", "1")), Record("B", id=1, captions=("2", "3", "4"))]
    recall = evaluate_sharded(sharded, matcher, records).metrics
    return five["top1"], five["n"], one["top1"], one["n"], recall["i2t_R@1"], recall["t2i_R@1"], len(seen)


@pytest.mark.parametrize("ranks", [1, slow(2), 3])
def test_each_sample_counts_once(ranks):
    results = on_ranks(ranks, worked_scores) if ranks > 1 else [worked_scores()]
    assert results == [pytest.approx((80, 5, 100, 1, 100, 60, -(-5 // ranks) + 1))] * ranks


def captions_of_own_rows(name, layout):
    model = tiny.model(tiny.VARIANTS[name])
    with torch.no_grad():  # So that captions end at different steps.
        model.encoder.embeddings.text.words[tiny.END] *= 2
    sharded, own = parallelize(model, Mesh(layout)), share_out(5, comm.size(comm.world()))[rank()]
    with torch.no_grad():
        return [
            sharded.call(lambda rows=rows, cache=cache: model.generate(rows, num_beams=2, use_cache=cache))
            for rows, cache in [(tiny.pixels(5)[own], True), (tiny.pixels(5)[: 5 * (rank() == 0)], False)]
        ]


def all_captions(cases):
    return [captions_of_own_rows(*case) for case in cases]


def test_captions_that_end_at_different_steps():
    cases = [("token", Parallelism(expert=2)), ("context", Parallelism(2, 2)), ("next_token", Parallelism(2, 2))]
    first, second = on_ranks(2, all_captions, cases)
    lengths = set()
    for (name, _), ours, theirs in zip(cases, first, second, strict=True):
        expected = captions_of_own_rows(name, Parallelism())[0]
        assert torch.cat([ours[0], theirs[0]]).equal(expected) and ours[1].equal(expected) and not len(theirs[1])
        lengths |= set((expected != tiny.END).sum(dim=1).tolist())
    assert len(lengths) > 2


def norm_of_two_experts():
    sharded = parallelize(tiny.model(), Mesh(Parallelism(expert=2)))
    index, square = [(0, 20), (3, 100)][rank()]
    bias = sharded.parts[f"encoder.blocks.0.towers.shared.out.experts.{index}.bias"].value
    bias.grad = torch.full_like(bias, (square / len(bias)) ** 0.5)
    return train_step(sharded, Solver(sharded, SolverConfig()), {}, {}, 1).grad_norm.item()


def test_clipping_uses_the_global_norm():
    assert on_ranks(2, norm_of_two_experts) == [pytest.approx(10.954, abs=1e-3)] * 2


def three_idle_steps(folder, resumes):
    """Expert e holds the value e. Expert 3 has a gradient in step 1, none for three steps, and one again in step 5."""
    ranks = comm.size(comm.world())
    model, stem = tiny.model(), "encoder.blocks.0.towers.shared.out.experts"
    for expert in range(0 if resumes else 4):
        torch.nn.init.constant_(model.get_parameter(f"{stem}.{expert}.weight"), expert)
    sharded = parallelize(model, Mesh(Parallelism(expert=ranks)))
    solver, states = Solver(sharded, SolverConfig(warmup_iters=0)), []
    if resumes:
        _, tensors, values = resume.load_checkpoint(folder, comm.world())
        solver.restore(tensors, values)
    for step in [5] if resumes else range(1, 5):
        for expert in (0, 3) if step in (1, 5) else (0,):
            if (part := sharded.parts.get(f"{stem}.{expert}.weight")) is not None:
                part.value.grad = torch.full_like(part.value, step / 100)
        train_step(sharded, solver, {}, {}, step)
        states.append({name: each.clone() for name, each in sharded.gather().items() if stem in name})
    if not resumes:
        resume.CheckpointWriter(folder, comm.world()).save(4, *solver.state())
    return states


def test_an_idle_expert_stays_as_it_is_and_reshards(tmp_path):
    name = "encoder.blocks.0.towers.shared.out.experts.{}.weight".format
    one, two = three_idle_steps(tmp_path / "1", False), on_ranks(2, three_idle_steps, tmp_path / "2", False)[0]
    assert_close(two, one)
    assert two[0][name(3)].equal(two[3][name(3)]) and not two[0][name(0)].equal(two[3][name(0)])
    assert_close(*(dict(resume.load_checkpoint(tmp_path / each).tensors["optimizer"]) for each in "12"))
    expected = three_idle_steps(tmp_path / "1", True)
    for found in (three_idle_steps(tmp_path / "2", True), on_ranks(4, three_idle_steps, tmp_path / "2", True)[0]):
        assert_close(found, expected)
        assert all((found[0][name(expert)] - expert).abs().max() < 0.01 for expert in range(4))


@pytest.mark.parametrize(
    ("extra", "layouts", "tolerance"),
    [
        ("", ["PARALLEL.EXPERT 2"], 1e-4),
        slow(
            "DATALOADER.CACHE_IMAGES false", ["PARALLEL.SHARD 2", "PARALLEL.TENSOR [2,1]", "PARALLEL.PIPELINE 2"], 1e-5
        ),
        slow("DATALOADER.CACHE_IMAGES false SOLVER.PRECISION fp16", ["PARALLEL.EXPERT 2 PARALLEL.SHARD 2"], 2e-2),
    ],
)
def test_a_frozen_pretrained_tower(data, tmp_path, store, extra, layouts, tolerance):
    from test_image_cache import tower  # Not at the top, or every rank would import transformers.

    base = f"{tower(tmp_path / 'tower')} {STEADY} SOLVER.MAX_ITER 2 SOLVER.EVAL_PERIOD 1 {extra}"
    files = [projects.write_config(data, tmp_path / str(n), ["caption", "vqa"]) for n in range(len(layouts) + 1)]
    runs = [(file, f"{base} {layout}", None) for file, layout in zip(files[1:], layouts, strict=True)]
    on_ranks(2, run_all_with_cache, store.parent, runs)
    assert any(store.glob("*.safetensors")) == (not extra)
    shutil.rmtree(store, ignore_errors=True)  # The reference encodes for itself.
    run_all([(files[0], base, None)])
    for file in files[1:]:
        assert_same_run(file.parent, files[0].parent, tolerance)


def run_all_with_cache(place, runs):
    """Ranks are forked from a process that has not seen this test's variables."""
    os.environ["UNIPERCEIVER_CACHE"] = str(place)
    run_all(runs)


def poison_always(solver, _):
    if rank() == 1:
        own = next(each for name, each in solver.parameters.items() if ".experts." in name)
        own.grad = torch.full_like(own, torch.inf)


def poison_the_last(solver, step):
    if step == 4:
        poison_always(solver, step)


def test_faults_on_one_rank_reach_all(data, tmp_path):
    broken = shutil.copytree(data, tmp_path / "data")
    for name in ("red/0", "blue/3", "green/5"):
        (broken / f"classes/{name}.png").write_bytes(b"")
    unscorable = shutil.copytree(data, tmp_path / "unscorable")
    (unscorable / "classes/green/7.png").write_bytes(b"")
    sources = {"once": data, "three": data, "always": data, "bad": broken, "alone": broken, "eval": unscorable}
    files = {name: projects.write_config(source, tmp_path / name, ["caption"]) for name, source in sources.items()}
    split = f"{STEADY} PARALLEL.EXPERT 2 SOLVER.WARMUP_ITERS 9"
    runs = [
        (files["once"], split, "poison_the_last"),
        (files["three"], f"{split} SOLVER.MAX_ITER 3", None),
        (files["always"], f"{split} SOLVER.MAX_ITER 20", "poison_always"),
        (files["bad"], split, None),
        (files["eval"], f"{split} TASKS.caption.EVAL_BATCH_SIZE 1 SOLVER.MAX_ITER 1", None),
        (files["three"], f"{split} MOE.TOP_K 1", None),
        (files["alone"], f"{split} MODEL.FREEZE experts.3", None),
    ]
    for results in on_ranks(2, run_all, runs):
        assert "task caption gave no finite gradient in 10 steps" in results[2]
        assert "green/7.png" in results[4] and "cannot be resumed" in results[5] and "frozen alike" in results[6]
    assert_close(weights(tmp_path / "once"), weights(tmp_path / "three"), atol=0, rtol=0)
    assert logged(tmp_path / "once")[-1]["skipped_steps"] == 1
    run_all([(files["alone"], f"{STEADY} SOLVER.WARMUP_ITERS 9", None)])
    assert_same_run(tmp_path / "bad", tmp_path / "alone")
    assert logged(tmp_path / "bad")[-1]["bad_files"] == 3


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.mark.parametrize("fate", [signal.SIGKILL, slow(signal.SIGSTOP)])
def test_the_others_stop_with_a_message_when_a_rank_dies(data, tmp_path, fate):
    file, port = projects.write_config(data, tmp_path, TASKS), free_port()
    overrides = f"{STEADY} SOLVER.CHECKPOINT_PERIOD 2 PARALLEL.TIMEOUT 40"
    command = [sys.executable, "-m", "uniperceiver", "train", "--config-file", file, *overrides.split()]
    variables = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [*command, "PARALLEL.EXPERT", "2", "SOLVER.MAX_ITER", "100000"],
            env=variables | {"RANK": str(each)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for each in range(2)
    ]
    try:
        deadline = time.monotonic() + 180
        while not resume.list_checkpoints(tmp_path / "run/checkpoints"):
            assert ranks[0].poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        ranks[1].send_signal(fate)
        _, said = ranks[0].communicate(timeout=120)
    finally:
        for process in ranks:
            with suppress(ProcessLookupError):
                process.kill()
            process.wait()
    assert ranks[0].returncode == 1 and "another rank has died" in said and "Traceback" not in said
    saved = resume.load_checkpoint(tmp_path / "run/checkpoints").step
    assert logged(tmp_path)[-1]["step"] - saved <= 2
    run_all([(file, f"{overrides} SOLVER.MAX_ITER {saved + 1}", None)])
    assert [line["step"] for line in logged(tmp_path)] == list(range(1, saved + 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        *((2, f"MOE.ROUTER {router}", "PARALLEL.EXPERT 2") for router in ("modality", "task", "token")),
        (2, "MOE.ROUTER none", ""),
        (4, "MOE.ROUTER context", "PARALLEL.EXPERT 4"),
        (4, "", "PARALLEL.SHARD 2 PARALLEL.EXPERT 2"),
        (4, "", "PARALLEL.TENSOR [2,2]"),
        (2, "SOLVER.ACCUMULATE 2 SOLVER.NEGATIVES microbatch", "PARALLEL.PIPELINE 2 PARALLEL.VIRTUAL_STAGES 2"),
    ],
)
def test_the_demo_logs_the_same_under_torchrun(tmp_path, ranks, model, layout):
    pytest.importorskip("sklearn")
    overrides = f"MODEL.DEPTH 4 SOLVER.MAX_ITER 5 SOLVER.LOG_PERIOD 1 TASKS.caption.DECODE.MAX_TOKENS 4 {model}"
    train(load_config("demo", f"{overrides} OUTPUT_DIR {tmp_path}/one/run".split()))
    shutil.copytree(tmp_path / "one/run/data", tmp_path / "many/run/data")
    launch = f"torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {free_port()}"
    arguments = f"-m uniperceiver train --config-file demo {overrides} {layout} OUTPUT_DIR {tmp_path}/many/run"
    subprocess.run([sys.executable, "-m", *launch.split(), *arguments.split()], check=True, timeout=600)
    found, expected = (
        [[line["loss"], line["grad_norm"]] for line in logged(tmp_path / each)] for each in ("many", "one")
    )
    assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert weights(tmp_path / "many").keys() == weights(tmp_path / "one").keys()


@pytest.mark.slow
def test_num_gpus_starts_the_ranks(data, tmp_path):
    file = projects.write_config(data, tmp_path, ["classification"])
    command = [sys.executable, "-m", "uniperceiver", "train", "--num-gpus", "2", "--config-file", file]
    first, again = (subprocess.run(command, capture_output=True, text=True, timeout=300) for _ in range(2))
    assert first.returncode == 0 and "Of 2 ranks" in first.stderr and logged(tmp_path)[-1]["step"] == 4
    assert again.returncode == 1 and "already holds a run" in again.stderr and "Traceback" not in again.stderr
