"""What all tasks that reply in words share. A caption, an answer and a class name each end a short conversation."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from uniperceiver.data.records import Record
from uniperceiver.errors import InputError
from uniperceiver.generation.loop import Decoder, Decoders
from uniperceiver.generation.reply import FinishReason, Reply
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.template import ChatTemplate, Tokens
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import captions
from uniperceiver.segments import Batch, Route, Segment, Tiles
from uniperceiver.tasks.base import Task
from uniperceiver.tasks.candidates import vocabulary_routes, word_batch
from uniperceiver.tasks.visuals import TooManyTiles, Visual, middle_view, over_views, view_batches

_MARKUP = 64
"""More tokens than a template puts around a message or a tile."""

logger = logging.getLogger(__name__)


class GeneratedText(str):
    """A text that the model wrote. `logprobs` has a value for each of its tokens, and for the end token."""

    finish_reason: FinishReason | None = None
    logprobs: tuple[float, ...] = ()
    familiar: bool | None = None

    @classmethod
    def of(cls, text: str, reply: Reply) -> "GeneratedText":
        result = cls(text)
        result.finish_reason, result.logprobs = reply.finish_reason, reply.logprobs
        return result

    def following(self, text: str) -> "GeneratedText":
        """The whole of which this is the last piece."""
        result = GeneratedText(text + self)
        vars(result).update(vars(self))
        return result


def warn_of_cut(texts: Sequence[object]) -> None:
    if cut := sum(getattr(text, "finish_reason", None) == "length" for text in texts):
        logger.warning(
            "%d of %d replies did not end: they looped, or hit the limit that --max-tokens or DECODE.MAX_TOKENS sets.",
            *(cut, len(texts)),
        )


class Replying(Task):
    """Subclasses say what is asked about a record, and which replies are right."""

    reads_image_with_text = True
    replies_in_words = True

    def conversation(self, record: Record) -> Conversation:
        """Up to and including the message that is to be answered."""
        return Conversation.about(record.file, self.card.prompt)

    @abstractmethod
    def references(self, record: Record) -> Sequence[str]:
        """All its right replies."""

    def taught_replies(self, record: Record) -> Sequence[str]:
        """Those that one training step learns."""
        return self.references(record)

    def routes(self) -> list[Route]:
        name = self.card.route_name
        return [captions.image_route(name), captions.word_route(name), *vocabulary_routes(self.config, name)]

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.config.tile_tokens)

    def reply_ids(self, text: str, most: int | None = None) -> list[int]:
        """With the end token, and at `most` so many."""
        prefix = self.config.chat.reply_prefix if self.config.chat else ""
        return [*self.tokenizer.encode(prefix + text)[: most and most - 1], self.config.text.end_id]

    def tokens(self, tiles: Tiles, conversations: Sequence[Conversation]) -> list[Tokens]:
        rows = zip(conversations, tiles.grids(), strict=True)
        # The pictures of another rank's rows are blank. What they would take up changes no count of predictions.
        return [self.template.encode(each, grids or [[(0, 0)]] * len(each.pictures)) for each, grids in rows]

    def prefix(self, visuals: Visual, conversations: Sequence[Conversation]) -> list[Segment]:
        """The segments that the replies follow."""
        config, name = self.config, self.card.route_name
        if isinstance(visuals, Tiles):
            return captions.conversation_segments(
                config, name, visuals, [x.ids for x in self.tokens(visuals, conversations)]
            )
        prompts = [self.tokenizer.encode(each.messages[-1].text) for each in conversations]
        return [Segment(visuals, captions.image_route(name)), *captions.prompt_segments(config, name, prompts)]

    def batch(self, records: Sequence[Record], visuals: Visual | None) -> Batch:
        """All the replies to one conversation are packed behind one copy of it."""
        assert visuals is not None
        config, name, asked = self.config, self.card.route_name, [self.conversation(each) for each in records]
        replies = [
            [self.reply_ids(text, self.card.max_length) for text in self.taught_replies(record)] for record in records
        ]
        (image, *prompt), (words, labels) = self.prefix(visuals, asked), captions.teacher_forced(config, name, replies)
        inputs = [self.shifted(image), *prompt]
        if isinstance(visuals, Tiles) and any(message.role == "assistant" for x in asked for message in x.messages):
            inputs, earlier = captions.with_earlier_turns(inputs, self.tokens(visuals, asked))
            labels = torch.cat([earlier, labels], dim=1)
        return word_batch(config, name, (*inputs, *words), labels, self.options.candidates)

    def new_reply(self, generator: torch.Generator | None = None) -> Reply:
        return Reply(self.card.decoding, self.config.text.end_id, generator=generator)

    def begin(
        self,
        decoders: Decoders,
        model: UniPerceiver,
        visuals: Sequence[Visual],
        conversations: Sequence[Conversation],
        generator: torch.Generator | None = None,
    ) -> list[Reply]:
        """Let a reply to each conversation join a batch. Those with equally many tiles are read together, unpadded."""
        replies: dict[int, Reply] = {}
        visuals = self.through_tower(visuals) if self.config.chat else visuals
        decoder = decoders.get(model.batch_key(self.card), lambda: model.decoder(self.card))
        for views, owners in view_batches([middle_view(each) for each in visuals], self.group):
            joining = [self.new_reply(generator) for _ in owners]
            decoders.make_room(decoder, len(joining))
            decoder.add(self.encoded(model, views, [conversations[owner] for owner in owners]), joining)
            replies = dict(zip(owners, joining, strict=True)) | replies
            if not self.config.image.connector:  # Other numbers of frames cannot join this batch.
                decoder.finish()
        return [replies[index] for index in range(len(visuals))]

    def replies(
        self,
        model: UniPerceiver,
        visuals: Sequence[Visual],
        conversations: Sequence[Conversation],
        generator: torch.Generator | None = None,
    ) -> list[Reply]:
        replies = self.begin(decoders := Decoders(), model, visuals, conversations, generator)
        decoders.finish()
        return replies

    def result(self, reply: Reply) -> Any:
        """What a prediction gives for a finished reply."""
        return GeneratedText.of(self._text(reply), reply)

    def generate(
        self,
        model: UniPerceiver,
        visuals: Sequence[Visual],
        conversations: Sequence[Conversation],
        generator: torch.Generator | None = None,
    ) -> list[GeneratedText]:
        replies = self.replies(model, visuals, conversations, generator)
        return [GeneratedText.of(self._text(reply), reply) for reply in replies]

    def stream(
        self, model: UniPerceiver, visual: Visual, conversation: Conversation, generator: torch.Generator | None = None
    ) -> Iterator[GeneratedText]:
        """One reply in pieces, as they become final. The last has the `finish_reason`."""
        decoder, decoding, shown = model.decoder(self.card), self.card.decoding, ""
        reply = self.new_reply(generator)
        decoder.add(self.encoded(model, middle_view(visual), [conversation]), [reply])
        while reply.finish_reason is None:
            # A character whose bytes are spread over several tokens waits for the last of them.
            text = self._text(reply).rstrip("\ufffd").rstrip()
            if decoding.beams == 1 and len(text) > len(shown):
                yield GeneratedText.of(text[len(shown) :], reply)
                shown = text
            decoder.step()
        yield GeneratedText.of(self._text(reply)[len(shown) :], reply)

    def probabilities(
        self,
        model: UniPerceiver,
        visuals: Sequence[Visual],
        conversations: Sequence[Conversation],
        texts: Sequence[str],
    ) -> Tensor:
        """[n, texts]: how likely the model is to reply with each text rather than the others, over all views."""
        decoder = Decoder(model.encoder, self.card.route_name, model.word_scorer(self.card))
        ids = [self.reply_ids(text) for text in texts]

        def shares(views: Visual, owners: list[int]) -> Tensor:
            prefix = self.encoded(model, views, [conversations[owner] for owner in owners])
            return decoder.log_likelihoods(prefix, ids).softmax(dim=1)

        return torch.stack([rows.mean(dim=0) for rows in over_views(visuals, shares, self.group)]).cpu()

    def check_fits(self, record: Record) -> None:
        """Refuse a record that, with its pictures, is longer than the model has positions."""
        most, asked, texts = self.config.text.max_length, self.conversation(record), self.references(record)
        room = self.card.max_length if self.card.max_length < most else math.inf  # A lower one asks for cutting.
        if self._most_tokens(asked) + min(max(map(_bytes, texts), default=0), room) < most:
            return
        reply = min(max((len(self.tokenizer.encode(text)) + 1 for text in texts), default=0), room)
        pictures = self.visuals.views_of_all(record.files) if self.config.chat else []
        for error in (each for each in pictures if isinstance(each, TooManyTiles)):
            raise InputError(f"{record.origin}: {error}")
        readable = [each for each in pictures if not isinstance(each, InputError)]
        tiles = self.visuals.join(readable) if len(readable) == len(pictures) else None
        prompt = len(self.tokens(tiles, [asked])[0].ids) if isinstance(tiles, Tiles) else 0
        if prompt + reply > most:
            raise InputError(
                f"{record.origin} has {prompt + reply:,} tokens, but the model reads at most {most:,}. Shorten it, "
                "or remove it."
            )

    def _most_tokens(self, asked: Conversation) -> int:
        """An upper bound that needs no picture to be decoded."""
        if not self.config.chat:
            return 0
        tiles = max(math.ceil(self.card.resolution / self.config.image.size) ** 2 + 1, self.card.clips.frames)
        pages = sum(len(pages_of(each)) for each in asked.pictures)
        texts = sum(_bytes(each.text) + _MARKUP for each in asked.messages)
        return texts + pages * tiles * (self.config.tile_tokens + _MARKUP)

    def encoded(self, model: UniPerceiver, visuals: Visual, conversations: Sequence[Conversation]) -> list[Segment]:
        image, *texts = self.prefix(visuals, conversations)
        # Ranks that split the weights must all make the same passes, so there the tiles stay as they are.
        if isinstance(visuals, Tiles) and model.encoder.group is None:
            image = replace(image, data=model.encoder.encode_tiles(visuals, self.card.route_name).data)
            image = self.cache.pictures(image)
        return [each.to(model.device) for each in (image, *texts)]

    def _text(self, reply: Reply) -> str:
        return self.tokenizer.decode(reply.tokens).strip()


def _bytes(text: str) -> int:
    """No text has more tokens."""
    return len(text.encode(errors="replace")) + 1
