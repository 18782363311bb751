"""A run from its config to its folder: what `uniperceiver train` does, on every rank."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch

from uniperceiver import comm
from uniperceiver.config.load import Config, from_keys, output_folder, with_keys
from uniperceiver.data.contents import Digests, read_digests
from uniperceiver.errors import InputError
from uniperceiver.families.family import Pretrained
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.evaluator import Evaluator, Scores, check_files
from uniperceiver.loading import storage
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.metrics.report import chance_warnings
from uniperceiver.model import evaluating
from uniperceiver.parallel import Parallelism, ShardedModel, joining_ranks, on_first
from uniperceiver.run.architecture import changed_keys, fit_is_enough
from uniperceiver.run.beginning import begin, with_task_names
from uniperceiver.run.build_model import StartingWeights, base_folder, build_model, load_start, load_weights
from uniperceiver.run.build_solver import build_solver_config, with_tower_rates
from uniperceiver.run.build_tasks import build_tasks
from uniperceiver.run.fields import calibrate
from uniperceiver.run.fitting import Doubts, calibrate_classes, fit_classes, remember_pictures, report_doubts
from uniperceiver.run.folder import (
    config_as_begun,
    has_run,
    keep_finished_models,
    open_folder,
    score_files,
    training_files,
    write_config,
    writing,
)
from uniperceiver.run.given_data import DataFiles, GivenData, place_data, written_data
from uniperceiver.run.resuming import (
    cannot_resume,
    check_resumable,
    count_corrections,
    digest_splits,
    note_edits,
    read_setup,
    write_setup,
)
from uniperceiver.run.splits import TaskTypes, check_tasks, inherited_digests, read_splits, start_digests
from uniperceiver.run.summary import describe_run, report_best, report_changes, write_card
from uniperceiver.store import DiskStore
from uniperceiver.tasks import TASK_TYPES, Cache, Caption, MaskedWords, TaskData
from uniperceiver.tasks.frozen import Frozen, frozen_parts
from uniperceiver.training.image_cache import cache_images
from uniperceiver.training.loader import default_workers
from uniperceiver.training.parameters import check_trainable
from uniperceiver.training.precision import compute_dtype
from uniperceiver.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(
    config: Config,
    *,
    resume: bool = False,
    eval_only: bool = False,
    data: GivenData | None = None,
    task_types: TaskTypes = TASK_TYPES,
) -> Scores:
    """Train and evaluate as `config` says, into its `OUTPUT_DIR`. Returns each task's final metrics.

    `data` stands in for the config's `DATA`: records, dicts of columns or a Hugging Face `Dataset`; a dict of those
    by split; or a dict of either by task.

    Under torchrun, or in a process group that is already set up, every rank calls it.
    """
    folder, timeout = output_folder(config), timedelta(seconds=config.PARALLEL.TIMEOUT)
    files: DataFiles = {}
    if data is not None:
        config, files = place_data(config, data, folder / ("given_eval_data" if eval_only else "given_data"))
    check_tasks(config, task_types)
    with joining_ranks(pick_device(config.MODEL.DEVICE), timeout) as device, _first_rank_speaks():
        from_keys(Parallelism, config.PARALLEL).check_ranks(comm.size(comm.world()))
        with _on_first_rank(open_folder(folder)), closing(DiskStore()) as store:
            if eval_only:
                return _evaluate(config, resume, task_types, device, files, store)
            config, start = begin(config, comm.world())
            with _on_first_rank(writing(config, folder, training_files(config), files)):
                earlier_run, inherited = start.folder and start.folder.parent, inherited_digests(config, start)
                with _on_first_rank(written_data(files)):
                    config, trainer, digests, edited = _build_trainer(config, start, resume, task_types, device, store)
                    del start  # It would keep a second copy of the weights.
                    before, doubts = _start(config, trainer, digests, inherited, edited)
                trainer.train()
                scores = _finish(config, trainer, before, earlier_run)
                report_doubts(trainer, doubts)
                return scores


def _build_trainer(
    config: Config, start: Pretrained, resume: bool, task_types: TaskTypes, device: torch.device, store: DiskStore
) -> tuple[Config, Trainer, Digests, bool]:
    """Also returns the config as it is to be stored, the digests of the records, and whether those were edited."""
    world, folder = comm.world(), output_folder(config)
    goes_on = on_first(world, has_run, folder)
    own = read_digests(folder) if goes_on else {}
    earlier, begun = own or inherited_digests(config, start), read_setup(folder)[1] if own else None
    may_fold = fit_is_enough(config, start) and not goes_on
    splits = read_splits(config, task_types, training=True, earlier=earlier, group=world, may_fold=may_fold)
    architecture, processor, tasks = build_tasks(config, start, splits, task_types, training=True, begun=begun)
    on_first(world, lambda: check_resumable(config, folder, splits, architecture, resume=resume))
    model, weights = build_model(config, start, architecture, training=True)
    check_trainable(model, tasks)
    on_first(world, check_files, tasks)
    if not goes_on:
        config = with_tower_rates(config, model, tasks)
        on_first(world, write_config, config, folder)
    solver, taught = build_solver_config(config, model.config, tasks), start_digests(config, start)
    stepped = (data.name for data in tasks if not data.task.card.fitted)  # Classes are fitted anew before the start.
    if solver.validate_start and (edits := sum(count_corrections(name, splits[name], taught) for name in stepped)):
        logger.info("The starting model has yet to learn %d changed labels, so the run will not keep it.", edits)
        solver = replace(solver, validate_start=False)
    sharded = load_weights(config, model, weights, device, training=True)
    describe_run(sharded, tasks, compute_dtype(solver.precision, device))
    trainer = Trainer(
        sharded,
        tasks,
        solver,
        folder,
        processor,
        base_folder(config, start.folder, sharded.shapes),
        seed=config.SEED,
        workers=default_workers(device) if config.DATALOADER.NUM_WORKERS is None else config.DATALOADER.NUM_WORKERS,
        max_bad_files=config.DATALOADER.MAX_BAD_FILES,
        cache=_open_cache(config, sharded, tasks, store),
        identity=_identity(sharded, weights, tasks),
    )
    digests = digest_splits(splits, earlier) if sharded.mesh.rank == 0 else {}
    return config, trainer, digests, bool(own) and note_edits(splits, own)


def _start(
    config: Config, trainer: Trainer, digests: Digests, inherited: Digests, edited: bool
) -> tuple[Scores, Doubts]:
    """Score the starting model, fit its classes, go on from a checkpoint, and record how the run is set up."""
    folder, world, tasks = trainer.folder, comm.world(), trainer.tasks.values()
    first = [data for data in tasks if config.EVAL.BEFORE or (config.MODEL.WEIGHTS and not data.train)]
    scored = folder / "before" / "eval.json"
    before: Scores = {}
    was_scored = on_first(world, lambda: has_run(folder) and scored.exists())
    if first and was_scored:
        before = on_first(world, lambda: json.loads(scored.read_bytes()))
    elif first:
        logger.info("Scoring the starting model.")
        before = trainer.evaluator.write_scores(first, scored.parent, step=0)
    doubts = fit_classes(trainer, inherited)
    trainer.resume()
    was_finished = on_first(world, (folder / "model" / storage.WEIGHTS).exists)
    if edited and was_finished and trainer.is_done:
        raise cannot_resume(folder, "its data have changed, and it has no steps left in which to learn them")
    if was_finished and not trainer.is_done:
        on_first(world, keep_finished_models, folder)
    if not (was_finished and trainer.is_done) or not on_first(world, (folder / "config.yaml").exists):
        on_first(world, write_config, config, folder)
        on_first(world, write_setup, folder, trainer.model.config, trainer.processor, digests)
    return before, doubts


def _finish(config: Config, trainer: Trainer, before: Scores, start: Path | None) -> Scores:
    """Save the model, score it, and say how it went. `start` is the folder of the run that this one started from."""
    folder, model, tasks = trainer.folder, trainer.model, list(trainer.tasks.values())
    for data in tasks:
        if model.config.vocabulary == "encoded" and isinstance(data.task, Caption | MaskedWords):
            with evaluating(model):  # It is stored with the model, for a quick first prediction.
                trainer.sharded.call(model.vocabularies.get, data.task.card.route_name)
    calibrate(trainer, start)
    calibrate_classes(trainer)
    remember_pictures(trainer)
    trainer.save_model(folder / "model")
    report_best(trainer)
    scores = trainer.evaluator.write_scores(tasks, folder, trainer.model_step)
    on_first(comm.world(), write_card, config, trainer, scores)
    for warning in chance_warnings({data.name: scores[data.name] for data in tasks if data.train and data.test}):
        logger.warning("%s", warning)
    report_changes(tasks, before, scores)
    for data in (data for data in tasks if data.train and data.test):
        if summary := trainer.evaluator.score(data, "test", trainer.model_step).summary:
            logger.info("%s", summary)
    return scores


def _evaluate(
    config: Config, resume: bool, task_types: TaskTypes, device: torch.device, files: DataFiles, store: DiskStore
) -> Scores:
    world, folder = comm.world(), output_folder(config)
    own, weights, is_run = folder / "model", config.MODEL.WEIGHTS, on_first(world, has_run, folder)
    begun = on_first(world, config_as_begun, folder)
    # A recipe always sets MODEL.WEIGHTS, which is no wish to score that model in place of the run's own.
    names_its_start = config.MOE.RANK and begun is not None and weights == begun.MODEL.WEIGHTS
    config = with_task_names(config, None, begun)
    if own.exists() and (resume or weights is None or names_its_start):
        weights = str(own)
    if weights is None and (is_run or not (config.MODEL.INIT.IMAGE or config.MODEL.INIT.TEXT)):
        raise InputError(f"--eval-only needs MODEL.WEIGHTS, or a finished run in {folder}.")
    names = score_files(config) + score_files(config, "eval_only/") * is_run
    with _on_first_rank(writing(config, folder, names, files)), _on_first_rank(written_data(files)):
        earlier = read_digests(folder) if is_run else None
        scored = with_keys(config, {"MODEL.WEIGHTS": weights})
        sharded, _, tasks = build(scored, training=False, task_types=task_types, device=device, earlier=earlier)
        on_first(world, check_files, tasks)
        evaluator = Evaluator(sharded, _open_cache(config, sharded, tasks, store))
        # A run's eval.json always describes that run's own model.
        is_own = weights is not None and Path(weights).expanduser().resolve() in (own.resolve(), folder.resolve())
        is_own = is_own and not changed_keys(storage.read_config(own), sharded.model.config)
        if not is_run:
            on_first(world, write_config, config, folder)
        return evaluator.write_scores(tasks, folder / "eval_only" if is_run and not is_own else folder)


def _open_cache(config: Config, sharded: ShardedModel, tasks: Sequence[TaskData], store: DiskStore) -> Cache:
    mesh, plan, model = sharded.mesh, sharded.mesh.plan, sharded.model
    if not config.DATALOADER.CACHE_IMAGES or model.config.image.tower is None:
        return Cache()
    if max(plan.shard, plan.grid, plan.pipeline) > 1:
        logger.info("No rank holds the whole image tower, so images are not cached.")
        return Cache()
    dtype = compute_dtype(config.SOLVER.PRECISION, mesh.device)
    store.hold()
    frozen = Frozen(model, store, frozen_parts(model, sharded.trainable), dtype)
    return Cache(frozen, cache_images(frozen, tasks, mesh.data))


def _identity(sharded: ShardedModel, weights: StartingWeights, tasks: Sequence[TaskData]) -> str:
    """A digest of what a checkpoint assumes and does not store."""
    digest = hashlib.blake2b(tasks[0].task.tokenizer.backend.to_str().encode(), digest_size=16)
    digest.update(repr([data.task.card.labels for data in tasks if data.task.card.class_prompts]).encode())
    learning = set(sharded.trainable)
    for name in (name for name in sharded.shapes if name not in learning):
        digest.update(weights(name).float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


@contextmanager
def _on_first_rank(context: AbstractContextManager[None]) -> Iterator[None]:
    """One rank enters it. If that fails, all do."""
    with ExitStack() as stack:
        on_first(comm.world(), stack.enter_context, context)
        yield


@contextmanager
def _first_rank_speaks() -> Iterator[None]:
    """It shows its progress from Python as it does on the command line, unless the package's logger has a level."""
    package, handler = logging.getLogger("uniperceiver"), logging.StreamHandler()
    level, shown = package.level, package.level or min(package.getEffectiveLevel(), logging.INFO)
    package.setLevel(logging.ERROR if comm.rank(comm.world()) else shown)
    if not package.hasHandlers():
        package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(level)


def build(
    config: Config,
    *,
    training: bool = True,
    task_types: TaskTypes = TASK_TYPES,
    device: torch.device | None = None,
    earlier: Digests | None = None,
) -> tuple[ShardedModel, UniPerceiverProcessor, list[TaskData]]:
    """The model with its starting weights, and the tasks. With a `device`, the model is laid out as `PARALLEL` says."""
    start, group = load_start(config), None if device is None else comm.world()
    config = with_task_names(config, start.config if training else None, None)
    earlier = inherited_digests(config, start) if earlier is None else earlier
    splits = read_splits(config, task_types, training=training, earlier=earlier, group=group)
    architecture, processor, tasks = build_tasks(config, start, splits, task_types, training=training)
    model, weights = build_model(config, start, architecture, training=training)
    return load_weights(config, model, weights, device, training=training), processor, tasks
