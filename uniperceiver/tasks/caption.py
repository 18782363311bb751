"""Captioning images and clips."""

import logging
import random
from collections.abc import Sequence
from itertools import chain

import torch

from uniperceiver.data.records import Record
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.captions import caption_scores
from uniperceiver.metrics.coco_toolkit import toolkit_scores
from uniperceiver.segments import Batch, Route
from uniperceiver.tasks.base import Evaluation, Task
from uniperceiver.tasks.replies import generate_replies, reply_batch, reply_routes
from uniperceiver.tasks.visuals import Visual

logger = logging.getLogger(__name__)


class Caption(Task):
    need = "captions"
    main_metric = "CIDEr"
    reads_image_with_text = True

    def batch(self, records: Sequence[Record], visuals: Visual | None) -> Batch:
        most = self.options.captions_per_image
        texts = [random.sample(record.captions, min(most, len(record.captions))) for record in records]
        return reply_batch(self, visuals, [self.card.prompt] * len(records), texts)

    def routes(self) -> list[Route]:
        return reply_routes(self)

    def predict(
        self, model: UniPerceiver, visuals: Sequence[Visual], generator: torch.Generator | None = None
    ) -> list[str]:
        return [self.tokenizer.decode(ids).strip() for ids in self.generate(model, visuals, generator)]

    def generate(
        self, model: UniPerceiver, visuals: Sequence[Visual], generator: torch.Generator | None = None
    ) -> list[list[int]]:
        """The tokens of each caption."""
        return generate_replies(self, model, visuals, [self.card.prompt] * len(visuals), generator)

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        rows = list(chain(*self.map_batches(records, lambda some: self.generate(model, self.load(some)))))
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
