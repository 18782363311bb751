"""The one training loop."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from uniperceiver import comm
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.errors import InputError
from uniperceiver.inference.evaluator import evaluate_placed
from uniperceiver.metrics.report import format_scores
from uniperceiver.parallel import Placed
from uniperceiver.tasks.task_data import Job
from uniperceiver.training.guards import Interrupted, deferred_signals
from uniperceiver.training.loader import Loaded, load_steps, watching_workers
from uniperceiver.training.logs import MetricsLog
from uniperceiver.training.precision import autocast
from uniperceiver.training.resume import CheckpointWriter, load_checkpoint
from uniperceiver.training.solver import Schedule, Solver
from uniperceiver.training.step import Recipe, add_gradients, normalized
from uniperceiver.training.tally import Progress, Tally

logger = logging.getLogger(__name__)


class Trainer:
    """Trains a model on jobs, on every rank under any layout, writing the log and the checkpoints into `folder`.

    Args:
        save_best: called, with the averaged weights in the model, whenever validation has a new best.
        identity: stands for everything that a checkpoint assumes and does not store, such as the tokenizer.
    """

    def __init__(
        self,
        placed: Placed,
        jobs: Sequence[Job],
        schedule: Schedule,
        folder: Path,
        *,
        seed: int = 0,
        workers: int = 0,
        max_bad_files: int = 0,
        save_best: Callable[[], None] | None = None,
        identity: str = "",
    ) -> None:
        self.placed, self.model, self.mesh = placed, placed.model, placed.mesh
        self.jobs, self.schedule, self.folder = {job.name: job for job in jobs}, schedule, folder
        self.seed, self.workers, self.max_bad_files = seed, workers, max_bad_files
        self.save_best, self.identity = save_best, identity
        self.solver, self.step = Solver(placed, schedule), 0
        self.tally = Tally({job.name: job.loss_weight for job in jobs}, self.mesh.world)
        self.recipe = Recipe(
            schedule.accumulate, schedule.negatives, schedule.balance_loss, schedule.z_loss, self.solver.dtype
        )
        own_group = comm.split_world(lambda _: 0, self.mesh.timeout)
        self.writer = CheckpointWriter(folder / "checkpoints", own_group, background=schedule.checkpoint_in_background)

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
        if checkpoint.step > self.schedule.max_iter:
            raise InputError(f"{self.folder} is already at step {checkpoint.step}, beyond SOLVER.MAX_ITER.")
        self.solver.restore(checkpoint.tensors, checkpoint.values["solver"])
        self.step, self.tally.progress = checkpoint.step, Progress(**checkpoint.values["progress"])
        logger.info("Resuming from step %d.", self.step)

    def train(self) -> None:
        """Take the remaining steps. The model ends in evaluation mode, with the averaged weights if there are any."""
        schedule, jobs = self.schedule, [job for job in self.jobs.values() if job.train]
        pools = [Pool(job.name, len(job.train), job.batch_size, job.weight) for job in jobs]
        remaining = plans(pools, schedule.tasks_per_step, self.seed, self.step, schedule.max_iter)
        began = time.monotonic() - self.progress.seconds
        self.model.train()
        is_first = self.mesh.rank == 0
        with (
            closing(MetricsLog(self.folder, self.step)) if is_first else nullcontext() as log,
            closing(load_steps(jobs, remaining, self.seed, self.workers, self.mesh.data)) as steps,
            tqdm(
                total=schedule.max_iter,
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
                (signal,) = comm.largest([max(signals, default=0)], self.mesh.world)
                try:
                    scores = self._validate() if schedule.eval_period and self._due(schedule.eval_period) else {}
                except InputError:  # A bad validation file must not cost the steps since the last checkpoint.
                    self._save(log)
                    raise
                if scores or self._due(schedule.log_period):
                    self._log(log, bar, scores)
                if signal or self._due(schedule.checkpoint_period):
                    self._save(log)
                if signal:
                    raise Interrupted(f"Stopped and saved at step {self.step}. Add --resume to go on.", signal)
        self.solver.keep_average()
        self.model.eval()

    def _due(self, period: int) -> bool:
        return self.step == self.schedule.max_iter or (period > 0 and self.step % period == 0)

    def take_step(self, loaded: Loaded) -> None:
        """One update. It reads nothing back from the device."""
        placed, solver, by_task = self.placed, self.solver, self.schedule.normalize_task_gradients
        self.step, loss_scale, outcomes = loaded.plan.step, solver.loss_scale.value, {}
        for name, batch in loaded.batches.items():
            job = self.jobs[name]
            factor = job.loss_weight * loss_scale
            with normalized(placed, factor) if by_task else nullcontext():
                outcomes[name] = add_gradients(
                    placed, job.task, batch, self.recipe, key=(self.seed, self.step), factor=factor
                )
        if not by_task:
            placed.sum_gradients()
        for layer, padding in solver.paddings.items():
            if needs := [outcome.loads[layer].need for outcome in outcomes.values() if layer in outcome.loads]:
                padding.step(*comm.largest([max(needs)], placed.mesh.data))  # One size, since a checkpoint keeps one.
        self.tally.add(self.step, outcomes, solver.update(self.step), loss_scale)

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
        small = [job.train for job in self.jobs.values() if 0 < len(job.train) <= limit]
        return any(2 * sum(str(record.file) in bad for record in records) > len(records) for records in small)

    def _validate(self) -> dict[str, float]:
        jobs = [job for job in self.jobs.values() if job.val]
        with self.solver.averaged():
            with autocast(self.mesh.device, self.solver.dtype):
                scores = {job.name: evaluate_placed(self.placed, job.task, job.val).metrics for job in jobs}
            logger.info("Validation at step %d\n%s", self.step, format_scores(scores))
            judged = [scores[job.name][job.task.main_metric] for job in jobs if job.train]
            if judged and (self.progress.best_score is None or fmean(judged) > self.progress.best_score):
                self.progress.best_score = fmean(judged)
                if self.save_best is not None:
                    self.save_best()
        return {f"val/{name}/{metric}": value for name in scores for metric, value in scores[name].items()}

    def _log(self, log: MetricsLog | None, bar: tqdm, scores: dict[str, float]) -> None:
        self.tally.read()
        stored = sum(part.value.numel() for part in self.placed.parts.values())
        values = self.tally.last | {"lr": self.schedule.learning_rate(self.step), "local_parameters": stored}
        values |= self.tally.summary() | scores
        if log is not None:
            log.write(self.step, values)
        if not bar.disable:
            bar.set_postfix_str(f"loss {values['loss']:.3f}", refresh=False)
            return
        left = tqdm.format_interval(self.progress.seconds / self.step * (self.schedule.max_iter - self.step))
        logger.info("step %d/%d  loss %.3f  %s left", self.step, self.schedule.max_iter, values["loss"], left)

    def _save(self, log: MetricsLog | None) -> None:
        self.tally.read()
        if log is not None:
            log.sync()
        parts, solver = self.solver.state()
        self.writer.save(
            self.step, parts, {"solver": solver, "progress": asdict(self.progress), "identity": self.identity}
        )
