"""A model that is ready to predict, and the choice of its task for a call."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch

from uniperceiver.errors import InputError
from uniperceiver.fields.confidence import KNOWN_VALUES, read_known
from uniperceiver.fields.schema import read_schema
from uniperceiver.inference.abilities import (
    caveat,
    require_chat,
    with_options,
    with_schema,
)
from uniperceiver.inference.devices import pick_device, pick_dtype
from uniperceiver.inference.inputs import (
    Result,
    distinct,
    listed_texts,
)
from uniperceiver.loading.locating import at_revision, find_folder
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.loading.storage import is_exported
from uniperceiver.model import TaskCard
from uniperceiver.model.cards import Media
from uniperceiver.model.config import BASE
from uniperceiver.model.weight_cache import WeightCache
from uniperceiver.store import DiskStore, MemoryStore
from uniperceiver.tasks import (
    Cache,
    Fields,
    Task,
    task_class,
)
from uniperceiver.tasks.frozen import Frozen, frozen_parts
from uniperceiver.tasks.labelled import EncodedLabels, LabelledTask

AnyTask = TypeVar("AnyTask", bound=Task)

logger = logging.getLogger(__name__)


class LoadedModel:
    """What all of `Predictor`'s methods share: the model, its processor, the cache, and the tasks that they make."""

    def __init__(
        self, model: UniPerceiver, processor: UniPerceiverProcessor, *, batch_size: int = 16, cache: bool = False
    ) -> None:
        if batch_size < 1:
            raise InputError(f"The batch size is {batch_size}, but must be at least 1.")
        config = model.config
        if len(processor.tokenizer) > config.text.vocab_size or processor.image_format.size != config.image.size:
            raise InputError("The tokenizer.json or preprocessor_config.json is not the one saved with these weights.")
        self.model, self.processor, self.batch_size = model, processor, batch_size
        self.folder: Path | None = None
        """Where the model was loaded from."""
        self._announced: set[str] = set()
        self._texts: WeightCache[tuple[object, ...], Any] = WeightCache()
        self.store = DiskStore() if cache else MemoryStore()
        self.cache = Cache(Frozen(model, self.store, frozen_parts(model)))

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        batch_size: int = 16,
        cache: bool = False,
        revision: str | None = None,
    ) -> Self:
        """Load a model folder or a Hugging Face id, by default onto the GPU if there is one.

        It is one of ours, or a SigLIP, CLIP or SmolVLM. An exported folder runs on ONNX Runtime, on the CPU.
        With no `dtype`, each task runs in the one that it was taught in, and all else in float32.
        """
        folder, dtype = find_folder(at_revision(model, revision)), None if dtype is None else pick_dtype(dtype)
        if is_exported(folder):
            from uniperceiver.export import ExportedModel  # No other model needs the exporter's modules.

            loaded: UniPerceiver = ExportedModel(folder, pick_device(device or "cpu"), dtype)
        else:
            loaded = UniPerceiver.from_pretrained(folder, device=pick_device(device), dtype=dtype)
        predictor = cls(loaded, UniPerceiverProcessor.from_pretrained(folder), batch_size=batch_size, cache=cache)
        predictor.folder = folder
        return predictor

    def cards(self, tasks: Sequence[str], question: str | None, texts: Sequence[str] | None) -> dict[str, TaskCard]:
        """The tasks of `run`. `base` answers the question or matches the texts if there are any, and else captions."""
        config, cards = self.model.config, {}
        for name in distinct(tasks, "tasks"):
            usual = "vqa" if question is not None else "retrieval" if texts else "caption"
            kind = next((card.kind for card in config.tasks if card.name == name != BASE), usual)
            cards[name] = self._card(kind, "image", name)
            if kind not in ("caption", "vqa", "fields", "classification", "retrieval"):
                raise InputError(f"The task {name} is of the type {kind}, which cannot be run on pictures here.")
        for kind, option, value in (("vqa", "--question", question), ("retrieval", "--texts", texts)):
            if (users := [name for name, card in cards.items() if card.kind == kind]) and value is None:
                raise InputError(f"The task {users[0]} needs {option}.")
            if value is not None and not users:
                raise InputError(f"None of these tasks takes {option}.")
        return cards

    def fields_task(
        self,
        schema: str | os.PathLike[str] | Mapping[str, Any] | None,
        name: str | None,
        max_tokens: int | None = None,
        resolution: int | None = None,
    ) -> Fields:
        """A model that was taught no fields reads them as it came, and not as some other task taught it to answer."""
        config = self.model.config
        require_chat(config)
        is_untaught = all(card.kind != "fields" for card in config.tasks) and any(x.name == BASE for x in config.tasks)
        card = self._card("fields", "image", name or (BASE if is_untaught else None))
        card = with_schema(config, card, None if schema is None else read_schema(schema))
        reader = self._task(Fields, card, {"max_tokens": max_tokens, "resolution": resolution})
        reader.known = read_known(self.folder and self.folder.parent, [card]).get(card.name)
        if card.has_known_values and reader.known is None and KNOWN_VALUES not in self._announced:
            self._announced.add(KNOWN_VALUES)
            logger.warning(
                "%s was scored with the %s of its run, which is not beside this model's folder. Near misses of "
                "recurring values now stay as they are read.", card.name, KNOWN_VALUES,
            )  # fmt: skip
        return reader

    def _card(self, kind: str, media: Media, name: str | None, labels: Sequence[str] | None = None) -> TaskCard:
        config = self.model.config
        card = config.card(kind, media, name, listed_texts(labels))
        if (warning := caveat(config, kind, name)) and kind not in self._announced:
            self._announced.add(kind)
            logger.warning("%s", warning)
        is_stored = card.name in (each.name for each in config.tasks)
        return card if is_stored else replace(card, crop=self.processor.image_format.crop)

    def _task(self, kind: type[AnyTask], card: TaskCard, options: Mapping[str, Any] | None = None) -> AnyTask:
        config = self.model.config
        card = card if options is None else with_options(config, self.processor.image_format, card, options)
        return cast(AnyTask, task_class(kind, config)(card, config, self.processor).for_evaluation(None, self.cache))

    def _labels(self, task: LabelledTask, labels: Sequence[str] | None) -> EncodedLabels:
        if labels is None and not task.card.labels:
            raise InputError("This model stores no class names, so give some: --labels A B ..., or labels=[...].")
        names = distinct(task.card.labels if labels is None else labels, "labels")
        return self._kept((task.card, *names), partial(task.encode_labels, self.model, names))

    def _kept(self, key: tuple[object, ...], encode: Callable[[], Result]) -> Result:
        """Texts are encoded once for many calls. The last are kept: for each task, or for images and for clips."""
        known = self._texts.valid_for(self.model)
        if (key := (*key, self.model.device, self.model.dtype)) not in known:
            known[key] = encode()
            for old in list(known)[: -max(2, len(self.model.config.tasks))]:
                known.pop(old, None)
        return known[key]
