"""The one training loop."""

import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

from uniperceiver import comm
from uniperceiver.data.sampling import plans
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_folder
from uniperceiver.inference.evaluator import Evaluator
from uniperceiver.loading import storage
from uniperceiver.loading.locating import lineage
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import evaluating
from uniperceiver.parallel import ShardedModel, on_first
from uniperceiver.progress import ProgressBar
from uniperceiver.tasks import Cache, TaskData
from uniperceiver.training.guards import Interrupted, deferred_signals
from uniperceiver.training.loader import Loaded, load_steps, watching_workers
from uniperceiver.training.logs import GateLog, MetricsLog
from uniperceiver.training.pipeline import Pipeline
from uniperceiver.training.precision import allowing_tf32
from uniperceiver.training.resume import CheckpointWriter, load_checkpoint
from uniperceiver.training.solver import Solver, SolverConfig, steps_per_epoch
from uniperceiver.training.step import train_step
from uniperceiver.training.tally import Progress, Tally, check_not_diverged, warn_of_unreached_weights
from uniperceiver.training.validation import record_validation, validate

SCRATCH = ".gathering"
"""The folder in which the tensors that are split over ranks are put together."""

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Trainer:
    """Trains a model on tasks, on every rank under any layout, writing the log and the checkpoints into `folder`.

    It writes `best/` whenever validation has a new best, and training ends with those weights.
    """

    sharded: ShardedModel
    data: Sequence[TaskData]
    config: SolverConfig
    folder: Path
    processor: UniPerceiverProcessor
    base: Path | None = None
    """A model folder that saved models refer to for the weights that have not changed."""
    seed: int = 0
    workers: int = 0
    max_bad_files: int = 0
    cache: Cache = field(default_factory=Cache)
    identity: str = ""
    """Stands for everything that a checkpoint assumes and does not store, such as the tokenizer."""

    def __post_init__(self) -> None:
        sharded, tasks, config, folder = self.sharded, self.data, self.config, self.folder
        self.model, self.mesh, self.tasks = sharded.model, sharded.mesh, {data.name: data for data in tasks}
        self.evaluator = Evaluator(sharded, self.cache)
        self.validates = config.eval_period > 0 and any(data.val for data in tasks)
        self.solver, self.step = Solver(sharded, config), 0
        self.model_step = 0
        """The step whose weights `train` left in the model."""
        self.tally = Tally({data.name: data.loss_weight for data in tasks}, self.mesh.world)
        self.gate_log = GateLog(sharded, (data.task for data in tasks if data.train))
        self.pipeline = Pipeline(sharded) if self.mesh.plan.pipeline > 1 else None
        own_group = comm.split_world(lambda _: 0, self.mesh.timeout)
        self.writer = CheckpointWriter(folder / "checkpoints", own_group, background=config.checkpoint_in_background)

    @property
    def progress(self) -> Progress:
        return self.tally.progress

    def resume(self) -> None:
        """Go on from the newest whole checkpoint, if there is one."""
        checkpoint = load_checkpoint(self.folder / "checkpoints", self.mesh.world)
        if checkpoint is None:
            return
        if checkpoint.values["identity"] != self.identity:
            raise InputError(
                f"The tokenizer, labels or frozen weights are not those that {self.folder} was trained with, so its "
                "data or starting model must have changed. Put them back, or give a new run one of its checkpoints as "
                "MODEL.WEIGHTS."
            )
        if checkpoint.step > self.config.max_iter:
            raise InputError(f"{self.folder} is already at step {checkpoint.step}, beyond SOLVER.MAX_ITER or EPOCHS.")
        self.solver.restore(checkpoint.tensors, checkpoint.values["solver"])
        self.step, self.tally.progress = checkpoint.step, Progress(**checkpoint.values["progress"])
        logger.info("Resuming from step %d.", self.step)

    @property
    def is_done(self) -> bool:
        return self.step >= self.config.max_iter or 0 < self.config.patience <= self.progress.validations_without_gain

    def train(self) -> None:
        """Take the remaining steps. The model ends in evaluation mode, with the weights that are to be kept."""
        config, progress = self.config, self.progress
        if self.step == 0 and config.validate_start:
            progress.start_scores = {name.replace("val", "start", 1): x for name, x in self._validate().items()}
        if not self.is_done:
            self.model.train()
            self._take_steps()
        self.model.eval()
        self.solver.keep_average()
        self.model_step = self.step
        keeps_best = config.patience or not progress.keeps_last
        if keeps_best and progress.best_step is not None and progress.best_step != self.step:
            self.solver.set_weights(storage.read(lineage(self.folder / "best")).weights)
            self.model_step = progress.best_step
        else:
            check_not_diverged(self.solver, progress, self.step)

    def _take_steps(self) -> None:
        config, tasks = self.config, [data for data in self.data if data.train]
        pools = [data.pool for data in tasks]
        remaining = plans(pools, config.tasks_per_step, self.seed, self.step, config.max_iter)
        began, undrawn = time.monotonic() - self.progress.seconds, {data.name for data in tasks}
        is_first, images = self.mesh.rank == 0, self.cache.images
        with (
            closing(MetricsLog(self.folder, self.step)) if is_first else nullcontext() as log,
            closing(
                load_steps(tasks, remaining, self.seed, self.workers, self.mesh.data, images, self.mesh.device)
            ) as steps,
            ProgressBar("Training", config.max_iter, done=self.step, hidden=not is_first) as bar,
            deferred_signals() as signals,
            watching_workers(),
            closing(self.writer),
        ):
            for loaded in steps:
                for file, reason in loaded.unreadable.values():
                    self.note_bad_file(file, reason)
                self.take_step(loaded)
                bar.update()
                self.progress.seconds = time.monotonic() - began
                if undrawn and not (undrawn := undrawn - loaded.batches.keys()):
                    warn_of_unreached_weights(self.solver)
                (signal,) = comm.all_reduce_max([max(signals, default=0)], self.mesh.world)
                try:
                    scores = self._validate() if self.validates and self._due(config.eval_period) else {}
                except InputError:  # A bad validation file must not cost the steps since the last checkpoint.
                    self._save(log)
                    raise
                if scores or self._due(config.log_period):
                    self._log(log, bar, scores)
                # The run will end with the weights in `best/`, so a resume must know which step they are of.
                is_kept = self.progress.best_step == self.step
                if signal or is_kept or self.is_done or self._due(config.checkpoint_period):
                    self._save(log)
                if signal:
                    raise Interrupted(f"Stopped and saved at step {self.step}. Add --resume to go on.", signal)
                if self.is_done:
                    break
        if self.step < config.max_iter:
            logger.info(
                "Stopping at step %d: %d validations brought no gain (SOLVER.PATIENCE).", self.step, config.patience
            )

    def _due(self, period: int) -> bool:
        return self.step == self.config.max_iter or (period > 0 and self.step % period == 0)

    def take_step(self, loaded: Loaded) -> None:
        self.step = step = loaded.plan.step
        batches = {name: self.cache.apply(batch) for name, batch in loaded.batches.items()}
        with allowing_tf32(self.config.tf32):
            result = train_step(
                self.sharded, self.solver, self.tasks, batches, step, seed=self.seed, pipeline=self.pipeline
            )
        self.tally.add(step, result)

    def note_bad_file(self, file: str, reason: str) -> None:
        if file not in self.progress.bad_files:
            self.progress.bad_files.append(file)
            logger.warning("Skipping a sample. %s", reason)
        if len(self.progress.bad_files) > self.max_bad_files or self._mostly_bad():
            raise InputError(
                f"{len(self.progress.bad_files)} files were unreadable, the last being {self.progress.bad_files[-1]}. "
                "`uniperceiver check-data` lists them; DATALOADER.MAX_BAD_FILES sets how many may be skipped."
            )

    def _mostly_bad(self) -> bool:
        """A small set can be all but unreadable and still stay under the limit."""
        bad, limit = set(self.progress.bad_files), 2 * self.max_bad_files
        small = [data.train for data in self.data if 0 < len(data.train) <= limit]
        return any(2 * sum(str(record.file) in bad for record in records) > len(records) for records in small)

    def _validate(self) -> dict[str, float]:
        with self.solver.averaged():
            scores = validate(self.evaluator, self.data, self.step, self.solver.dtype, self.config.best_by)
            if record_validation(self.progress, self.data, self.step, scores, self.config):
                self.save_model(self.folder / "best")
        self.evaluator.forget(but=(self.step, self.progress.best_step))
        return {f"val/{name}/{metric}": value for name in scores for metric, value in scores[name].items()}

    def _log(self, log: MetricsLog | None, bar: ProgressBar, scores: dict[str, float]) -> None:
        self.tally.read()
        config, stored = self.config, sum(part.value.numel() for part in self.sharded.parts.values())
        epoch = self.step / steps_per_epoch(self.data, config.tasks_per_step)
        values = self.tally.last | {"lr": config.learning_rate(self.step), "epoch": epoch, "local_parameters": stored}
        # Gates that start tied, as those of whole experts added to a dense model do, need time to come apart.
        gates = self.gate_log.values(warn=self.is_done or 4 * self.step >= config.max_iter)
        values |= self.tally.summary() | gates | scores | self.progress.start_scores
        self.progress.start_scores = {}
        if log is not None:
            log.write(self.step, values)
        losses = "  ".join(f"{name} {values[f'loss/{name}']:.3f}" for name in self.tasks if f"loss/{name}" in values)
        where = f"step {self.step}/{config.max_iter}  epoch {epoch:.2f}"
        bar.report(f"{where}  lr {values['lr']:.2e}  loss: {losses or 'not finite'}")

    def _save(self, log: MetricsLog | None) -> None:
        self.tally.read()
        if log is not None:
            log.sync()
        parts, solver = self.solver.state()
        values = {"solver": solver, "progress": asdict(self.progress), "identity": self.identity}
        self.writer.save(self.step, parts, values)

    def save_model(self, path: Path) -> None:
        """As a model folder."""

        def write(stored: storage.Stored) -> None:
            with atomic_folder(path) as temporary:
                storage.write(temporary, stored, self.base)
                self.processor.save_pretrained(temporary)

        with evaluating(self.model):
            vocabularies = self.sharded.call(self.model.vocabularies.current)
        scratch, world = path.with_name(SCRATCH), self.mesh.world
        on_first(world, lambda: scratch.mkdir(exist_ok=True))
        try:  # Nothing may keep the weights, since a file that is still mapped cannot be removed on NFS or Windows.
            on_first(world, write, storage.Stored(self.model.config, self.sharded.gather(scratch), vocabularies))
        finally:
            if self.mesh.rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
