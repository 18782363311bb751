"""Classifying images and clips by the similarity of their class names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uniperceiver.data.records import Record
from uniperceiver.metrics.classification import top_k_accuracy
from uniperceiver.model import UniPerceiver
from uniperceiver.processing.augment import mix_pairs
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.base import Evaluation
from uniperceiver.tasks.candidates import sample_candidates
from uniperceiver.tasks.labelled import EncodedLabels, LabelledTask
from uniperceiver.tasks.visuals import Visual, over_views


class Classification(LabelledTask):
    need = "label"
    main_metric = "top1"

    def image_route(self) -> Route:
        return Route.of(self.card.route_name, "image", reads=("image",))

    def label_route(self) -> Route:
        return Route.of(self.card.route_name, "text", reads=("image",), target=True)

    def label_text(self, words: str) -> str:
        return self.card.template.replace("{}", words)

    def batch(self, records: Sequence[Record], visuals: Visual | None) -> Batch:
        options, labels = self.options, self.label_indices(records)
        chosen, places, offsets = sample_candidates(labels, len(self.card.labels), options.candidates)
        labels = places[labels]
        if options.mixup or options.cutmix:
            assert isinstance(visuals, Tensor)
            visuals, labels = mix_pairs(
                visuals,
                labels,
                len(chosen),
                mixup=options.mixup,
                cutmix=options.cutmix,
                probability=options.mix_probability,
                switch=options.mix_switch,
            )
        return Batch(
            (self.training_image(visuals, self.image_route()),), self.own_targets[chosen], labels, offsets=offsets
        )

    def predict(self, model: UniPerceiver, visuals: Sequence[Visual], labels: EncodedLabels) -> Tensor:
        """Probabilities [n, labels], each the mean over its views."""
        route = self.image_route()
        rows = over_views(visuals, lambda views, _: self.label_probabilities(model, [Segment(views, route)], labels))
        return torch.stack([views.mean(dim=0) for views in rows]).cpu()

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        truth, labels = self.label_indices(records), self.encode_labels(model, self.card.labels)
        scores = torch.cat([self.predict(model, self.load(some), labels) for some in self.in_batches(records)])
        results = [
            {"file": str(record.file), "label": self.card.labels[best]}
            for record, best in zip(records, scores.argmax(dim=1).tolist(), strict=True)
        ]
        return Evaluation({**top_k_accuracy(scores, truth), "n": len(records)}, results)
