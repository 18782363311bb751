"""Captioning images and clips."""

import logging
import random
from collections.abc import Sequence
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from uniperceiver.data.records import Record
from uniperceiver.metrics.captions import caption_scores
from uniperceiver.metrics.coco_toolkit import toolkit_scores
from uniperceiver.model import UniPerceiver, captions
from uniperceiver.segments import Batch, Route
from uniperceiver.tasks.base import Evaluation, Task
from uniperceiver.tasks.candidates import vocabulary_routes, word_batch
from uniperceiver.tasks.visuals import Visual, middle_view, over_views

logger = logging.getLogger(__name__)


class Caption(Task):
    need = "captions"
    main_metric = "CIDEr"
    reads_image_with_text = True

    def batch(self, records: Sequence[Record], visuals: Visual | None) -> Batch:
        task, most = self.card.route_name, self.options.captions_per_image
        rows = [
            [self._tokens(text) for text in random.sample(record.captions, min(most, len(record.captions)))]
            for record in records
        ]
        words, labels = captions.teacher_forced(self.config, task, rows)
        image = self.training_image(visuals, captions.image_route(task))
        return word_batch(self.config, task, (image, *words), labels, self.options.candidates)

    def routes(self) -> list[Route]:
        task = self.card.route_name
        return [captions.image_route(task), captions.word_route(task), *vocabulary_routes(self.config, task)]

    def _tokens(self, text: str) -> list[int]:
        return [*self.tokenizer.encode(text)[: self.card.max_length - 1], self.config.text.end_id]

    def predict(
        self, model: UniPerceiver, visuals: Sequence[Visual], generator: torch.Generator | None = None
    ) -> list[str]:
        return [self.tokenizer.decode(ids).strip() for ids in self._generate(model, visuals, generator)]

    def _generate(
        self, model: UniPerceiver, visuals: Sequence[Visual], generator: torch.Generator | None = None
    ) -> list[list[int]]:
        rows = over_views(
            [middle_view(visual) for visual in visuals],
            lambda views, _: cast(Tensor, model.generate(views.to(model.device), task=self.card, generator=generator)),
            self.group,
        )
        return [ids[0].tolist() for ids in rows]

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        rows = list(chain(*self.map_batches(records, lambda some: self._generate(model, self.load(some)))))
        if unfinished := sum(self.config.text.end_id not in ids for ids in rows):
            logger.warning(
                "%d of the %d captions of %s hit the limit of %d tokens, which DECODE.MAX_TOKENS sets.",
                *(unfinished, len(rows), self.card.name, self.card.decoding.max_tokens),
            )
        written = [self.tokenizer.decode(ids).strip() for ids in rows]
        references = [record.captions for record in records]
        metrics = caption_scores(written, references)
        if self.options.extra_metrics:
            metrics |= toolkit_scores(written, references, self.options.extra_metrics)
        results = [{"image_id": record.key, "caption": text} for record, text in zip(records, written, strict=True)]
        return Evaluation({**metrics, "n": len(records)}, results)
