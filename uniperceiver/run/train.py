"""A run from its config to its folder: what `uniperceiver train` does, on every rank."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor

from uniperceiver import comm
from uniperceiver.config.load import Config, load_config, with_keys
from uniperceiver.errors import InputError
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.evaluator import Evaluator, Scores, check_files
from uniperceiver.loading import storage
from uniperceiver.metrics.chance import chance_warnings
from uniperceiver.model.encoder import evaluating
from uniperceiver.parallel import ShardedModel, joining_ranks
from uniperceiver.parallel.mesh import on_first
from uniperceiver.run.architecture import changed_keys
from uniperceiver.run.build import build
from uniperceiver.run.build_model import (
    StartingWeights,
    base_folder,
    build_model,
    load_start,
    load_weights,
)
from uniperceiver.run.build_solver import build_mesh, build_parallelism, build_solver_config
from uniperceiver.run.build_tasks import build_tasks
from uniperceiver.run.folder import (
    check_folder,
    has_run,
    keep_finished_models,
    keys_as_begun,
    open_folder,
    score_files,
    training_files,
    write_config,
    writing,
)
from uniperceiver.run.given_data import DataFiles, GivenData, place_data
from uniperceiver.run.setup import digest_splits, has_setup, held_out, read_digests, read_setup, write_setup
from uniperceiver.run.splits import read_splits
from uniperceiver.run.summary import describe_run, report_best, report_changes, write_cards
from uniperceiver.tasks import TASK_TYPES, Caption, MaskedWords, Task
from uniperceiver.tasks.cache import Cache
from uniperceiver.tasks.task_data import TaskData
from uniperceiver.training.checks import warn_of_unfrozen_towers
from uniperceiver.training.image_cache import cache_images, can_cache_images
from uniperceiver.training.loader import default_workers
from uniperceiver.training.parameters import check_trainable
from uniperceiver.training.precision import compute_dtype
from uniperceiver.training.saving import ModelSaver
from uniperceiver.training.text_cache import TextCache, can_cache_texts
from uniperceiver.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(
    config: Config,
    *,
    resume: bool = False,
    eval_only: bool = False,
    data: GivenData | None = None,
    task_types: Mapping[str, type[Task]] = TASK_TYPES,
) -> Scores:
    """Train and evaluate as `config` says, into its `OUTPUT_DIR`. Returns each task's final metrics.

    `data` stands in for the config's `DATA`: records, dicts of columns or a Hugging Face `Dataset`; a dict of those
    by split; or a dict of either by task.

    Under torchrun, or in a process group that is already set up, every rank calls it.
    """
    folder, timeout = Path(config.OUTPUT_DIR).expanduser(), timedelta(seconds=config.PARALLEL.TIMEOUT)
    files: DataFiles = {}
    if data is not None:
        config, files = place_data(config, data, folder / ("given_eval_data" if eval_only else "given_data"))
    with joining_ranks(pick_device(config.MODEL.DEVICE), timeout) as device, _first_rank_speaks():
        build_parallelism(config).check_ranks(comm.size(comm.world()))
        with _on_first_rank(open_folder(folder)):
            if eval_only:
                return _evaluate(config, folder, resume, task_types, device, files)
            if resume:
                config = with_keys(config, on_first(comm.world(), lambda: keys_as_begun(config, folder)))
            on_first(comm.world(), lambda: check_folder(config, folder, resume))
            with _on_first_rank(writing(config, folder, training_files(config), files)):
                trainer, digests = _build_trainer(config, folder, resume, task_types, device)
                _start(config, trainer, digests, resume)
                trainer.train()
                return _finish(config, trainer)


def _build_trainer(
    config: Config, folder: Path, resume: bool, task_types: Mapping[str, type[Task]], device: torch.device
) -> tuple[Trainer, dict[str, Tensor]]:
    """Also returns the digests of its records, for `write_setup`."""
    world = comm.world()
    goes_on = resume and on_first(world, lambda: has_setup(folder) and has_run(folder))
    earlier = read_digests(folder) if goes_on else {}
    tokenizer = read_setup(folder)[1].tokenizer if goes_on else None

    splits = read_splits(config, task_types, training=True, held=held_out(earlier))
    start = load_start(config)
    architecture, processor, tasks = build_tasks(config, start, splits, task_types, training=True, tokenizer=tokenizer)
    model, weights = build_model(config, start, architecture, training=True)
    check_trainable(model, tasks)
    on_first(world, lambda: check_files(tasks))
    solver = build_solver_config(config, architecture, tasks)
    sharded = load_weights(config, model, weights, build_mesh(config, architecture, device), training=True)
    identity, digests = (
        _identity(sharded, weights, tasks),
        digest_splits(splits, earlier) if sharded.mesh.rank == 0 else {},
    )
    base = base_folder(config, start.folder, sharded.shapes)
    del splits, start, weights  # They would keep a second copy of the records and the weights.

    describe_run(sharded, tasks, compute_dtype(solver.precision, device))
    trainer = Trainer(
        sharded,
        tasks,
        solver,
        folder,
        ModelSaver(sharded, processor, base),
        seed=config.SEED,
        workers=default_workers(device) if config.DATALOADER.NUM_WORKERS is None else config.DATALOADER.NUM_WORKERS,
        max_bad_files=config.DATALOADER.MAX_BAD_FILES,
        cache=_open_cache(config, sharded, tasks, folder),
        identity=identity,
    )
    if config.MODEL.WEIGHTS is not None:
        warn_of_unfrozen_towers(trainer.solver)
    return trainer, digests


def _start(config: Config, trainer: Trainer, digests: Mapping[str, Tensor], resume: bool) -> None:
    """Score the starting model, go on from a checkpoint, and record how the run is set up."""
    folder, world, tasks = trainer.folder, comm.world(), trainer.tasks.values()
    first = [data for data in tasks if config.EVAL.BEFORE or (config.MODEL.WEIGHTS and not data.train)]
    if first and not (resume and on_first(world, (folder / "before" / "eval.json").exists)):
        logger.info("Scoring the starting model.")
        trainer.evaluator.write_scores(first, folder / "before", step=0)
    if resume:
        trainer.resume()
    if not trainer.is_done and on_first(world, (folder / "model" / storage.WEIGHTS).exists):
        on_first(world, lambda: keep_finished_models(folder))
    if not trainer.is_done or not on_first(world, (folder / "config.yaml").exists):
        on_first(world, lambda: write_config(config, folder))
        on_first(world, lambda: write_setup(folder, trainer.model.config, trainer.saver.processor, digests))


def _finish(config: Config, trainer: Trainer) -> Scores:
    """Save the model, score it, and say how it went."""
    folder, model, tasks = trainer.folder, trainer.model, list(trainer.tasks.values())
    for data in tasks:
        if model.config.vocabulary == "encoded" and isinstance(data.task, Caption | MaskedWords):
            with evaluating(model):  # It is stored with the model, for a quick first prediction.
                trainer.sharded.call(model.vocabularies.get, data.task.card.route_name)
    trainer.saver.save(folder / "model")
    report_best(trainer)
    scores = trainer.evaluator.write_scores(tasks, folder, trainer.model_step)
    on_first(comm.world(), lambda: write_cards(config, trainer, scores))
    for warning in chance_warnings({data.name: scores[data.name] for data in tasks if data.train and data.test}):
        logger.warning("%s", warning)
    if (before := folder / "before" / "eval.json").exists():
        report_changes(tasks, json.loads(before.read_text(encoding="utf-8")), scores)
    return scores


def _names_its_start(config: Config, folder: Path) -> bool:
    """A recipe always sets MODEL.WEIGHTS, which is no wish to score that model in place of the run's own."""
    stored = folder / "config.yaml"
    return bool(config.MOE.RANK) and stored.exists() and load_config(stored).MODEL.WEIGHTS == config.MODEL.WEIGHTS


