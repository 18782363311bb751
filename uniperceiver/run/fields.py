"""What a run does for a `fields` task: it settles the schema before training, and calibrates confidence after it."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from uniperceiver.config.load import Config
from uniperceiver.errors import InputError
from uniperceiver.fields.confidence import KNOWN_VALUES, read_known, write_known
from uniperceiver.fields.schema import extended, infer_schema, prompt_for, read_schema
from uniperceiver.generation.grammar import compile_schema
from uniperceiver.model import ModelConfig, TaskCard
from uniperceiver.parallel import on_first
from uniperceiver.run.splits import Splits
from uniperceiver.tasks import Fields
from uniperceiver.training.trainer import Trainer
from uniperceiver.training.validation import score_validation

logger = logging.getLogger(__name__)


def with_schema(card: TaskCard, config: Config, splits: Splits, start: ModelConfig) -> TaskCard:
    """The card with the schema that was given, or that its data have, and a prompt that names the keys."""
    keys, stored = config.TASKS[card.name], next((each for each in start.tasks if each.name == card.name), None)
    if not start.chat:
        raise InputError(f"TASKS.{card.name} needs a chat model, such as SmolVLM, as MODEL.WEIGHTS.")
    before = json.loads(stored.schema) if stored and stored.schema else None
    if keys.SCHEMA is not None:
        schema = read_schema(Path(config.DATA_ROOT).expanduser() / Path(keys.SCHEMA).expanduser())
    elif before and not splits.train:
        schema = before
    else:
        schema = infer_schema([(each.origin, each.fields) for each in (*splits.train, *splits.val) or splits.test])
        schema = extended(before, schema) if before else schema  # A task that goes on keeps the fields that it has.
    compile_schema(schema)
    if stored and schema == before:
        own = card if splits.train else stored
        return replace(card, schema=stored.schema, calibration=own.calibration, has_known_values=own.has_known_values)
    return replace(card, schema=json.dumps(schema), prompt=prompt_for(schema) if keys.PROMPT is None else keys.PROMPT)


def calibrate(trainer: Trainer, start: Path | None) -> None:
    """Give each trained task's card its calibration, and keep the known values of all tasks in the run's folder.

    `start` is the folder of the run that this one started from.
    """
    model, mesh = trainer.model, trainer.mesh
    trained = {name: data for name, data in trainer.tasks.items() if isinstance(data.task, Fields) and data.train}
    known = read_known(start, (card for card in model.config.tasks if card.name not in trained))
    for name, data in trained.items():
        task = data.task
        assert isinstance(task, Fields)
        if not data.val:
            logger.warning("%s has no validation data, so its confidence is the model's own, uncalibrated.", name)
            continue
        logger.info("Calibrating the confidence of %s on %d held-out documents.", name, len(data.val))
        scored = score_validation(trainer.evaluator, data, trainer.model_step, trainer.solver.dtype)
        task.calibrate(data.train, data.val, scored.raw)
        model.config = replace(
            model.config, tasks=tuple(task.card if x.name == name else x for x in model.config.tasks)
        )
        trainer.evaluator.forget(but=())
        if task.known:
            known[name] = task.known
            logger.info(
                "Near misses in %s are replaced by values from your training data. Those are in %s, outside model/, "
                "so sharing the model does not share them.",
                *(", ".join(each.name for each in task.known.fields), trainer.folder / KNOWN_VALUES),
            )
    if trained or known:
        on_first(mesh.world, partial(write_known, trainer.folder, known.values()))
