"""What tasks that choose among named labels have in common."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.errors import InputError, suggest
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.segments import Route, Segment
from uniperceiver.tasks.base import Task


class EncodedLabels(NamedTuple):
    names: Sequence[str]
    features: Tensor | None = None
    """[labels, F]. A chat model needs none: it ranks the labels by how likely it is to write them."""
    classes: Tensor | None = None


class LabelledTask(Task):
    """The targets are the texts of `card.labels`, or of any other labels given at prediction."""

    def label_route(self) -> Route:
        return Route.of_words(self.card.route_name)

    def label_text(self, words: str) -> str:
        return words

    def worded(self, labels: Sequence[str]) -> list[str]:
        """The text of each label. Those that the model was trained on keep their wording."""
        wording = dict(zip(self.card.labels, self.card.label_texts, strict=False))
        return [self.label_text(wording.get(label, label)) for label in labels]

    def targets(self, labels: Sequence[str]) -> Segment:
        """One text per label. Those that the model was trained on keep their prompts."""
        card, rows = self.card, [self.tokenizer.encode(text) for text in self.worded(labels)]
        # Trained labels stay as training saw them, even where its MAX_LENGTH cut them.
        is_trained = all(label in self.indices for label in labels)
        length = card.max_length if is_trained else self.config.text.max_length
        room, first_with = self.tokenizer.room(length), dict[tuple[int, ...], int]()
        for at, row in enumerate(rows):
            if rows[other := first_with.setdefault(tuple(row[:room]), at)] != row and self.need != "question":
                raise InputError(
                    f"The labels {labels[other][:60]!r} and {labels[at][:60]!r} differ only after the {room} tokens "
                    "that are read of them. Put what tells them apart first."
                )
        ids, real = self.tokenizer.pad(rows, length)
        targets = Segment(ids, self.label_route(), real=real)
        if card.class_prompts and is_trained:
            return replace(targets, classes=torch.tensor([self.indices[label] for label in labels]))
        if card.class_prompts and not card.labels and len(labels) == self.config.prompts.classes:
            return replace(targets, classes=torch.arange(len(labels)))  # A checkpoint that stored no class names.
        return targets

    @cached_property
    def indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.card.labels)}

    @cached_property
    def own_targets(self) -> Segment:
        return self.targets(self.card.labels)

    def samples(self, records: Sequence[Record]) -> Sequence[Record]:
        self.label_indices(records)
        return records

    def label_indices(self, records: Sequence[Record]) -> Tensor:
        for record in records:
            if record.label not in self.indices:
                raise InputError(
                    f"{record.origin}: {record.label!r} is not among the labels of the task {self.card.name}. "
                    f"{suggest(str(record.label), self.indices)}"
                )
        return torch.tensor([self.indices[str(record.label)] for record in records])

    def encode_labels(self, model: UniPerceiver, labels: Sequence[str]) -> EncodedLabels:
        """Encode labels once, to compare many inputs with them."""
        if self.replies_in_words:
            return EncodedLabels(labels)
        targets = self.targets(labels).to(model.device)
        return EncodedLabels(labels, self.encode_texts(model, targets), targets.classes)

    def label_logits(self, model: UniPerceiver, inputs: Sequence[Segment], labels: EncodedLabels) -> Tensor:
        """[B, labels]"""
        features = model.encode([segment.to(model.device) for segment in inputs])
        return model.similarity(features, labels.features, self.card.temperature_name, labels.classes, self.card.name)
