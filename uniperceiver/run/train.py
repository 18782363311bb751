"""A run from its config to its folder: what `uniperceiver train` does, on every rank."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from uniperceiver import comm
from uniperceiver.config.load import Config, dump_config, with_keys
from uniperceiver.errors import InputError
from uniperceiver.files import recover_folder
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.evaluator import check_files, evaluate_tasks, report_changes
from uniperceiver.model import UniPerceiver, storage
from uniperceiver.model.encoder import evaluating
from uniperceiver.parallel import ShardedModel, joining_ranks
from uniperceiver.parallel.mesh import on_first
from uniperceiver.processing.processor import UniPerceiverProcessor
from uniperceiver.report import card
from uniperceiver.run.build import build
from uniperceiver.run.build_model import (
    StartingWeights,
    base_folder,
    build_model,
    changed_keys,
    load_start,
    load_weights,
)
from uniperceiver.run.build_solver import build_mesh, build_parallelism, build_solver_config
from uniperceiver.run.build_tasks import build_tasks
from uniperceiver.run.folder import check_folder, has_run, write_config
from uniperceiver.run.splits import read_splits, write_builtin_data
from uniperceiver.tasks import TASK_TYPES, Caption, MaskedWords, Task
from uniperceiver.tasks.task_data import TaskData
from uniperceiver.tasks.visuals import ImageCache
from uniperceiver.training.guards import exclusive
from uniperceiver.training.image_cache import cache_images, can_cache
from uniperceiver.training.parameters import check_trainable
from uniperceiver.training.precision import compute_dtype
from uniperceiver.training.saving import ModelSaver
from uniperceiver.training.trainer import Trainer

Scores = dict[str, dict[str, float]]

logger = logging.getLogger(__name__)


def train(
    config: Config, *, resume: bool = False, eval_only: bool = False, task_types: Mapping[str, type[Task]] = TASK_TYPES
) -> Scores:
    """Train and evaluate as `config` says, into its `OUTPUT_DIR`. Returns each task's final metrics.

    Under torchrun, or in a process group that is already set up, every rank calls it.
    """
    folder, timeout = Path(config.OUTPUT_DIR).expanduser(), timedelta(seconds=config.PARALLEL.TIMEOUT)
    with joining_ranks(pick_device(config.MODEL.DEVICE), timeout) as device, _first_rank_speaks(), ExitStack() as stack:
        build_parallelism(config).check_ranks(comm.size(comm.world()))

        def prepare() -> None:
            stack.enter_context(exclusive(folder))
            for name in ("model", "best"):
                recover_folder(folder / name)
            if not eval_only:
                check_folder(config, folder, resume)
            write_builtin_data(config)

        on_first(comm.world(), prepare)
        if eval_only:
            return _evaluate(config, folder, resume, task_types, device)
        return _train(config, folder, resume, task_types, device)


@contextmanager
def _first_rank_speaks() -> Iterator[None]:
    package = logging.getLogger("uniperceiver")
    level = package.level
    package.setLevel(logging.ERROR if comm.rank(comm.world()) else level)
    try:
        yield
    finally:
        package.setLevel(level)


def _train(
    config: Config, folder: Path, resume: bool, task_types: Mapping[str, type[Task]], device: torch.device
) -> Scores:
    world = comm.world()
    splits = read_splits(config, task_types, training=True)
    start = load_start(config)
    architecture, processor, tasks = build_tasks(config, start, splits, task_types, training=True)
    model, weights = build_model(config, start, architecture, training=True)
    check_trainable(model, tasks)
    on_first(world, lambda: check_files(tasks))
    solver = build_solver_config(config, architecture, build_parallelism(config))
    identity = _identity(model, weights, processor, tasks)
    sharded = load_weights(config, model, weights, build_mesh(config, architecture, device))
    del splits, start, weights  # They would keep a second copy of the records and the weights.

    _describe(sharded, processor, tasks, compute_dtype(solver.precision, device))
    cache, workers = _cache_images(config, sharded, tasks, folder), config.DATALOADER.NUM_WORKERS
    saver = ModelSaver(sharded, processor, base_folder(config, sharded.shapes))
    trainer = Trainer(
        sharded,
        tasks,
        solver,
        folder,
        seed=config.SEED,
        workers=min(8, os.cpu_count() or 1) * (device.type == "cuda") if workers is None else workers,
        max_bad_files=config.DATALOADER.MAX_BAD_FILES,
        cache=cache,
        saver=saver,
        identity=identity,
    )
    watched, before = [data for data in tasks if not data.train], folder / "before" / "eval.json"
    if watched and config.MODEL.WEIGHTS and not (resume and on_first(world, before.exists)):
        evaluate_tasks(sharded, watched, before.parent, cache)
    if resume:
        trainer.resume()
    if trainer.step < solver.max_iter or not on_first(world, (folder / "config.yaml").exists):
        on_first(world, lambda: write_config(config, folder))
    trainer.train()

    for data in tasks:
        if architecture.vocabulary == "encoded" and isinstance(data.task, Caption | MaskedWords):
            with evaluating(model):  # It is stored with the model, for a quick first prediction.
                sharded.call(model.vocabularies.get, data.task.card.route_name)
    saver.save(folder / "model")
    logger.info("Saved the model in %s.", folder / "model")
    scores = evaluate_tasks(sharded, tasks, folder, cache)
    on_first(world, lambda: _write_card(config, folder / "model", sharded, tasks, scores))
    if before.exists():
        report_changes(watched, json.loads(before.read_text(encoding="utf-8")), scores)
    return scores


def _evaluate(
    config: Config, folder: Path, resume: bool, task_types: Mapping[str, type[Task]], device: torch.device
) -> Scores:
    world = comm.world()
    own, weights, is_run = folder / "model", config.MODEL.WEIGHTS, on_first(world, lambda: has_run(folder))
    if own.exists() and (resume or weights is None):
        weights = str(own)
    if weights is None and (is_run or not (config.MODEL.INIT.IMAGE or config.MODEL.INIT.TEXT)):
        raise InputError(f"--eval-only needs MODEL.WEIGHTS, or a finished run in {folder}.")
    scored = with_keys(config, {"MODEL.WEIGHTS": weights})
    sharded, _, tasks = build(scored, training=False, task_types=task_types, device=device)
    on_first(world, lambda: check_files(tasks))
    cache = _cache_images(config, sharded, tasks, folder)
    # A run's eval.json always describes that run's own model.
    is_own = weights is not None and Path(weights).expanduser().resolve() in (own.resolve(), folder.resolve())
    is_own = is_own and not changed_keys(storage.read_config(own), sharded.model.config)
    if not is_run:
        on_first(world, lambda: write_config(config, folder))
    return evaluate_tasks(sharded, tasks, folder / "eval_only" if is_run and not is_own else folder, cache)


def _write_card(config: Config, path: Path, sharded: ShardedModel, tasks: Sequence[TaskData], scores: Scores) -> None:
    sources = {name: keys.DATA or config.DATA or keys.TEST_DATA or keys.VAL_DATA for name, keys in config.TASKS.items()}
    card.write_model_card(
        path,
        sharded.model.config,
        parameters=sum(shape.numel() for shape in sharded.shapes.values()),
        run_config=dump_config(config),
        data={data.name: card.TaskData(sources[data.name], len(data.train), len(data.test)) for data in tasks},
        scores=scores,
    )


def _cache_images(config: Config, sharded: ShardedModel, tasks: Sequence[TaskData], folder: Path) -> ImageCache:
    mesh, plan, model = sharded.mesh, sharded.mesh.plan, sharded.model
    if not config.DATALOADER.CACHE_IMAGES or model.config.image.tower is None:
        return {}
    if max(plan.shard, plan.grid, plan.pipeline) > 1:
        logger.info("No rank holds the whole image tower, so images are not cached.")
        return {}
    if not can_cache(model):
        return {}
    # A variable rather than a key, so that no config file can write outside its output folder.
    place = Path(os.environ.get("UNIPERCEIVER_CACHE") or folder / "cache").expanduser()
    return cache_images(model, tasks, place, compute_dtype(config.SOLVER.PRECISION, mesh.device), mesh.data)


def _identity(
    model: UniPerceiver, weights: StartingWeights, processor: UniPerceiverProcessor, tasks: Sequence[TaskData]
) -> str:
    """A digest of what a checkpoint assumes and does not store."""
    digest = hashlib.blake2b(processor.tokenizer.backend.to_str().encode(), digest_size=16)
    digest.update(repr([data.task.card.labels for data in tasks if data.task.card.class_prompts]).encode())
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            digest.update(weights(name).float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _describe(
    sharded: ShardedModel, processor: UniPerceiverProcessor, tasks: Sequence[TaskData], dtype: torch.dtype
) -> None:
    total, learning = (
        sum(sharded.shapes[name].numel() for name in names) for names in (sharded.shapes, sharded.trainable)
    )
    mesh, precision = sharded.mesh, str(dtype).removeprefix("torch.")
    logger.info(
        "Training %.2fM of %.2fM parameters on %s in %s, with %d tokens.",
        learning / 1e6,
        total / 1e6,
        mesh.device,
        precision,
        len(processor.tokenizer),
    )
    if mesh.size > 1:
        stored = sum(part.value.numel() for part in sharded.parts.values()) / 1e6
        logger.info(
            "Of %d ranks, %d share out each batch. The first stores %.2fM parameters.",
            mesh.size,
            comm.size(mesh.data),
            stored,
        )
    for data in tasks:
        logger.info(
            "  %s (%s): %d training samples, %d to score",
            data.name,
            data.task.card.kind,
            len(data.train),
            len(data.test),
        )
