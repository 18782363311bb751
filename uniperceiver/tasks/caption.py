"""Captioning images and clips."""

import random
from collections.abc import Sequence
from itertools import chain

from uniperceiver.data import Record
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.captions import caption_scores
from uniperceiver.metrics.coco_toolkit import toolkit_scores
from uniperceiver.tasks.base import Evaluation
from uniperceiver.tasks.replies import GeneratedText, Replying, warn_of_cut


class Caption(Replying):
    need = "captions"
    main_metric = "CIDEr"

    def references(self, record: Record) -> Sequence[str]:
        return record.captions

    def taught_replies(self, record: Record) -> Sequence[str]:
        return random.sample(record.captions, min(self.options.captions_per_image, len(record.captions)))

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        def caption(some: Sequence[Record]) -> list[GeneratedText]:
            return self.generate(model, self.load(some), [self.conversation(record) for record in some])

        written, references = list(chain(*self.map_batches(records, caption))), [each.captions for each in records]
        warn_of_cut(written)
        metrics = caption_scores(written, references)
        if self.options.extra_metrics:
            metrics |= toolkit_scores(written, references, self.options.extra_metrics)
        results = [
            {"image_id": record.key, "caption": str(text), "finish_reason": text.finish_reason}
            for record, text in zip(records, written, strict=True)
        ]
        return Evaluation({**metrics, "n": len(records)}, results)
