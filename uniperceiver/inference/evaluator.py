"""Scoring a model on records, and keeping what it predicted."""

import logging
import textwrap
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from PIL import Image, ImageDraw, ImageFont

from uniperceiver.data import Record
from uniperceiver.data.contents import Contents, read_digests
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_file, write_json
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.stills import load_still
from uniperceiver.inputs.transforms import fit_image
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.report import format_scores
from uniperceiver.model import TaskCard, evaluating
from uniperceiver.parallel import ShardedModel, on_first
from uniperceiver.tasks import Cache, Caption, Evaluation, Task, TaskData

Scores = dict[str, dict[str, float]]
"""Each task's metrics."""
SHOWN = 12

COLUMNS, SIDE, MARGIN, LINE, LINES = 4, 256, 12, 17, 3

logger = logging.getLogger(__name__)


def evaluate(model: UniPerceiver, task: Task, records: Sequence[Record]) -> Evaluation:
    with evaluating(model):
        return task.evaluate(model, records)


def evaluate_sharded(
    sharded: ShardedModel, task: Task, records: Sequence[Record], cache: Cache | None = None
) -> Evaluation:
    """All ranks call it, share out the batches, and get the same result."""
    task = task.for_evaluation(sharded.mesh.data, cache or Cache())
    with evaluating(sharded.model):
        return sharded.call(task.evaluate, sharded.model, records)


def unseen_records(
    records: Sequence[Record], card: TaskCard, model: Path | None, *, asked_for: bool
) -> Sequence[Record]:
    """Those that the task was not trained on, unless its training split was `asked_for`.

    A `model` outside its run's folder knows only whole data sets.
    """
    if not card.trained_on:
        return records
    contents = Contents(records)
    trained = read_digests(model.resolve().parent).get(f"trained/{card.name}") if model else None
    if trained is None:
        trained = contents.of(records) if contents.of_whole(records) in card.trained_on else set()
    if len(kept := contents.without(trained, records)) == len(records):
        return records
    if asked_for:
        logger.warning("This is the training split of %s, so the scores say nothing of new data.", card.name)
        return records
    if not kept:
        raise InputError(
            f"The task {card.name} was trained on these data, so a score on them would mean nothing. Give other data, "
            "or the model in its run's folder, which knows the records that were held out."
        )
    logger.warning(
        "%d of the %d records are left out: %s was trained on them.", len(records) - len(kept), len(records), card.name
    )
    return kept


def check_files(tasks: Sequence[TaskData]) -> None:
    """Fail before a long run, rather than after it, if a file that will be scored is not there."""
    for data in tasks:
        missing = [(each, file) for each in (*data.val, *data.test) for file in each.files if not file.is_file()]
        if missing:
            raise InputError(
                f"{missing[0][0].origin}: {missing[0][1]} does not exist ({len(missing)} held-out files of the task "
                f"{data.name} are missing). Fix or remove them, or set TASKS.{data.name}.MEDIA."
            )


class Evaluator:
    """Scores a run's tasks, and never the weights of one `step` twice on the same records. All ranks call it."""

    def __init__(self, sharded: ShardedModel, cache: Cache | None = None) -> None:
        self.sharded, self.cache = sharded, cache or Cache()
        self._known: dict[tuple[int, str, bool], Evaluation] = {}

    def score(self, data: TaskData, part: Literal["val", "test"], step: int) -> Evaluation:
        records = getattr(data, part)
        if (key := (step, data.name, records == data.test)) not in self._known:
            self._known[key] = evaluate_sharded(self.sharded, data.task, records, self.cache)
        return self._known[key]

    def forget(self, *, but: Collection[int | None]) -> None:
        """Drop the results of the steps that can no longer become the final model."""
        self._known = {key: result for key, result in self._known.items() if key[0] in but}

    def write_scores(self, tasks: Sequence[TaskData], folder: Path, step: int = 0) -> Scores:
        """Write `eval.json` and `predictions/` into `folder`, with a picture of some captions for each caption task."""
        scores, world = {}, self.sharded.mesh.world
        for data in (data for data in tasks if data.test):
            result = self.score(data, "test", step)
            scores[data.name] = result.metrics
            on_first(world, partial(_keep_predictions, data, result, folder / "predictions"))
        on_first(world, partial(write_json, folder / "eval.json", scores))
        logger.info("Scores, saved in %s\n%s", folder / "eval.json", format_scores(scores))
        return scores


def _keep_predictions(data: TaskData, result: Evaluation, folder: Path) -> None:
    if result.predictions:
        write_json(folder / f"{data.name}.json", result.predictions)
    if isinstance(data.task, Caption):
        shown = list(zip(data.test, (entry["caption"] for entry in result.predictions), strict=True))
        shown = shown[:: max(len(shown) // SHOWN, 1)][:SHOWN]
        _draw_captions(shown, folder / f"{data.name}.png")
        lines = [f"  {record.file}\n    {caption}" for record, caption in shown[:3]]
        logger.info("Captions of held-out files (%s shows more)\n%s", folder / f"{data.name}.png", "\n".join(lines))


def _draw_captions(samples: Sequence[tuple[Record, str]], path: Path) -> None:
    """Under each image, the model's caption in black and a reference in grey."""
    width, height = SIDE + MARGIN, SIDE + 2 * LINES * LINE + 2 * MARGIN
    rows = -(-len(samples) // COLUMNS)
    sheet = Image.new("RGB", (min(COLUMNS, len(samples)) * width + MARGIN, rows * height + MARGIN), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index, (record, caption) in enumerate(samples):
        assert record.file is not None
        left, top = MARGIN + index % COLUMNS * width, MARGIN + index // COLUMNS * height
        (square,) = fit_image(load_still(record.file, SIDE), ImageFormat(SIDE), crop=1.0)
        sheet.paste(Image.fromarray(square), (left, top))
        top += SIDE + 4
        for text, colour in ((caption, "black"), (f"Reference: {record.captions[0]}", "grey")):
            for line in textwrap.wrap(text, 37, max_lines=LINES, placeholder=" ..."):
                pen.text((left, top), line, colour, font)
                top += LINE
    with atomic_file(path) as temporary:
        sheet.save(temporary, "PNG")
