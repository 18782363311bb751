"""A run from its config to its folder: what `uniperceiver train` does."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path

import torch
from yacs.config import CfgNode

from uniperceiver.checkpoint.resume import list_checkpoints
from uniperceiver.config.build import Experiment, build_experiment, build_schedule
from uniperceiver.config.build_model import changed_keys, is_published_file
from uniperceiver.config.load import changes_between, dump_config, load_config
from uniperceiver.engine.evaluator import check_files, evaluate_jobs, report_changes
from uniperceiver.engine.guards import exclusive
from uniperceiver.engine.image_cache import cache_images, can_cache
from uniperceiver.engine.parameters import trainable
from uniperceiver.engine.solver import compute_dtype
from uniperceiver.engine.trainer import Trainer
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_file, atomic_folder, recover_folder
from uniperceiver.model import storage
from uniperceiver.tasks import TASK_TYPES, Caption, MaskedWords, Task

Scores = dict[str, dict[str, float]]

# What a checkpoint's tensors mean depends on these, except for the few after them.
_FIXED_ON_RESUME = ("MODEL.", "MOE.", "PROMPT.", "TOKENIZER.", "SOLVER.OPTIMIZER", "SEED")
_FREE_ON_RESUME = ("MODEL.DEVICE", "MODEL.DROP", "MODEL.WEIGHTS", "MOE.BALANCE_LOSS", "MOE.NOISE", "TOKENIZER.BPE")

_HEADING = "# The resolved config of this run."

logger = logging.getLogger(__name__)


def train(
    config: CfgNode, *, resume: bool = False, eval_only: bool = False, task_types: Mapping[str, type[Task]] = TASK_TYPES
) -> Scores:
    """Train and evaluate as `config` says, into its `OUTPUT_DIR`. Returns each task's final metrics."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("Training on several processes is not supported yet. Run it without torchrun.")
    folder = Path(config.OUTPUT_DIR).expanduser()
    with exclusive(folder):
        for name in ("model", "best"):
            recover_folder(folder / name)
        return (
            _evaluate(config, folder, resume, task_types) if eval_only else _train(config, folder, resume, task_types)
        )


def _train(config: CfgNode, folder: Path, resume: bool, task_types: Mapping[str, type[Task]]) -> Scores:
    _check_folder(config, folder, resume)
    schedule = build_schedule(config)
    experiment = build_experiment(config, config.MODEL.WEIGHTS, training=True, task_types=task_types)
    model, jobs = experiment.model, experiment.jobs
    if not any(job.train for job in jobs):
        raise InputError("Every task has WEIGHT 0, so there is nothing to train. --eval-only scores them.")
    check_files(jobs)
    workers = config.DATALOADER.NUM_WORKERS
    trainer = Trainer(
        model,
        jobs,
        schedule,
        folder,
        seed=config.SEED,
        workers=min(8, os.cpu_count() or 1) * (model.device.type == "cuda") if workers is None else workers,
        max_bad_files=config.DATALOADER.MAX_BAD_FILES,
        save_best=lambda: _save_model(config, experiment, folder / "best"),
        identity=_identity(experiment),
    )
    _describe(experiment, trainer.solver.dtype)
    _cache(config, experiment, folder)
    watched, before = [job for job in jobs if not job.train], folder / "before"
    if watched and config.MODEL.WEIGHTS and not (resume and (before / "eval.json").exists()):
        evaluate_jobs(model, watched, before)
    if resume:
        trainer.resume()
    if trainer.step < schedule.max_iter or not (folder / "config.yaml").exists():
        _write_config(config, folder)
    trainer.train()
    for job in jobs:
        if model.config.vocabulary == "encoded" and isinstance(job.task, Caption | MaskedWords):
            model.vocabularies.get(job.task.card.route_name)  # Stored with the model, for a quick first prediction.
    _save_model(config, experiment, folder / "model")
    logger.info("Saved the model in %s.", folder / "model")
    scores = evaluate_jobs(model, jobs, folder)
    if (before / "eval.json").exists():
        report_changes(watched, json.loads((before / "eval.json").read_text(encoding="utf-8")), scores)
    return scores


