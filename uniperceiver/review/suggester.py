"""What a model suggests for a picture."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from uniperceiver.config.load import Config
from uniperceiver.data import Record
from uniperceiver.errors import InputError, UnreadableInputs, reason_of
from uniperceiver.fields.confidence import DOUBTFUL
from uniperceiver.fields.schema import conform, properties_of
from uniperceiver.fields.values import leaves
from uniperceiver.inference.abilities import caveat
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.predictor import Predictor
from uniperceiver.inference.results import doubts
from uniperceiver.inputs.tiles import most_detail
from uniperceiver.model import BASE
from uniperceiver.moe.int8 import has_int8
from uniperceiver.review.job import KEYS, Job
from uniperceiver.run.build_tasks import with_resolution_for
from uniperceiver.tasks import Cache
from uniperceiver.tasks.frozen import Frozen, frozen_parts
from uniperceiver.training.precision import compute_dtype


class Suggestion(NamedTuple):
    value: Any = None
    """An object of fields, or a text."""
    confidence: Mapping[str, float] = {}
    """By JSON Pointer. That of a text is ""."""
    notes: Sequence[str] = ()


def _load(model: str, recipe: Config, job: Job) -> Predictor:
    """Its frozen layers work in the recipe's precision, so that each finds in the store what the other has encoded."""
    device = pick_device(recipe.MODEL.DEVICE)
    is_int8 = recipe.TASKS[job.kind].DTYPE == "int8" and device.type == "cpu" and has_int8()
    keeps = recipe.DATALOADER.CACHE_IMAGES
    predictor = Predictor.from_pretrained(model, device=device, dtype="int8" if is_int8 else None, cache=keeps)
    dtype = compute_dtype(recipe.SOLVER.PRECISION, device)
    predictor.cache = Cache(Frozen(predictor.model, predictor.store, frozen_parts(predictor.model), dtype))
    return predictor


class Suggester:
    """A model and its task for a job, which it refuses if it cannot do it. It sees the `files` as the `recipe` will."""

    def __init__(self, model: str, job: Job, task: str | None, recipe: Config, files: Sequence[Path]) -> None:
        self.predictor, self.job = _load(model, recipe, job), job
        config, format = self.predictor.model.config, self.predictor.processor.image_format
        self._reader = self.predictor.fields_task(json.loads(job.schema), task) if job.kind == "fields" else None
        card = self._reader.card if self._reader else config.card(job.kind, "image", task, job.labels)
        self.task = card.name if any(card.name == each.name for each in config.tasks) else None
        caveat(config, job.kind, self.task)
        self.doubtful = 2.0 if self.task in (None, BASE) else DOUBTFUL
        """The confidence below which a value is marked. An untaught model can be sure of nonsense."""
        self.resolution = recipe.TASKS[job.kind].RESOLUTION
        self.keys = []
        """Overrides of the recipe, for a round that starts from this model."""
        if self.task != BASE and any((each.name, each.kind) == (self.task, job.kind) for each in config.tasks):
            self.keys = ["NAME", card.name]
        elif config.chat and job.kind in ("fields", "vqa") and self.resolution is None:
            # A run would measure the labelled pictures alone, and other tiles would have to be encoded anew.
            records = [Record(str(file), file) for file in files]
            self.resolution = with_resolution_for(card, records, format, most_detail(format)).resolution or None
            self.keys = [f"TASKS.{job.kind}.RESOLUTION", str(self.resolution)] if self.resolution else []

    def __call__(self, file: Path, labels: Sequence[str]) -> Suggestion:
        predictor, job, task, resolution = self.predictor, self.job, self.task, self.resolution
        result: Any
        if job.kind == "fields":
            (result,) = predictor.extract(file, schema := json.loads(job.schema), task=task, resolution=resolution)
            lacking = {key: 0.0 for key in properties_of(schema) if key not in result.fields}  # As a cut reply does.
            value, confidence = result.fields, result.confidence | leaves(lacking)
        elif job.kind == "classification":
            (result,) = predictor.classify(file, labels, task=task)
            value, confidence = max(result, key=result.__getitem__), {"": max(result.values())}
        elif job.kind == "caption":  # It has many right wordings, so its mean token counts.
            (result,) = predictor.caption(file, task=task, resolution=resolution)
            value, confidence = str(result), {"": math.exp(sum(result.logprobs) / max(len(result.logprobs), 1))}
        else:
            (result,) = predictor.answer(file, job.question, task=task, resolution=resolution)
            logprobs = getattr(result, "logprobs", ())  # An answer that was chosen from a list has none.
            value, confidence = str(result), {"": math.exp(sum(logprobs))} if logprobs else {}
        return Suggestion(value, confidence, doubts(result))

    def attempt(self, file: Path, labels: Sequence[str]) -> Suggestion:
        """A person can label a picture on which the model fails, unless it cannot be read."""
        try:
            return self(file, labels)
        except UnreadableInputs:
            raise
        except (InputError, RuntimeError) as error:
            return Suggestion(notes=[f"The model has no suggestion: {reason_of(error)}"])

    def checked(self, value: Any) -> Any:
        """What a person typed, as training takes it. What would stop a run is refused now."""
        if self._reader is None:
            if not isinstance(value, str) or not value.strip():
                raise InputError(f"The {KEYS[self.job.kind]} is empty. Give one, or skip this picture.")
            return value.strip()
        if (text := self._reader.misfit(Record("the page", fields=value))) is not None:
            raise InputError(f"This does not fit the schema, at the end of: {text[-120:].strip()}")
        return conform(value, self._reader.schema, self._reader.schema)
