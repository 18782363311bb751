"""Conversations as the tensors that go from the processor to the model. T tiles, S their side, L tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.image_utils import load_image

from uniperceiver.errors import InputError
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.inputs.tiles import check_resolution
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import ModelConfig, TaskCard
from uniperceiver.model.cards import Media
from uniperceiver.segments import SLOT, Tiles
from uniperceiver.tasks import Caption, concatenate
from uniperceiver.tasks.visuals import TileLoader, middle_view

IGNORED = -100
_TASK_TYPES: list[tuple[str, Media]] = [("vqa", "image"), ("vqa", "video"), ("caption", "image"), ("caption", "video")]


def read_messages(messages: Sequence[Any], *, load: bool) -> Conversation:
    """transformers also lets an image be an address or base64, or a bare place that is filled later."""

    def with_source(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "video"):
            return part
        source = part.get("base64") or part.get("image") or part.get("url")
        is_remote = "base64" in part or (isinstance(source, str) and source.startswith(("http://", "https://")))
        if not load or (is_remote and part["type"] == "image"):
            return {**part, part["type"]: load_image(source) if load else ""}
        return part

    def with_sources(message: Any) -> Any:
        parts = message.get("content") if isinstance(message, Mapping) else None
        return {**message, "content": list(map(with_source, parts))} if isinstance(parts, list) else message

    return Conversation.from_messages(list(map(with_sources, messages)))


class Request(NamedTuple):
    asked: Conversation
    kind: str = "vqa"
    media: Media = "image"
    reply: str | None = None
    """The one to learn."""


def encode_chats(
    core: UniPerceiverProcessor,
    requests: Sequence[Request],
    *,
    task: str | None = None,
    crop: float | None = None,
    resolution: int | None = None,
    max_length: int | None = None,
) -> dict[str, Tensor]:
    """The fields of `Chats`, the template's `input_ids` with their mask and, if there are replies, `labels`."""
    tiles, rows = [], []
    for asked, kind, media, reply in requests:
        card = core.config.card(kind, media, task)
        card = replace(card, crop=crop or card.crop, max_length=max_length or card.max_length)
        if resolution is not None:
            check_resolution(resolution, core.image_format, "The resolution")
            card = replace(card, resolution=resolution, enlarge=True)
        replier = Caption(card, core.config, core)
        loader = cast(TileLoader, replier.visuals)
        tiles.append(middle_view(loader.join([loader.views(each) for each in asked.pictures])))
        ((ids, earlier),) = replier.tokens(tiles[-1], [asked.with_instruction(card.prompt)])
        taught = [] if reply is None else replier.reply_ids(reply, card.max_length)
        rows.append(torch.tensor([(*each, 1) for each in zip(ids + taught, earlier + [1] * len(taught), strict=True)]))
    padded, learned, mask = pad_sequence(rows, batch_first=True).unbind(dim=2)
    image_id = core.tokenizer.backend.token_to_id(replier.template.format.image_token)
    input_ids = padded.where(padded != SLOT, image_id or 0).where(mask == 1, core.config.text.end_id)
    types = torch.tensor([_TASK_TYPES.index((each.kind, each.media)) for each in requests])
    chats = dict(zip(Chats._fields, (*concatenate(tiles), types, (padded == SLOT).long()), strict=False))
    is_taught = any(each.reply is not None for each in requests)
    labels = {"labels": input_ids.where(learned == 1, IGNORED)} if is_taught else {}
    return {"input_ids": input_ids, "attention_mask": mask, **chats, **labels}


class Group(NamedTuple):
    """The rows of a batch that go to one task."""

    rows: list[int]
    card: TaskCard
    tiles: Tiles
    ids: list[list[int]]
    """With no padding, and `SLOT` for the image token."""


class Chats(NamedTuple):
    """What the processor of a chat model adds to the usual inputs. Padding may be on either side."""

    tiles: Tensor
    """[B, T, 3, S, S]. Pipelines could not batch `pixel_values` with different numbers of tiles."""
    tile_places: Tensor
    task_type_ids: Tensor
    """[B]: whether a row asks for a caption or an answer, and about an image or a clip."""
    mm_token_type_ids: Tensor
    """[B, L], 1 on the tokens of tiles."""
    template_ids: Tensor | None = None
    """[B, L], the whole prompt, where `input_ids` holds only the user's text."""
    template_mask: Tensor | None = None

    def tokens(self, ids: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The whole prompts and their mask, given the batch's `input_ids` and `attention_mask`."""
        ids, mask = (ids, mask) if self.template_ids is None else (self.template_ids, self.template_mask)
        if ids is None or ids.shape != self.mm_token_type_ids.shape:
            raise InputError("input_ids does not fit the tiles. Pass on all that the processor gives, unchanged.")
        return ids, (torch.ones_like(ids) if mask is None else mask).bool()

    def groups(self, config: ModelConfig, ids: Tensor, mask: Tensor, task: str | None) -> Iterator[Group]:
        places, types = self.tile_places.cpu(), [_TASK_TYPES[each] for each in self.task_type_ids.tolist()]
        order, ids = (places[:, :, 0] == 0).argsort(dim=1, stable=True), ids.where(self.mm_token_type_ids == 0, SLOT)
        for kind, media in dict.fromkeys(types):
            rows = [row for row, each in enumerate(types) if each == (kind, media)]
            at = torch.tensor(rows)[:, None], order[rows]
            tiles, own = Tiles(self.tiles[at], places[at]), [ids[row, mask[row]].tolist() for row in rows]
            yield Group(rows, config.card(kind, media, task), tiles, own)


def text_places(ids: Tensor, mask: Tensor | None, config: ModelConfig) -> list[list[int]]:
    """Where the words and the end token of each plain text [B, L] stand, without any start token or padding."""
    # The tokenizers that have a start token use it as the marker, or open their chat template with it.
    start, found = config.chat.opening[:1] if config.chat else (config.text.marker_id,), []
    for row, real in zip(ids.tolist(), (torch.ones_like(ids) if mask is None else mask).tolist(), strict=True):
        places = [at for at, is_real in enumerate(real) if is_real]
        ends = [count for count, at in enumerate(places, 1) if row[at] == config.text.end_id]
        places = places[: ends[0]] if ends else places
        found.append(places[1:] if len(places) > 1 and row[places[0]] in start else places)
    return found
