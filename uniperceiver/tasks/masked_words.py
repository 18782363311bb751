"""Masked language modelling on plain text."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import cache

import torch.nn.functional as F
from torch import Tensor

from uniperceiver.data import Record
from uniperceiver.errors import InputError
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.base import Evaluation, Task
from uniperceiver.tasks.candidates import vocabulary_routes, word_batch
from uniperceiver.tasks.templates import Marked, marked_texts

MASK = "[MASK]"
Masked = tuple[Marked, list[int]]


class MaskedWords(Task):
    need = "text"
    main_metric = "accuracy"

    def samples(self, records: Sequence[Record]) -> Sequence[Record]:
        """Passages of about `max_length` tokens: short lines are joined and long ones split, between words."""
        return list(self._passages(records))

    def _passages(self, records: Sequence[Record]) -> Iterator[Record]:
        length = cache(lambda word: len(self.tokenizer.encode(f" {word}")))
        room, used = self.tokenizer.room(self.card.max_length), 0
        lines: list[list[str]] = []
        for record in records:
            lines.append([])
            for word in " ".join(record.texts).split():
                if used and used + length(word) > room:
                    yield Record(record.origin, texts=tuple(" ".join(line) for line in lines if line))
                    lines, used = [[]], 0
                lines[-1].append(word)
                used += length(word)
            used += bool(lines[-1])  # The end token after each line.
        if used:
            yield Record(records[-1].origin, texts=tuple(" ".join(line) for line in lines if line))

    def _masked(self, passages: Sequence[Record], draw: random.Random, *, always_mask: bool) -> list[Masked]:
        """The corrupted passages with their original ids. Whole words are chosen, at least one a passage."""
        text, room = self.config.text, self.tokenizer.room(self.card.max_length)
        rows = []
        for passage in passages:
            ids: list[int] = []
            words = []
            for line in passage.texts:
                for tokens in self.tokenizer.encode_words(line):
                    words.append(range(len(ids), min(len(ids) + len(tokens), room)))
                    ids += tokens
                ids.append(text.end_id)
            ids, words = ids[:-1][:room], [word for word in words if word]
            corrupted = list(ids)
            chosen = draw.sample(words, math.ceil(len(words) * self.options.mask_rate))
            for word in chosen:
                fate = 0.0 if always_mask else draw.random()
                for at in word if fate < 0.9 else ():
                    corrupted[at] = text.marker_id if fate < 0.8 else draw.randrange(text.vocab_size)
            rows.append((Marked(corrupted, [at for word in chosen for at in word]), ids))
        return rows

    def _padded(self, rows: Sequence[Masked]) -> tuple[Segment, Tensor]:
        """The corrupted passages, and their original ids [B, L]."""
        length = self.card.max_length
        return self._segment([row for row, _ in rows], length), self.tokenizer.pad([ids for _, ids in rows], length)[0]

    def routes(self) -> list[Route]:
        task = self.card.route_name
        return [Route.of(task, "text", reads=("text",)), *vocabulary_routes(self.config, task)]

    def _segment(self, rows: Sequence[Marked], max_length: int) -> Segment:
        return marked_texts(rows, self.routes()[0], self.tokenizer, max_length)

    def batch(self, records: Sequence[Record], visuals: object) -> Batch:
        masked, originals = self._padded(self._masked(records, random.Random(random.random()), always_mask=False))
        return word_batch(self.config, self.card.route_name, (masked,), originals, self.options.candidates)

    def predict(self, model: UniPerceiver, text: str) -> Tensor:
        """Probabilities [masks, V] of the token at each `[MASK]` in a text."""
        first, *rest = text.split(MASK)
        if not rest:
            raise InputError(f"The text {text[:60]!r} has no {MASK} to fill.")
        row = Marked(self.tokenizer.encode(first.rstrip()), [])
        for part in rest:
            row.marks.append(len(row.ids))
            row.ids.extend([self.config.text.marker_id, *self.tokenizer.encode(part.rstrip())])
        limit = self.config.text.max_length
        if len(row.ids) > self.tokenizer.room(limit):
            raise InputError(f"The text has {len(row.ids)} tokens; this model reads {self.tokenizer.room(limit)}.")
        return model.word_logits([self._segment([row], limit).to(model.device)], self.card).softmax(dim=1).cpu()

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        """Perplexity and accuracy over masked tokens. The same words are masked in every evaluation."""

        def score(rows: Sequence[Masked]) -> tuple[float, int, int]:
            masked, originals = self._padded(rows)
            logits = model.word_logits([masked.to(model.device)], self.card)
            truth = originals[masked.read].to(model.device)
            right = int((logits.argmax(dim=1) == truth).sum())
            return F.cross_entropy(logits, truth, reduction="sum").item(), right, len(truth)

        rows = self._masked(self.samples(records), random.Random(0), always_mask=True)
        loss, right, count = map(sum, zip(*self.map_batches(rows, score), strict=True))
        return Evaluation({"perplexity": math.exp(min(loss / count, 700)), "accuracy": 100 * right / count, "n": count})
