"""Reading a document into a JSON object of the user's own fields."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

from uniperceiver.data.records import Record
from uniperceiver.errors import InputError
from uniperceiver.fields.blanks import blank_page
from uniperceiver.fields.confidence import Extraction, KnownValues, Reading, extraction, fit_calibration, fit_known
from uniperceiver.fields.schema import Schema, conform
from uniperceiver.fields.scores import field_scores, judge, summary
from uniperceiver.fields.values import leaves, parse
from uniperceiver.generation.grammar import Grammar
from uniperceiver.generation.reply import Reply
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.inputs.members import member
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.tasks.base import Evaluation
from uniperceiver.tasks.replies import Replying, warn_of_cut
from uniperceiver.tasks.visuals import Visual

BLANK = "a blank page"
_FOLDS = 5
_DOCUMENTS_PER_BLANK, _MOST_BLANKS = 30, 30


class Fields(Replying):
    need = "fields"
    main_metric = "accuracy"
    known: KnownValues | None = None
    cross_fitted: dict[Record, Extraction] = {}
    """The documents that it was just calibrated on, each judged by a fit to the others, so that they can be scored."""

    @cached_property
    def schema(self) -> Schema:
        return json.loads(self.card.schema)

    @cached_property
    def grammar(self) -> Grammar:
        assert self.config.chat is not None
        text = self.config.text
        return Grammar(self.schema, self.config.chat.reply_prefix, self.tokenizer.backend, text.end_id, text.vocab_size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "grammar"}  # It cannot be pickled.

    def truth(self, record: Record) -> Any:
        return conform(record.fields, self.schema, self.schema)

    def references(self, record: Record) -> Sequence[str]:
        return [json.dumps(self.truth(record), ensure_ascii=False)]

    def samples(self, records: Sequence[Record]) -> Sequence[Record]:
        """With a few pictures that hold nothing, if the schema lets a model say so."""
        for record in records:
            if (text := self.misfit(record)) is not None:
                raise InputError(f"{record.origin} does not fit the schema, at the end of: {text[-120:].strip()}")
        count = min(3 + len(records) // _DOCUMENTS_PER_BLANK, _MOST_BLANKS, len(records) // 4)
        blanks = [Record(BLANK, member(__file__, f"blank{at}.png", blank_page(at)), fields={}) for at in range(count)]
        return [*records, *(each for each in blanks if self.misfit(each) is None)]

    def misfit(self, record: Record) -> str | None:
        return self.grammar.misfit(self.reply_ids(self.references(record)[0]))

    def new_reply(self, generator: Any = None) -> Reply:
        follower = self.grammar.follower()
        return Reply(self.card.decoding, self.config.text.end_id, [follower], generator, follower.forced)

    def read_documents(self, model: UniPerceiver, visuals: Sequence[Visual]) -> list[Reading]:
        asked = [Conversation.about(None, self.card.prompt)] * len(visuals)
        return [self._reading(reply) for reply in self.replies(model, visuals, asked)]

    def _reading(self, reply: Reply) -> Reading:
        pieces = self.grammar.pieces(reply.tokens)
        fields, spans = parse(b"".join(pieces))
        tokens = list(zip(accumulate(map(len, pieces)), pieces, reply.logprobs, strict=True))
        logprobs = [
            sum(logprob for end, piece, logprob in tokens if end > span.start and end - len(piece) < span.stop)
            for span in spans
        ]
        return Reading(fields, dict(zip(leaves(fields), logprobs, strict=False)), reply.finish_reason)

    def extraction(self, reading: Reading) -> Extraction:
        if self.known is None:
            return extraction(reading, self.card.calibration)
        return extraction(reading, self.known.calibration, self.known.fields)

    def result(self, reply: Reply) -> Extraction:
        return self.extraction(self._reading(reply))

    def calibrate(self, taught: Sequence[Record], held_out: Sequence[Record], readings: Sequence[Reading]) -> None:
        """Learn how to judge its values, and which to replace, from its `readings` of the `held_out` documents."""
        truths = [self.truth(each) for each in held_out]
        labels = [self.truth(each) for each in taught]

        def fit(rows: Sequence[int]) -> KnownValues:
            own = [readings[row] for row in rows], [truths[row] for row in rows]
            fields = fit_known(*own, labels)
            return KnownValues(self.card.name, self.card.trained_on, fields, fit_calibration(*own, fields))

        rows, self.cross_fitted = range(len(held_out)), {}
        for fold in range(min(_FOLDS, len(rows))):
            known = fit([row for row in rows if row % _FOLDS != fold])
            for row in rows[fold::_FOLDS]:
                self.cross_fitted[held_out[row]] = extraction(readings[row], known.calibration, known.fields)
        known = fit(rows)
        self.known = known if known.fields else None
        self.card = replace(self.card, calibration=fit_calibration(readings, truths), has_known_values=bool(self.known))

    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        new = [each for each in records if each not in self.cross_fitted]
        readings = list(chain(*self.map_batches(new, lambda some: self.read_documents(model, self.load(some)))))
        results = self.cross_fitted | dict(zip(new, map(self.extraction, readings), strict=True))
        found = [results[each] for each in records]
        warn_of_cut(found)
        judged = [judge(each, self.truth(record)) for each, record in zip(found, records, strict=True)]
        rows = [
            {
                "file": str(record.file),
                **{key: value for key, value in each._asdict().items() if key != "familiar"},
                "wrong": {x.pointer: {"read": x.found, "label": x.expected} for x in own if not x.is_right},
            }
            for record, each, own in zip(records, found, judged, strict=True)
        ]
        text = summary([str(record.key) for record in records], judged)
        return Evaluation({**field_scores(judged), "n": len(records)}, rows, text, readings)