def _evaluate(config: CfgNode, folder: Path, resume: bool, task_types: Mapping[str, type[Task]]) -> Scores:
    own, weights = folder / "model", config.MODEL.WEIGHTS
    if own.exists() and (resume or weights is None):
        weights = str(own)
    if weights is None and (_has_run(folder) or not (config.MODEL.INIT.IMAGE or config.MODEL.INIT.TEXT)):
        raise InputError(f"--eval-only needs MODEL.WEIGHTS, or a finished run in {folder}.")
    experiment = build_experiment(config, weights, training=False, task_types=task_types)
    check_files(experiment.jobs)
    _cache(config, experiment, folder)
    # A run's eval.json always describes that run's own model.
    is_own = weights is not None and Path(weights).expanduser().resolve() in (own.resolve(), folder.resolve())
    is_own = is_own and not changed_keys(storage.read_config(own), experiment.model.config)
    results = folder / "eval_only" if _has_run(folder) and not is_own else folder
    if not _has_run(folder):
        _write_config(config, folder)
    return evaluate_jobs(experiment.model, experiment.jobs, results)


def _has_run(folder: Path) -> bool:
    return (folder / "model").exists() or (folder / "best").exists() or bool(list_checkpoints(folder / "checkpoints"))


def _check_folder(config: CfgNode, folder: Path, resume: bool) -> None:
    if (folder / storage.CONFIG).exists():
        raise InputError(f"{folder} is a model folder. Set another OUTPUT_DIR.")
    if not _has_run(folder):
        return
    if not resume:
        raise InputError(f"{folder} already holds a run. Add --resume to go on with it, or set another OUTPUT_DIR.")
    if (folder / "model").exists() and not list_checkpoints(folder / "checkpoints"):
        raise InputError(f"{folder} holds a finished model and no checkpoint to resume from. Set another OUTPUT_DIR.")
    if not (folder / "config.yaml").exists():
        return
    changes = changes_between(load_config(folder / "config.yaml"), config)
    lines = {name: f"{name}: {old} -> {new}" for name, (old, new) in changes.items()}
    fixed = [
        line
        for name, line in lines.items()
        if name.startswith(_FIXED_ON_RESUME) and not name.startswith(_FREE_ON_RESUME)
    ]
    if fixed:
        raise InputError(
            f"The run in {folder} cannot be resumed with these changes: {'; '.join(fixed)}. "
            "Undo them, or set another OUTPUT_DIR."
        )
    if lines:
        logger.warning("The config has changed since the run was last started: %s.", "; ".join(lines.values()))


def _write_config(config: CfgNode, folder: Path) -> None:
    path = folder / "config.yaml"
    if path.exists() and not path.read_bytes().startswith(_HEADING.encode()):
        kept = next(each for n in count(1) if not (each := folder / f"config.original{n}.yaml").exists())
        shutil.copyfile(path, kept)
        logger.warning("%s gives way to the resolved config. Yours is now %s.", path, kept)
    with atomic_file(path) as temporary:
        temporary.write_text(f"{_HEADING}\n{dump_config(config)}", encoding="utf-8")


def _identity(experiment: Experiment) -> str:
    model, processor, jobs = experiment
    digest = hashlib.blake2b(processor.tokenizer.backend.to_str().encode(), digest_size=16)
    digest.update(repr([job.task.card.labels for job in jobs if job.task.card.class_prompts]).encode())
    for parameter in model.parameters():
        if not parameter.requires_grad:
            digest.update(parameter.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _describe(experiment: Experiment, dtype: torch.dtype) -> None:
    model, processor, jobs = experiment
    total, learning = (
        sum(each.numel() for each in group) / 1e6 for group in (model.parameters(), trainable(model).values())
    )
    precision = str(dtype).removeprefix("torch.")
    logger.info(
        "Training %.2fM of %.2fM parameters on %s in %s, with %d tokens.",
        learning,
        total,
        model.device,
        precision,
        len(processor.tokenizer),
    )
    for job in jobs:
        logger.info(
            "  %s (%s): %d training samples, %d to score", job.name, job.task.card.kind, len(job.train), len(job.test)
        )


def _cache(config: CfgNode, experiment: Experiment, folder: Path) -> None:
    model = experiment.model
    if config.DATALOADER.CACHE_IMAGES and can_cache(model):
        # A variable rather than a key, so that no config file can write outside its output folder.
        place = Path(os.environ.get("UNIPERCEIVER_CACHE") or folder / "cache").expanduser()
        cache_images(model, experiment.jobs, place, compute_dtype(config.SOLVER.PRECISION, model.device))


def _save_model(config: CfgNode, experiment: Experiment, path: Path) -> None:
    model, weights, base = experiment.model, config.MODEL.WEIGHTS, None
    if config.MODEL.TRAIN_ONLY and weights is not None and not is_published_file(weights):
        base = storage.find_folder(weights)
        with torch.device("meta"):
            inherited = type(model)(storage.read_config(base)).state_dict().keys()
        base = base if inherited <= model.state_dict().keys() else None
    with atomic_folder(path) as temporary:
        model.save_pretrained(temporary, base=base)
        experiment.processor.save_pretrained(temporary)
