"""Classifying sentences and sentence pairs by which word best fills a prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.classification import class_recalls, label_scores
from uniperceiver.model import TaskCard
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.base import Evaluation
from uniperceiver.tasks.labelled import EncodedLabels, LabelledTask
from uniperceiver.tasks.templates import fill_template, marked_texts


class TextClassification(LabelledTask):
    need = "labelled_text"
    main_metric = "accuracy"

    def routes(self) -> list[Route]:
        return [Route.of(self.card.route_name, "text", reads=("text",)), self.label_route()]

    def _prompts(self, inputs: Sequence[Sequence[str]]) -> Segment:
        card, rows = self.card, []
        for sentences in inputs:
            usual = "{a} {end} it is {mask} ." if len(sentences) == 1 else "{a} {end} {mask} , {b}"
            template = usual if card.template == TaskCard.template else card.template
            rows.append(fill_template(template, sentences, self.tokenizer, card.max_length))
        return marked_texts(rows, self.routes()[0], self.tokenizer, card.max_length)

    def batch(self, records: Sequence[Record], visuals: object) -> Batch:
        prompts = self._prompts([record.texts for record in records])
        assert prompts.read is not None
        return Batch((prompts,), self.own_targets, self.label_indices(records)[:, None].expand_as(prompts.read))

    def predict(self, model: UniPerceiver, inputs: Sequence[Sequence[str]], labels: EncodedLabels) -> Tensor:
        """Probabilities [n, labels] for inputs of one or two sentences each."""
        return self.label_logits(model, [self._prompts(inputs)], labels).softmax(dim=1).cpu()

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        names, truth = self.card.labels, self.label_indices(records).tolist()
        labels = self.encode_labels(model, names)
        scores = self.map_batches(records, lambda some: self.predict(model, [each.texts for each in some], labels))
        best = torch.cat(scores).argmax(dim=1).tolist()
        results = [
            {"id": record.key, "label": names[index], "reference": record.label}
            for record, index in zip(records, best, strict=True)
        ]
        metrics = label_scores(best, truth, len(names)) | class_recalls(best, truth, names)
        return Evaluation({**metrics, "n": len(records)}, results)
