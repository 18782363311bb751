"""Answering questions about images and clips."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from uniperceiver.data.records import Record
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.vqa import vqa_accuracy
from uniperceiver.model import captions
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.base import Evaluation, TaskOptions
from uniperceiver.tasks.candidates import sample_candidates
from uniperceiver.tasks.labelled import EncodedLabels, LabelledTask
from uniperceiver.tasks.replies import generate_replies, reply_batch, reply_probabilities, reply_routes
from uniperceiver.tasks.templates import fill_template, marked_texts
from uniperceiver.tasks.visuals import Visual, over_views

logger = logging.getLogger(__name__)


class VQA(LabelledTask):
    """A chat model writes its answer, or ranks given ones by their likelihood.

    Any other model reads the image, the question and a mask token, and there chooses among the commonest answers.
    """

    need = "question"
    main_metric = "accuracy"
    reads_image_with_text = True

    @classmethod
    def find_labels(cls, records: Sequence[Record], options: TaskOptions) -> tuple[str, ...]:
        counts = Counter(answer for record in records for answer in record.answers)
        return tuple(answer for answer, _ in counts.most_common(options.max_answers))

    def samples(self, records: Sequence[Record]) -> Sequence[Record]:
        can_learn = bool if self.config.chat else self.indices.__contains__
        return [record for record in records if any(map(can_learn, record.answers))]

    def routes(self) -> list[Route]:
        if self.config.chat:
            return reply_routes(self)
        task = self.card.route_name
        return [captions.image_route(task), Route.of(task, "text", reads=("image", "text")), self.label_route()]

    def _prompts(self, questions: Sequence[str]) -> list[str]:
        return [f"{text}\n{self.card.prompt}" if self.card.prompt else text for text in questions]

    def _questions(self, questions: Sequence[str]) -> Segment:
        rows = [fill_template("{a} {mask}", [text], self.tokenizer, self.card.max_length) for text in questions]
        return marked_texts(rows, self.routes()[1], self.tokenizer, self.card.max_length)

    def batch(self, records: Sequence[Record], visuals: Visual | None) -> Batch:
        # One annotator's answer at a time has the expected loss of soft labels.
        if self.config.chat:
            prompts = self._prompts([str(record.question) for record in records])
            return reply_batch(self, visuals, prompts, [[random.choice(record.answers)] for record in records])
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
        if self.config.chat and answers is not None:
            return reply_probabilities(self, model, visuals, self._prompts(questions), answers.texts).argmax(1).tolist()
        asked, route = self._questions(questions), captions.image_route(self.card.route_name)

        def probabilities(views: Visual, owners: list[int]) -> Tensor:
            inputs = [Segment(views, route).to(model.device), asked[torch.tensor(owners)].to(model.device)]
            if answers is None:
                return model.word_logits(inputs, self.card).softmax(dim=1)
            return self.label_probabilities(model, inputs, answers)

        return [int(views.mean(dim=0).argmax()) for views in over_views(visuals, probabilities, self.group)]

    def answer(
        self,
        model: UniPerceiver,
        visuals: Sequence[Visual],
        questions: Sequence[str],
        names: Sequence[str],
        encoded: EncodedLabels | None,
    ) -> list[str]:
        """One of `names`, which `encoded` stands for. With none, the model answers in its own words."""
        if encoded is not None:
            return [names[best] for best in self.predict(model, visuals, questions, encoded)]
        if self.config.chat:
            rows = generate_replies(self, model, visuals, self._prompts(questions))
        else:
            rows = [[token] for token in self.predict(model, visuals, questions, None)]
        return [self.tokenizer.decode(ids).strip() for ids in rows]

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        names = self.card.labels
        encoded = self.encode_labels(model, names) if names else None

        def answer(some: Sequence[Record]) -> list[str]:
            return self.answer(model, self.load(some), [str(record.question) for record in some], names, encoded)

        answers = list(chain(*self.map_batches(records, answer)))
        results = [{"question_id": record.key, "answer": text} for record, text in zip(records, answers, strict=True)]
        known = [(text, record.answers) for record, text in zip(records, answers, strict=True) if record.answers]
        if len(known) < len(records):  # A challenge keeps its test answers, and scores a file of `results` itself.
            logger.warning(
                "%d of the %d questions of %s have no answers, so they get a prediction but no score.",
                *(len(records) - len(known), len(records), self.card.name),
            )
        scores = {"accuracy": vqa_accuracy(*zip(*known, strict=True))} if known else {}
        return Evaluation({**scores, "n": len(known) or len(records)}, results)
