"""Answering questions about images and clips."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest

import torch
from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.inputs.conversation import Conversation, Message
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.metrics.vqa import vqa_accuracy
from uniperceiver.model import captions
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.base import Evaluation, TaskOptions
from uniperceiver.tasks.candidates import sample_candidates
from uniperceiver.tasks.labelled import EncodedLabels, LabelledTask
from uniperceiver.tasks.replies import Replying, warn_of_cut
from uniperceiver.tasks.templates import fill_template, marked_texts
from uniperceiver.tasks.visuals import Visual, over_views

logger = logging.getLogger(__name__)


class VQA(LabelledTask):
    """The model reads the image, the question and a mask token, and there chooses among the commonest answers."""

    need = "question"
    main_metric = "accuracy"
    reads_image_with_text = True

    @classmethod
    def find_labels(cls, records: Sequence[Record], options: TaskOptions) -> tuple[str, ...]:
        counts = Counter(answer for record in records for answer in record.answers)
        return tuple(answer for answer, _ in counts.most_common(options.max_answers))

    def samples(self, records: Sequence[Record]) -> Sequence[Record]:
        usable = (record for record in records if len(record.files) == 1)
        return [record for record in usable if any(map(self.indices.__contains__, record.answers))]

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

    def answer(
        self,
        model: UniPerceiver,
        visuals: Sequence[Visual],
        asked: Sequence[Conversation],
        answers: EncodedLabels | None,
        generator: torch.Generator | None = None,
    ) -> Sequence[str]:
        """One of `answers` for each last message. With none, it is a token from the whole vocabulary."""
        questions = self._questions([each.messages[-1].text for each in asked])
        route = captions.image_route(self.card.route_name)

        def probabilities(views: Visual, owners: list[int]) -> Tensor:
            inputs = [Segment(views, route).to(model.device), questions[torch.tensor(owners)].to(model.device)]
            if answers is None:
                return model.word_logits(inputs, self.card).softmax(dim=1)
            return self.label_logits(model, inputs, answers).softmax(dim=1)

        best = [int(views.mean(dim=0).argmax()) for views in over_views(visuals, probabilities, self.group)]
        return [self.tokenizer.decode([index]).strip() if answers is None else answers.names[index] for index in best]

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        encoded = self.encode_labels(model, self.card.labels) if self.card.labels else None

        def answer(some: Sequence[Record]) -> Sequence[str]:
            return self.answer(model, self.load(some), [question_of(record) for record in some], encoded)

        answers = list(chain(*self.map_batches(records, answer)))
        warn_of_cut(answers)
        results = [
            {"question_id": record.key, "answer": str(text)} for record, text in zip(records, answers, strict=True)
        ]
        known = [(text, record.answers) for record, text in zip(records, answers, strict=True) if record.answers]
        if len(known) < len(records):  # A challenge keeps its test answers, and scores a file of `results` itself.
            logger.warning(
                "%d of the %d questions of %s have no answers, so they get a prediction but no score.",
                *(len(records) - len(known), len(records), self.card.name),
            )
        scores = {"accuracy": vqa_accuracy(*zip(*known, strict=True))} if known else {}
        return Evaluation({**scores, "n": len(known) or len(records)}, results)


class ChatVQA(Replying, VQA):
    """A chat model reads the whole conversation. It writes its answer, or ranks given ones by their likelihood."""

    @classmethod
    def find_labels(cls, records: Sequence[Record], options: TaskOptions) -> tuple[str, ...]:
        return ()

    def samples(self, records: Sequence[Record]) -> Sequence[Record]:
        """A chat is learned once, by its last question, whose conversation holds all the earlier answers."""
        pairs = zip_longest(records, records[1:])
        return [record for record, following in pairs if record.answers and not _continues(following, record)]

    def conversation(self, record: Record) -> Conversation:
        return question_of(record).with_instruction(self.card.prompt)

    def references(self, record: Record) -> Sequence[str]:
        return record.answers

    def taught_replies(self, record: Record) -> Sequence[str]:
        return [random.choice(record.answers)]

    def answer(
        self,
        model: UniPerceiver,
        visuals: Sequence[Visual],
        asked: Sequence[Conversation],
        answers: EncodedLabels | None,
        generator: torch.Generator | None = None,
    ) -> Sequence[str]:
        asked = [each.with_instruction(self.card.prompt) for each in asked]
        if answers is None:
            return self.generate(model, visuals, asked, generator)
        return [answers.names[best] for best in self.probabilities(model, visuals, asked, answers.names).argmax(dim=1)]


def question_of(record: Record) -> Conversation:
    return record.conversation or Conversation.about(record.file, str(record.question))


def _continues(later: Record | None, earlier: Record) -> bool:
    if later is None or later.conversation is None or earlier.conversation is None:
        return False
    answered = (*earlier.conversation.messages, Message("assistant", earlier.answers))
    return later.conversation.messages[: len(answered)] == answered
