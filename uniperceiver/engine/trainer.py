"""The one training loop."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from uniperceiver.checkpoint.resume import Checkpoint, load_checkpoint, save_checkpoint
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.engine.evaluator import evaluate
from uniperceiver.engine.gradients import add_gradients, normalized
from uniperceiver.engine.guards import Interrupted, deferred_signals
from uniperceiver.engine.jobs import Job
from uniperceiver.engine.loader import Loaded, load_steps, watching_workers
from uniperceiver.engine.logs import MetricsLog
from uniperceiver.engine.solver import Schedule, Solver, autocast
from uniperceiver.errors import InputError
from uniperceiver.metrics.report import format_scores
from uniperceiver.model import UniPerceiver

MOST_SKIPPED_IN_A_ROW = 10

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """What a run has counted so far. A checkpoint stores it."""

    seconds: float = 0.0
    best_score: float | None = None
    skipped_steps: int = 0
    skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    bad_files: list[str] = field(default_factory=list)
    recent_losses: dict[str, list[float]] = field(default_factory=dict)
    """Each task's, since the last logged step."""


class Trainer:
    """Trains a model on jobs, writing the log and the checkpoints into `folder`.

    Args:
        save_best: called, with the averaged weights in the model, whenever validation has a new best.
        identity: stands for everything that a checkpoint assumes and does not store, such as the tokenizer.
    """

    def __init__(
        self,
        model: UniPerceiver,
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
        self.model, self.jobs, self.schedule, self.folder = model, {job.name: job for job in jobs}, schedule, folder
        self.seed, self.workers, self.max_bad_files = seed, workers, max_bad_files
        self.save_best, self.identity = save_best, identity
        self.solver, self.progress, self.step = Solver(model, schedule), Progress(), 0

    def resume(self) -> None:
        """Go on from the newest whole checkpoint, if there is one."""
        checkpoint = load_checkpoint(self.folder / "checkpoints")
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
        self.step, self.progress = checkpoint.step, Progress(**checkpoint.values["progress"])
        logger.info("Resuming from step %d.", self.step)

    def train(self) -> None:
        """Take the remaining steps. The model ends in evaluation mode, with the averaged weights if there are any."""
        schedule, jobs = self.schedule, [job for job in self.jobs.values() if job.train]
        pools = [Pool(job.name, len(job.train), job.batch_size, job.weight) for job in jobs]
        remaining = plans(pools, schedule.tasks_per_step, self.seed, self.step, schedule.max_iter)
        began = time.monotonic() - self.progress.seconds
        self.model.train()
        with (
            closing(MetricsLog(self.folder, self.step)) as log,
            closing(load_steps(jobs, remaining, self.seed, self.workers)) as steps,
            tqdm(total=schedule.max_iter, initial=self.step, unit="step", smoothing=0.02, disable=None) as bar,
            deferred_signals() as signals,
            watching_workers(),
        ):
            for loaded in steps:
                self._note_bad_files(loaded)
                values = self._take_step(loaded)
                self.progress.seconds = time.monotonic() - began
                bar.update()
                try:
                    scores = self._validate() if schedule.eval_period and self._due(schedule.eval_period) else {}
                except InputError:  # A bad validation file must not cost the steps since the last checkpoint.
                    self._save()
                    raise
                if scores or self._due(schedule.log_period):
                    log.write(self.step, values | self._summary() | scores)
                    self._show(bar, values["loss"])
                if signals or self._due(schedule.checkpoint_period):
                    log.sync()
                    self._save()
                if signals:
                    raise Interrupted(f"Stopped and saved at step {self.step}. Add --resume to go on.", signals[0])
        self.solver.keep_average()
        self.model.eval()

    def _due(self, period: int) -> bool:
        return self.step == self.schedule.max_iter or (period > 0 and self.step % period == 0)

    def _take_step(self, loaded: Loaded) -> dict[str, float]:
        schedule, solver, progress = self.schedule, self.solver, self.progress
        self.step, loss_scale, losses = loaded.step, solver.scaler.get_scale(), {}
        for name, batch in loaded.batches.items():
            job = self.jobs[name]
            factor = job.loss_weight * loss_scale
            with normalized(solver.parameters.values(), factor) if schedule.normalize_task_gradients else nullcontext():
                losses[name] = add_gradients(
                    self.model,
                    job.task,
                    batch,
                    key=(self.seed, self.step),
                    microbatches=schedule.accumulate,
                    factor=factor,
                    balance=schedule.balance_loss,
                    dtype=solver.dtype,
                )
        norm = solver.update(self.step)
        values = {name: loss.item() for name, loss in losses.items()}
        if math.isfinite(norm):
            for name, value in values.items():
                progress.recent_losses.setdefault(name, []).append(value)
                progress.skipped_in_a_row.pop(name, None)
        else:
            self._note_skipped(values, overflow=loss_scale > 1)
        return {"loss": sum(self.jobs[name].loss_weight * value for name, value in values.items()), "grad_norm": norm}

    def _note_skipped(self, losses: dict[str, float], overflow: bool) -> None:
        self.progress.skipped_steps += 1
        broken = [name for name, value in losses.items() if not math.isfinite(value)]
        if overflow and not broken:  # The usual way in which fp16 training finds its loss scale.
            return
        counts = self.progress.skipped_in_a_row
        logger.warning("Skipped step %d: the gradient of %s is not finite.", self.step, ", ".join(broken or losses))
        for name in broken or losses:
            counts[name] = counts.get(name, 0) + 1
            if counts[name] >= MOST_SKIPPED_IN_A_ROW:
                raise InputError(
                    f"The task {name} gave no finite gradient in {counts[name]} steps running, up to step {self.step}. "
                    "Lower SOLVER.BASE_LR or set SOLVER.PRECISION fp32, then --resume."
                )

    def _note_bad_files(self, loaded: Loaded) -> None:
        for file, reason in loaded.bad_files.items():
            if file not in self.progress.bad_files:
                self.progress.bad_files.append(file)
                logger.warning("Skipping a sample. %s", reason)
        if len(self.progress.bad_files) > self.max_bad_files or (loaded.bad_files and self._mostly_bad()):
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
            with autocast(self.model.device, self.solver.dtype):
                scores = {job.name: evaluate(self.model, job.task, job.val).metrics for job in jobs}
            logger.info("Validation at step %d\n%s", self.step, format_scores(scores))
            judged = [scores[job.name][job.task.main_metric] for job in jobs if job.train]
            if judged and (self.progress.best_score is None or fmean(judged) > self.progress.best_score):
                self.progress.best_score = fmean(judged)
                if self.save_best is not None:
                    self.save_best()
        return {f"val/{name}/{metric}": value for name in scores for metric, value in scores[name].items()}

    def _summary(self) -> dict[str, float]:
        progress = self.progress
        losses = {f"loss/{name}": fmean(values) for name, values in progress.recent_losses.items()}
        progress.recent_losses.clear()
        return {
            "lr": self.schedule.learning_rate(self.step),
            **losses,
            "local_parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "skipped_steps": progress.skipped_steps,
            "bad_files": len(progress.bad_files),
            "seconds": round(progress.seconds, 2),
        }

    def _show(self, bar: tqdm, loss: float) -> None:
        if not bar.disable:
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            return
        left = self.progress.seconds / self.step * (self.schedule.max_iter - self.step)
        logger.info(
            "step %d/%d  loss %.3f  %s left", self.step, self.schedule.max_iter, loss, tqdm.format_interval(left)
        )

    def _save(self) -> None:
        tensors, solver = self.solver.state()
        values = {"solver": solver, "progress": asdict(self.progress), "identity": self.identity}
        save_checkpoint(self.folder / "checkpoints", Checkpoint(self.step, tensors, values))
