"""Classifying images and clips by the similarity of their class names, or by a chat model's reply."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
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
    cross_fitted: Mapping[Record, Tensor] = {}
    """The pictures that it was just fitted to, each with its probabilities by a fit to others, so as to be scored."""

    def image_route(self) -> Route:
        return Route.of(self.card.route_name, "image", reads=("image",))

    def label_route(self) -> Route:
        return Route.of(self.card.route_name, "text", reads=("image",), target=True)

    def label_text(self, words: str) -> str:
        return self.card.template.replace("{}", words)

    def targets(self, labels: Sequence[str]) -> Segment:
        """With each label's row in the task's classifier, if it has one."""
        stored = next((card for card in self.config.tasks if card.fitted and card.name == self.card.name), None)
        if stored is None:
            return super().targets(labels)
        rows = {label: row for row, label in enumerate(stored.labels)}
        return replace(super().targets(labels), classes=torch.tensor([rows.get(label, -1) for label in labels]))

    def features(self, model: UniPerceiver, visuals: Sequence[Visual]) -> Tensor:
        """[n, F] on the CPU, each the mean of its views' unit vectors."""
        route = self.image_route()
        rows = over_views(visuals, lambda views, _: model.encode([Segment(views, route).to(model.device)]), self.group)
        return torch.stack([F.normalize(views.float(), dim=1).mean(dim=0) for views in rows]).cpu()

    def class_vectors(self, model: UniPerceiver) -> tuple[Tensor, Tensor]:
        """Both [classes, F], on the CPU, and give logits: those of the names alone, and with the task's classifier."""
        labels, axes = self.encode_labels(model, self.card.labels), torch.eye(self.config.features, device=model.device)
        named = model.similarity(axes, labels.features, self.card.temperature_name)
        whole = model.similarity(axes, labels.features, self.card.temperature_name, labels.classes, self.card.name)
        return named.T.cpu(), whole.T.cpu()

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
        return self.judge(model, visuals, labels)[0]

    def judge(
        self, model: UniPerceiver, visuals: Sequence[Visual], labels: EncodedLabels
    ) -> tuple[Tensor, Tensor | None]:
        """Those probabilities, and each label's own [n, labels] in its best view, if the model has a sigmoid."""
        route, bias = self.image_route(), self.card.logit_bias
        rows = over_views(
            visuals, lambda views, _: self.label_logits(model, [Segment(views, route)], labels), self.group
        )
        own = None if bias is None else (torch.stack([views.amax(dim=0) for views in rows]) + bias).sigmoid().cpu()
        return torch.stack([views.softmax(dim=1).mean(dim=0) for views in rows]).cpu(), own

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        truth = self.label_indices(records)
        if all(record in self.cross_fitted for record in records):
            scores = torch.stack([self.cross_fitted[record] for record in records])
        else:
            labels = self.encode_labels(model, self.card.labels)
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

    def judge(
        self, model: UniPerceiver, visuals: Sequence[Visual], labels: EncodedLabels
    ) -> tuple[Tensor, Tensor | None]:
        asked = [Conversation.about(None, self.card.prompt)] * len(visuals)
        return self.probabilities(model, visuals, asked, self.worded(labels.names)), None
