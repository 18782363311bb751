"""A run from its config to its folder: what `uniperceiver train` does, on every rank."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from uniperceiver import comm
from uniperceiver.config.load import Config, dump_config
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder, recover_folder
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.evaluator import check_files, evaluate_jobs, report_changes
from uniperceiver.model import UniPerceiver, storage
from uniperceiver.model.encoder import evaluating
from uniperceiver.parallel import Mesh, Placed, joining_ranks
from uniperceiver.parallel.mesh import on_first
from uniperceiver.report.card import TaskData, write_model_card
from uniperceiver.run.build import Blueprint, Experiment, draw_up
from uniperceiver.run.build_model import changed_keys, is_published_file
from uniperceiver.run.build_solver import build_parallelism, build_recompute, build_schedule
from uniperceiver.run.folder import check_folder, has_run, write_config
from uniperceiver.run.splits import write_builtin_data
from uniperceiver.tasks import TASK_TYPES, Caption, MaskedWords, Task
from uniperceiver.training.guards import exclusive
from uniperceiver.training.image_cache import cache_images, can_cache
from uniperceiver.training.precision import compute_dtype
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
        run = _Run(config, folder, resume, task_types, device, timeout)
        return run.evaluate() if eval_only else run.train()


@contextmanager
def _first_rank_speaks() -> Iterator[None]:
    package = logging.getLogger("uniperceiver")
    level = package.level
    package.setLevel(logging.ERROR if comm.rank(comm.world()) else level)
    try:
        yield
    finally:
        package.setLevel(level)


@dataclass(frozen=True)
class _Run:
    config: Config
    folder: Path
    resume: bool
    task_types: Mapping[str, type[Task]]
    device: torch.device
    timeout: timedelta

    def train(self) -> Scores:
        config, folder, world = self.config, self.folder, comm.world()
        blueprint = draw_up(config, config.MODEL.WEIGHTS, training=True, task_types=self.task_types)
        experiment, identity = blueprint.experiment, _identity(blueprint)
        model, jobs = experiment.model, experiment.jobs
        experiment.check_trainable()
        schedule = build_schedule(config, model.config, build_parallelism(config))
        placed = self._place(blueprint)
        del blueprint  # It holds the starting weights.
        workers = config.DATALOADER.NUM_WORKERS
        trainer = Trainer(
            placed,
            jobs,
            schedule,
            folder,
            seed=config.SEED,
            workers=min(8, os.cpu_count() or 1) * (self.device.type == "cuda") if workers is None else workers,
            max_bad_files=config.DATALOADER.MAX_BAD_FILES,
            save_best=lambda: self._save_model(placed, experiment, folder / "best"),
            identity=identity,
        )
        _describe(placed, experiment, trainer.solver.dtype)
        self._cache(placed, experiment)
        watched, before = [job for job in jobs if not job.train], folder / "before" / "eval.json"
        if watched and config.MODEL.WEIGHTS and not (self.resume and on_first(world, before.exists)):
            evaluate_jobs(placed, watched, before.parent)
        if self.resume:
            trainer.resume()
        if trainer.step < schedule.max_iter or not on_first(world, (folder / "config.yaml").exists):
            on_first(world, lambda: write_config(config, folder))
        trainer.train()
        for job in jobs:
            if model.config.vocabulary == "encoded" and isinstance(job.task, Caption | MaskedWords):
                with evaluating(model):  # It is stored with the model, for a quick first prediction.
                    placed.call(partial(model.vocabularies.get, job.task.card.route_name))
        self._save_model(placed, experiment, folder / "model")
        logger.info("Saved the model in %s.", folder / "model")
        scores = evaluate_jobs(placed, jobs, folder)
        on_first(world, lambda: self._write_card(placed, experiment, scores))
        if before.exists():
            report_changes(watched, json.loads(before.read_text(encoding="utf-8")), scores)
        return scores

    def evaluate(self) -> Scores:
        config, folder, world = self.config, self.folder, comm.world()
        own, weights, is_run = folder / "model", config.MODEL.WEIGHTS, on_first(world, lambda: has_run(folder))
        if own.exists() and (self.resume or weights is None):
            weights = str(own)
        if weights is None and (is_run or not (config.MODEL.INIT.IMAGE or config.MODEL.INIT.TEXT)):
            raise InputError(f"--eval-only needs MODEL.WEIGHTS, or a finished run in {folder}.")
        blueprint = draw_up(config, weights, training=False, task_types=self.task_types)
        experiment, placed = blueprint.experiment, self._place(blueprint)
        del blueprint
        self._cache(placed, experiment)
        # A run's eval.json always describes that run's own model.
        is_own = weights is not None and Path(weights).expanduser().resolve() in (own.resolve(), folder.resolve())
        is_own = is_own and not changed_keys(storage.read_config(own), placed.model.config)
        if not is_run:
            on_first(world, lambda: write_config(config, folder))
        return evaluate_jobs(placed, experiment.jobs, folder / "eval_only" if is_run and not is_own else folder)

    def _write_card(self, placed: Placed, experiment: Experiment, scores: Scores) -> None:
        config = self.config
        sources = {
            name: keys.DATA or config.DATA or keys.TEST_DATA or keys.VAL_DATA for name, keys in config.TASKS.items()
        }
        data = {job.name: TaskData(sources[job.name], len(job.train), len(job.test)) for job in experiment.jobs}
        total = sum(shape.numel() for shape in placed.shapes.values())
        write_model_card(
            self.folder / "model",
            placed.model.config,
            parameters=total,
            run_config=dump_config(config),
            data=data,
            scores=scores,
        )

    def _place(self, blueprint: Blueprint) -> Placed:
        on_first(comm.world(), lambda: check_files(blueprint.experiment.jobs))
        plan = build_parallelism(self.config).for_model(blueprint.experiment.model.config)
        return blueprint.place(Mesh(plan, self.device, self.timeout), build_recompute(self.config))

    def _cache(self, placed: Placed, experiment: Experiment) -> None:
        mesh, plan, model = placed.mesh, placed.mesh.plan, placed.model
        if not self.config.DATALOADER.CACHE_IMAGES or model.config.image.tower is None:
            return
        if max(plan.shard, plan.grid, plan.pipeline) > 1:
            logger.info("No rank holds the whole image tower, so images are not cached.")
        elif can_cache(model):
            # A variable rather than a key, so that no config file can write outside its output folder.
            place = Path(os.environ.get("UNIPERCEIVER_CACHE") or self.folder / "cache").expanduser()
            cache_images(
                model, experiment.jobs, place, compute_dtype(self.config.SOLVER.PRECISION, mesh.device), mesh.data
            )

    def _save_model(self, placed: Placed, experiment: Experiment, path: Path) -> None:
        model, start, base = placed.model, self.config.MODEL.WEIGHTS, None
        if self.config.MODEL.TRAIN_ONLY and start is not None and not is_published_file(start):
            base = storage.find_folder(start)
            with torch.device("meta"):
                inherited = UniPerceiver(storage.read_config(base)).state_dict().keys()
            base = base if inherited <= placed.shapes.keys() else None

        def write() -> None:
            with atomic_folder(path) as temporary:
                storage.write(temporary, stored, base)
                experiment.processor.save_pretrained(temporary)

        with evaluating(model):
            vocabularies = placed.call(model.vocabularies.current)
        with TemporaryDirectory(prefix=".gathering", dir=self.folder, ignore_cleanup_errors=True) as scratch:
            stored = storage.Stored(model.config, placed.gather(Path(scratch)), vocabularies)
            on_first(placed.mesh.world, write)


def _identity(blueprint: Blueprint) -> str:
    model, processor, jobs = blueprint.experiment
    digest = hashlib.blake2b(processor.tokenizer.backend.to_str().encode(), digest_size=16)
    digest.update(repr([job.task.card.labels for job in jobs if job.task.card.class_prompts]).encode())
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            digest.update(blueprint.weights(name).float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _describe(placed: Placed, experiment: Experiment, dtype: torch.dtype) -> None:
    total, learning = (
        sum(placed.shapes[name].numel() for name in names) for names in (placed.shapes, placed.trainable)
    )
    mesh, precision = placed.mesh, str(dtype).removeprefix("torch.")
    logger.info(
        "Training %.2fM of %.2fM parameters on %s in %s, with %d tokens.",
        learning / 1e6,
        total / 1e6,
        mesh.device,
        precision,
        len(experiment.processor.tokenizer),
    )
    if mesh.size > 1:
        stored = sum(part.value.numel() for part in placed.parts.values()) / 1e6
        logger.info(
            "Of %d ranks, %d share out each batch. The first stores %.2fM parameters.",
            mesh.size,
            comm.size(mesh.data),
            stored,
        )
    for job in experiment.jobs:
        logger.info(
            "  %s (%s): %d training samples, %d to score", job.name, job.task.card.kind, len(job.train), len(job.test)
        )
