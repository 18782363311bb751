"""What a run says of itself: before it trains, when it is done, and in its model's card."""

import logging
from collections.abc import Iterator, Sequence

import torch

from uniperceiver import comm
from uniperceiver.config.load import Config, dump_config
from uniperceiver.fields.schema import describe
from uniperceiver.inference.evaluator import Scores
from uniperceiver.loading import model_card
from uniperceiver.metrics.report import headline
from uniperceiver.parallel import ShardedModel
from uniperceiver.run.folder import is_edited, remember
from uniperceiver.tasks import Fields, Task, TaskData
from uniperceiver.tasks.fields import BLANK
from uniperceiver.training.trainer import Trainer

logger = logging.getLogger(__name__)


def describe_run(sharded: ShardedModel, tasks: Sequence[TaskData], dtype: torch.dtype) -> None:
    mesh, sizes = sharded.mesh, {name: shape.numel() / 1e6 for name, shape in sharded.shapes.items()}
    lines = [
        f"Training {sum(sizes[name] for name in sharded.trainable):.2f}M of {sum(sizes.values()):.2f}M parameters on "
        f"{mesh.device} in {str(dtype).removeprefix('torch.')}, with {len(tasks[0].task.tokenizer)} tokens."
    ]
    if mesh.size > 1:
        stored = sum(part.value.numel() for part in sharded.parts.values())
        lines.append(
            f"Of {mesh.size} ranks, {comm.size(mesh.data)} share out each batch. "
            f"The first stores {stored / 1e6:.2f}M parameters."
        )
    for data in tasks:
        blanks = sum(record.origin == BLANK for record in data.train) if isinstance(data.task, Fields) else 0
        added = f" and {blanks} drawn blank pages" * bool(blanks)
        counts = f"{len(data.train) - blanks} training samples{added}, {len(data.test)} to score"
        lines += [f"  {data.name} ({data.task.card.kind}): {counts}", *(f"    {x}" for x in _settings(data.task))]
    logger.info("%s", "\n".join(lines))


def _settings(task: Task) -> Iterator[str]:
    """What follows from the data, for a task that a chat model is taught."""
    card, side = task.card, task.config.image.size
    if isinstance(task, Fields):
        yield f"fields: {describe(task.schema, task.schema, types=True)}"
    if task.config.chat and task.replies_in_words:
        yield f"prompt: {card.prompt!r}"
        tiles = f"{'' if card.enlarge else 'up to '}{card.resolution} pixels, in tiles of {side}"
        yield f"pictures: {tiles if card.resolution > side else f'one view of {side} pixels'}"
        taught = f"; the longest in the data has {card.decoding.taught_tokens}" * bool(card.decoding.taught_tokens)
        yield f"replies: at most {card.decoding.max_tokens} tokens{taught}"


def report_best(trainer: Trainer) -> None:
    """Which step `model/` holds, and how it compares with the last."""
    progress, model = trainer.progress, trainer.folder / "model"

    def main_scores(scores: Scores) -> str:
        metrics = {name: data.task.main_metric for name, data in trainer.tasks.items() if data.train and name in scores}
        if trainer.config.best_by == "loss":
            return ", ".join(f"{name} loss {scores[name]['loss']:.3f}" for name in metrics)
        return ", ".join(f"{name} {metric} {scores[name].get(metric) or 0:.1f}" for name, metric in metrics.items())

    if trainer.model_step == trainer.step:
        logger.info("Saved the model in %s.", model)
        return
    is_fitted = any(data.train and data.task.card.fitted for data in trainer.tasks.values())
    first = "the fitted classes, without trained experts," if is_fitted else "the starting model"
    kept = f"the model of step {progress.best_step}" if progress.best_step else first
    last, top = main_scores(progress.last_scores), main_scores(progress.best_scores)
    logger.info("Saved %s in %s, since it validated best: %s. The last step had %s.", kept, model, top, last)


def report_changes(tasks: Sequence[TaskData], before: Scores, after: Scores) -> None:
    """How training moved the tasks that were scored before it."""
    for data in (data for data in tasks if data.name in before and data.task.main_metric in after.get(data.name, {})):
        metric = data.task.main_metric
        old, new = before[data.name].get(metric) or 0, after[data.name][metric]
        name = data.name if data.train else f"{data.name}, not trained"
        doubt = " On so few, much of that may be chance." * (len(data.test) < 50)
        logger.info(
            "%s: %s went from %.1f to %.1f (%+.1f) on %d records.%s",
            *(name, metric, old, new, new - old, len(data.test), doubt),
        )
        if data.train and not new > old:
            rate = "" if data.by_folds else ", or another SOLVER.BASE_LR,"
            logger.warning("Training did not help %s. More or cleaner data%s may do better.", data.name, rate)


def write_card(config: Config, trainer: Trainer, scores: Scores) -> None:
    """The README of `model/`, with the final scores."""
    folder, readme = trainer.folder, "model/README.md"
    if is_edited(folder, readme):
        logger.warning("%s may have been edited, so it is left as it is. Check its scores.", folder / readme)
        return
    sources = {name: keys.DATA or config.DATA or keys.TEST_DATA or keys.VAL_DATA for name, keys in config.TASKS.items()}
    model_card.write_model_card(
        folder / "model",
        trainer.model.config,
        parameters=sum(shape.numel() for shape in trainer.sharded.shapes.values()),
        run_config=dump_config(config),
        data={
            name: model_card.TaskData(sources[name], len(data.train), len(data.test))
            for name, data in trainer.tasks.items()
        },
        scores={name: headline(each) for name, each in scores.items()},
    )
    remember(folder, readme)
