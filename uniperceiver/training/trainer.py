"""The one training loop."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from uniperceiver import comm
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.errors import InputError
from uniperceiver.inference.evaluator import evaluate_sharded
from uniperceiver.metrics.report import format_scores
from uniperceiver.parallel import ShardedModel
from uniperceiver.tasks.task_data import TaskData
from uniperceiver.tasks.visuals import ImageCache
from uniperceiver.training.guards import Interrupted, deferred_signals
from uniperceiver.training.loader import Loaded, load_steps, watching_workers
from uniperceiver.training.logs import MetricsLog
from uniperceiver.training.pipeline import Pipeline
from uniperceiver.training.precision import autocast
from uniperceiver.training.resume import CheckpointWriter, load_checkpoint
from uniperceiver.training.saving import ModelSaver
from uniperceiver.training.solver import Solver, SolverConfig
from uniperceiver.training.step import train_step
from uniperceiver.training.tally import Progress, Tally

logger = logging.getLogger(__name__)


class Trainer:
    """Trains a model on tasks, on every rank under any layout, writing the log and the checkpoints into `folder`.

    Args:
        saver: writes `best/` whenever validation has a new best.
        identity: stands for everything that a checkpoint assumes and does not store, such as the tokenizer.
    """

    def __init__(
        self,
        sharded: ShardedModel,
        tasks: Sequence[TaskData],
        config: SolverConfig,
        folder: Path,
        *,
        seed: int = 0,
        workers: int = 0,
        max_bad_files: int = 0,
        cache: ImageCache | None = None,
        saver: ModelSaver | None = None,
        identity: str = "",
    ) -> None:
        self.sharded, self.model, self.mesh = sharded, sharded.model, sharded.mesh
        self.tasks, self.config, self.folder = {data.name: data for data in tasks}, config, folder
        self.seed, self.workers, self.max_bad_files = seed, workers, max_bad_files
        self.cache, self.saver, self.identity = cache, saver, identity
        self.solver, self.step = Solver(sharded, config), 0
        self.tally = Tally({data.name: data.loss_weight for data in tasks}, self.mesh.world)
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
                "data or starting model must have changed. Put them back, or start a new run from its weights."
            )
        if checkpoint.step > self.config.max_iter:
            raise InputError(f"{self.folder} is already at step {checkpoint.step}, beyond SOLVER.MAX_ITER.")
        self.solver.restore(checkpoint.tensors, checkpoint.values["solver"])
        self.step, self.tally.progress = checkpoint.step, Progress(**checkpoint.values["progress"])
        logger.info("Resuming from step %d.", self.step)

    def train(self) -> None:
        """Take the remaining steps. The model ends in evaluation mode, with the averaged weights if there are any."""
        config, tasks = self.config, [data for data in self.tasks.values() if data.train]
        pools = [Pool(data.name, len(data.train), data.batch_size, data.weight) for data in tasks]
        remaining = plans(pools, config.tasks_per_step, self.seed, self.step, config.max_iter)
        began = time.monotonic() - self.progress.seconds
        self.model.train()
        is_first = self.mesh.rank == 0
        with (
            closing(MetricsLog(self.folder, self.step)) if is_first else nullcontext() as log,
            closing(load_steps(tasks, remaining, self.seed, self.workers, self.mesh.data, self.cache)) as steps,
            tqdm(
                total=config.max_iter,
                initial=self.step,
                unit="step",
                smoothing=0.02,
                disable=None if is_first else True,
            ) as bar,
            deferred_signals() as signals,
            watching_workers(),
            closing(self.writer),
        ):
            for loaded in steps:
                self._note_bad_files(loaded)
                self.take_step(loaded)
                self.progress.seconds = time.monotonic() - began
                bar.update()
                (signal,) = comm.all_reduce_max([max(signals, default=0)], self.mesh.world)
                try:
                    scores = self._validate() if config.eval_period and self._due(config.eval_period) else {}
                except InputError:  # A bad validation file must not cost the steps since the last checkpoint.
                    self._save(log)
                    raise
                if scores or self._due(config.log_period):
                    self._log(log, bar, scores)
                if signal or self._due(config.checkpoint_period):
                    self._save(log)
                if signal:
                    raise Interrupted(f"Stopped and saved at step {self.step}. Add --resume to go on.", signal)
        self.solver.keep_average()
        self.model.eval()

    def _due(self, period: int) -> bool:
        return self.step == self.config.max_iter or (period > 0 and self.step % period == 0)

    def take_step(self, loaded: Loaded) -> None:
        self.step = step = loaded.plan.step
        result = train_step(
            self.sharded, self.solver, self.tasks, loaded.batches, step, seed=self.seed, pipeline=self.pipeline
        )
        self.tally.add(step, result)

    def _note_bad_files(self, loaded: Loaded) -> None:
        for file, reason in loaded.unreadable.values():
            if file not in self.progress.bad_files:
                self.progress.bad_files.append(file)
                logger.warning("Skipping a sample. %s", reason)
        if len(self.progress.bad_files) > self.max_bad_files or (loaded.unreadable and self._mostly_bad()):
            raise InputError(
                f"{len(self.progress.bad_files)} files were unreadable, the last being {self.progress.bad_files[-1]}. "
                "`uniperceiver check-data` lists them; DATALOADER.MAX_BAD_FILES sets how many may be skipped."
            )

    def _mostly_bad(self) -> bool:
        """A small set can be all but unreadable and still stay under the limit."""
        bad, limit = set(self.progress.bad_files), 2 * self.max_bad_files
        small = [data.train for data in self.tasks.values() if 0 < len(data.train) <= limit]
        return any(2 * sum(str(record.file) in bad for record in records) > len(records) for records in small)

    def _validate(self) -> dict[str, float]:
        tasks = [data for data in self.tasks.values() if data.val]
        with self.solver.averaged():
            with autocast(self.mesh.device, self.solver.dtype):
                scores = {
                    data.name: evaluate_sharded(self.sharded, data.task, data.val, self.cache).metrics for data in tasks
                }
            logger.info("Validation at step %d\n%s", self.step, format_scores(scores))
            judged = [scores[data.name][data.task.main_metric] for data in tasks if data.train]
            if judged and (self.progress.best_score is None or fmean(judged) > self.progress.best_score):
                self.progress.best_score = fmean(judged)
                if self.saver is not None:
                    self.saver.save(self.folder / "best")
        return {f"val/{name}/{metric}": value for name in scores for metric, value in scores[name].items()}

    def _log(self, log: MetricsLog | None, bar: tqdm, scores: dict[str, float]) -> None:
        self.tally.read()
        stored = sum(part.value.numel() for part in self.sharded.parts.values())
        values = self.tally.last | {"lr": self.config.learning_rate(self.step), "local_parameters": stored}
        values |= self.tally.summary() | scores
        if log is not None:
            log.write(self.step, values)
        if not bar.disable:
            bar.set_postfix_str(f"loss {values['loss']:.3f}", refresh=False)
            return
        left = tqdm.format_interval(self.progress.seconds / self.step * (self.config.max_iter - self.step))
        logger.info("step %d/%d  loss %.3f  %s left", self.step, self.config.max_iter, values["loss"], left)

    def _save(self, log: MetricsLog | None) -> None:
        self.tally.read()
        if log is not None:
            log.sync()
        parts, solver = self.solver.state()
        self.writer.save(
            self.step, parts, {"solver": solver, "progress": asdict(self.progress), "identity": self.identity}
        )