def _evaluate(
    config: Config,
    folder: Path,
    resume: bool,
    task_types: Mapping[str, type[Task]],
    device: torch.device,
    files: DataFiles,
) -> Scores:
    world = comm.world()
    own, weights, is_run = folder / "model", config.MODEL.WEIGHTS, on_first(world, lambda: has_run(folder))
    if own.exists() and (resume or weights is None or _names_its_start(config, folder)):
        weights = str(own)
    if weights is None and (is_run or not (config.MODEL.INIT.IMAGE or config.MODEL.INIT.TEXT)):
        raise InputError(f"--eval-only needs MODEL.WEIGHTS, or a finished run in {folder}.")
    with _on_first_rank(
        writing(config, folder, score_files(config) + score_files(config, "eval_only/") * is_run, files)
    ):
        held = held_out(read_digests(folder)) if is_run and has_setup(folder) else None
        scored = with_keys(config, {"MODEL.WEIGHTS": weights})
        sharded, _, tasks = build(scored, training=False, task_types=task_types, device=device, held=held)
        on_first(world, lambda: check_files(tasks))
        evaluator = Evaluator(sharded, _open_cache(config, sharded, tasks, folder))
        # A run's eval.json always describes that run's own model.
        is_own = weights is not None and Path(weights).expanduser().resolve() in (own.resolve(), folder.resolve())
        is_own = is_own and not changed_keys(storage.read_config(own), sharded.model.config)
        if not is_run:
            on_first(world, lambda: write_config(config, folder))
        return evaluator.write_scores(tasks, folder / "eval_only" if is_run and not is_own else folder)


