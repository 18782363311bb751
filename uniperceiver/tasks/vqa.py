"""Answering questions about images and clips, by choosing among the commonest training answers."""

import logging
import random
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from uniperceiver.data.records import Record
from uniperceiver.metrics.vqa import vqa_accuracy
from uniperceiver.model import UniPerceiver, captions
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.base import Evaluation, TaskOptions
from uniperceiver.tasks.candidates import sample_candidates
from uniperceiver.tasks.labelled import EncodedLabels, LabelledTask
from uniperceiver.tasks.templates import fill_template, marked_texts
from uniperceiver.tasks.visuals import Visual, over_views

logger = logging.getLogger(__name__)


class VQA(LabelledTask):
    """The input is the image, the question and a marker, at which the answer is read."""

    need = "question"
    main_metric = "accuracy"
    reads_image_with_text = True

    @classmethod
    def find_labels(cls, records: Sequence[Record], options: TaskOptions) -> tuple[str, ...]:
        counts = Counter(answer for record in records for answer in record.answers)
        return tuple(answer for answer, _ in counts.most_common(options.max_answers))

    def samples(self, records: Sequence[Record]) -> Sequence[Record]:
        return [record for record in records if any(answer in self.indices for answer in record.answers)]

    def routes(self) -> list[Route]:
        task = self.card.route_name
        return [captions.image_route(task), Route.of(task, "text", reads=("image", "text")), self.label_route()]

    def _questions(self, questions: Sequence[str]) -> Segment:
        rows = [fill_template("{a} {mask}", [text], self.tokenizer, self.card.max_length) for text in questions]
        return marked_texts(rows, self.routes()[1], self.tokenizer, self.card.max_length)

    def batch(self, records: Sequence[Record], visuals: Visual | None) -> Batch:
        # One annotator's answer at a time has the expected loss of soft labels.
        known = ([self.indices[each] for each in record.answers if each in self.indices] for record in records)
        labels = torch.tensor([random.choice(answers) for answers in known])
        chosen, places, offsets = sample_candidates(labels, len(self.card.labels), self.options.candidates)
        image = self.training_image(visuals, captions.image_route(self.card.route_name))
        questions = self._questions([str(record.question) for record in records])
        assert questions.read is not None
        labels = places[labels][:, None].expand_as(questions.read)
        return Batch((image, questions), self.own_targets[chosen], labels, offsets=offsets)

    def predict(
        self, model: UniPerceiver, visuals: Sequence[Visual], questions: Sequence[str], answers: EncodedLabels | None
    ) -> list[int]:
        """The index of each best answer. With no `answers` it is a token, chosen from the whole vocabulary."""
        asked, route = self._questions(questions), captions.image_route(self.card.route_name)

        def probabilities(views: Visual, owners: list[int]) -> Tensor:
            inputs = [Segment(views, route).to(model.device), asked[torch.tensor(owners)].to(model.device)]
            if answers is None:
                return model.word_logits(inputs, self.card).softmax(dim=1)
            return self.label_probabilities(model, inputs, answers)

        return [int(views.mean(dim=0).argmax()) for views in over_views(visuals, probabilities, self.group)]

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        labels = self.encode_labels(model, self.card.labels)
        best = self.map_batches(
            records, lambda some: self.predict(model, self.load(some), [str(each.question) for each in some], labels)
        )
        answers = [self.card.labels[index] for some in best for index in some]
        results = [{"question_id": record.key, "answer": text} for record, text in zip(records, answers, strict=True)]
        known = [(text, record.answers) for record, text in zip(records, answers, strict=True) if record.answers]
        if len(known) < len(records):  # A challenge keeps its test answers, and scores a file of `results` itself.
            logger.warning(
                "%d of the %d questions of %s have no answers, so they get a prediction but no score.",
                *(len(records) - len(known), len(records), self.card.name),
            )
        scores = {"accuracy": vqa_accuracy(*zip(*known, strict=True))} if known else {}
        return Evaluation({**scores, "n": len(known) or len(records)}, results)
