"""Classifying images and clips by the similarity of their class names, or by a chat model's reply."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.inputs.augment import mix_pairs
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.classification import class_recalls, top_k_accuracy
from uniperceiver.seeding import seeded
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.base import Evaluation
from uniperceiver.tasks.candidates import sample_candidates
from uniperceiver.tasks.labelled import EncodedLabels, LabelledTask
from uniperceiver.tasks.replies import Replying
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
        image = self.training_image(visuals, self.image_route())
        return Batch((image,), self.own_targets[chosen], places[labels], offsets=offsets)

    @property
    def mixed_rows(self) -> int:
        return 2 if self.options.mixup or self.options.cutmix else 1

    def mix(self, batch: Batch, keys: Sequence[tuple[object, ...]]) -> Batch:
        options, image = self.options, batch.inputs[0]
        if self.mixed_rows == 1:
            return batch
        assert isinstance(image.data, Tensor) and batch.targets is not None
        odds, pairs = (options.mixup, options.cutmix, options.mix_probability, options.mix_switch), []
        for key, pixels, labels in zip(keys, image.data.split(2), batch.labels.split(2), strict=True):
            with seeded(*key):
                pairs.append(mix_pairs(pixels, labels, len(batch.targets), *odds))
        mixed, shares = map(torch.cat, zip(*pairs, strict=True))
        return replace(batch, inputs=(replace(image, data=mixed),), labels=shares)

    def routes(self) -> list[Route]:
        return [self.image_route(), self.label_route()]

    def predict(self, model: UniPerceiver, visuals: Sequence[Visual], labels: EncodedLabels) -> Tensor:
        """Probabilities [n, labels], each the mean over its views."""
        route = self.image_route()
        rows = over_views(
            visuals, lambda views, _: self.label_probabilities(model, [Segment(views, route)], labels), self.group
        )
        return torch.stack([views.mean(dim=0) for views in rows]).cpu()

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        truth, labels = self.label_indices(records), self.encode_labels(model, self.card.labels)
        scores = torch.cat(self.map_batches(records, lambda some: self.predict(model, self.load(some), labels)))
        names, best = self.card.labels, scores.argmax(dim=1).tolist()
        results = [
            {"file": str(record.file), "label": names[index], "reference": record.label}
            for record, index in zip(records, best, strict=True)
        ]
        metrics = top_k_accuracy(scores, truth) | class_recalls(best, truth.tolist(), names)
        return Evaluation({**metrics, "n": len(records)}, results)


class ChatClassification(Replying, Classification):
    """A chat model learns to reply with the class's name, and ranks names by how likely it is to."""

    def references(self, record: Record) -> Sequence[str]:
        return self.worded([str(record.label)])

    def predict(self, model: UniPerceiver, visuals: Sequence[Visual], labels: EncodedLabels) -> Tensor:
        asked = [Conversation.about(None, self.card.prompt)] * len(visuals)
        return self.probabilities(model, visuals, asked, self.worded(labels.names))