def _open_cache(config: Config, sharded: ShardedModel, tasks: Sequence[TaskData], folder: Path) -> Cache:
    mesh, plan, model = sharded.mesh, sharded.mesh.plan, sharded.model
    if not config.DATALOADER.CACHE_IMAGES or model.config.image.tower is None:
        return Cache()
    if max(plan.shard, plan.grid, plan.pipeline) > 1:
        logger.info("No rank holds the whole image tower, so images are not cached.")
        return Cache()
    # A variable rather than a key, so that no config file can write outside its output folder.
    place = Path(os.environ.get("UNIPERCEIVER_CACHE") or folder / "cache").expanduser()
    dtype = compute_dtype(config.SOLVER.PRECISION, mesh.device)
    images = cache_images(model, tasks, place, dtype, mesh.data) if can_cache_images(model) else {}
    return Cache(images, TextCache(model, place, dtype)) if can_cache_texts(model) else Cache(images)


def _identity(sharded: ShardedModel, weights: StartingWeights, tasks: Sequence[TaskData]) -> str:
    """A digest of what a checkpoint assumes and does not store."""
    digest = hashlib.blake2b(tasks[0].task.tokenizer.backend.to_str().encode(), digest_size=16)
    digest.update(repr([data.task.card.labels for data in tasks if data.task.card.class_prompts]).encode())
    learning = set(sharded.trainable)
    for name in (name for name in sharded.shapes if name not in learning):
        digest.update(weights(name).float().cpu().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def _on_first_rank(context: AbstractContextManager[None]) -> Iterator[None]:
    """One rank enters it. If that fails, all do."""
    with ExitStack() as stack:
        on_first(comm.world(), lambda: stack.enter_context(context))
        yield


@contextmanager
def _first_rank_speaks() -> Iterator[None]:
    """It shows its progress from Python as it does on the command line, unless the package's logger has a level."""
    package, handler = logging.getLogger("uniperceiver"), logging.StreamHandler()
    level = package.level
    package.setLevel(
        logging.ERROR if comm.rank(comm.world()) else level or min(package.getEffectiveLevel(), logging.INFO)
    )
    if not package.hasHandlers():
        package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(level)
