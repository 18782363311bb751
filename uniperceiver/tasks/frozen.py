"""What frozen layers make of a picture or a text. No task changes it, so it is computed once and kept in a store."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal
from uuid import uuid4

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver.kernels.library import kernels
from uniperceiver.layers.cache import KVCache
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import PromptConfig, captions, evaluating
from uniperceiver.model.encoder import Encoder
from uniperceiver.model.roles import Role
from uniperceiver.model.weight_cache import WeightCache
from uniperceiver.moe.matmul import joined
from uniperceiver.segments import PAD, EncodedImage, Segment, States, Tiles, Visual
from uniperceiver.store import FORMAT_VERSION, DiskStore, Entry, Store
from uniperceiver.tasks.visuals import concatenate

Part = Literal["tower", "prefix", "texts"]
"""The image tower up to its first experts; a chat model's base weights on the pictures' tokens; and the text tower up
to its first experts."""

_TEXTS_AT_ONCE = 32


def weights_of(model: UniPerceiver, part: Part) -> list[str]:
    """The names of those on which the entries of a part depend."""
    config, layer = model.config, model.config.states_layer("image" if part == "tower" else "text")
    borrows_from_text = config.lead != "learned" or config.share_embed_norm

    def is_needed(role: Role) -> bool:
        is_below = role.place == "blocks" and (part == "prefix" or layer is None or (role.layer or 0) < layer)
        if part != "tower":
            return role.tower == "text" and role.expert is None and (is_below or role.place == "embeddings")
        if role.place == "embeddings":
            return role.tower == "image" or borrows_from_text
        if role.place == "connector":
            return layer == config.text.first_layer
        is_pooling = role.place == "heads" and layer is None and role.part != "projection"
        return role.tower == "image" and (is_below or is_pooling)

    return [name for name, role in sorted(model.roles.items()) if is_needed(role)]


def frozen_parts(model: UniPerceiver, learning: Collection[str] | None = None) -> list[Part]:
    """Those that the model has. In a run, those that have none of the parameters that are `learning`."""
    config, text = model.config, model.config.text
    if not isinstance(model.encoder, Encoder) or config.image.tower is None or config.prompts.input_length:
        return []
    stands_alone = config.lead == "learned" and not text.lead_tokens and config.prompts == PromptConfig()
    has_lower_layers = (config.states_layer("text") or 0) > max(text.first_layer, text.target_first_layer)
    has: dict[Part, object] = {
        "tower": config.states_layer("image") != config.image.first_layer,
        "prefix": config.chat and config.states_layer("image") == text.first_layer and not config.experts.folded,
        # A GPU computes the states of a text in less time than it would take to read them.
        "texts": learning is not None
        and model.device.type == "cpu"
        and text.tower
        and stands_alone
        and has_lower_layers,
    }
    return [part for part in has if has[part] and set(learning or ()).isdisjoint(weights_of(model, part))]


class Frozen:
    """Gives inputs back with the work of the frozen `parts` done. `dtype` is that of autocast, or fp32 for none."""

    def __init__(
        self, model: UniPerceiver, store: Store, parts: Collection[Part], dtype: torch.dtype = torch.float32
    ) -> None:
        self.model, self.store, self.dtype = model, store, dtype
        self.parts = {part: list(map(model.get_parameter, weights_of(model, part))) for part in parts}
        self._digests = {part: WeightCache[None, str]() for part in parts}

    def name(self, part: Part, task: str) -> str:
        """Stands for everything but the input on which an entry depends."""
        config, known = self.model.config, self._digests[part].valid_for(self.parts[part])
        if not known:
            weights = (digest("", each.detach().float()) for each in self.parts[part])
            known[None] = digest(list(weights)) if isinstance(self.store, DiskStore) else uuid4().hex
        side: Any = "image" if part == "tower" else "text"
        tower = replace(config.image, max_frames=1) if part == "tower" else config.text
        shape = replace(tower, feature_dropout=0.0), config.shape(side), config.lead, config.text.lead_id
        layers = config.states_layer(side) if part != "prefix" else None, config.text.first_layer
        rounding = kernels() if self.model.is_int8(task) else None
        precision = rounding.name if rounding else (self.dtype, self.model.dtype, self.model.device.type)
        return digest((FORMAT_VERSION, part, known[None], shape, layers, precision))

    def keys(self, visuals: Sequence[Visual], task: str, *, with_keys: bool) -> list[str]:
        """Of pixels. `with_keys` asks for the keys and values of a tower that text reads, beside its pooled output."""
        name = self.name("tower", task), with_keys and self.model.config.states_layer("image") is None
        return [digest(name, *([each] if isinstance(each, Tensor) else each)) for each in visuals]

    def visuals(self, visuals: Sequence[Visual], task: str, *, with_keys: bool, needed: bool = False) -> list[Visual]:
        """With what the image tower makes of tiles and stills, in place of their pixels."""
        rows = [at for at, each in enumerate(visuals) if "tower" in self.parts and _is_encodable(each)]
        own = [visuals[at] for at in rows]

        def encode(missing: list[int]) -> list[Entry]:
            return self._through_tower([own[at] for at in missing], task, with_keys)

        entries = self._kept(self.keys(own, task, with_keys=with_keys), encode, needed) if rows else []
        done = {at: as_visual(entry).to(self.model.device) for at, entry in zip(rows, entries, strict=True)}
        return [done.get(at, each) for at, each in enumerate(visuals)]

    def pictures(self, image: Segment) -> Segment:
        """A conversation's first segment as its keys and values, if its tiles are encoded and it meets no experts."""
        config, data, tokens, tiles = self.model.config, image.data, image.tokens, image.tiles
        is_shared = "prefix" in self.parts and (
            config.experts.router == "none" or not config.experts.apply_to(image.route)
        )
        if not (is_shared and isinstance(data, States) and len(image)) or image.read is not None:
            return image
        if tokens is None or tiles is None:  # It is pooled, as in search, and no text follows it.
            return image
        real, name = tokens != PAD, self.name("prefix", image.route.task)
        keys = [digest(name, tokens[at][real[at]], data.states[at][tiles[at]]) for at in range(len(image))]

        def encode(rows: list[int]) -> list[Entry]:
            cache, some, encoder = KVCache(config.depth, room=0), image[torch.tensor(rows)], self.model.encoder
            with evaluating(self.model), self._precision(image.route.task):
                encoder.prefill([some.to(self.model.device)], encoder.prepared.base_routing(image.route), cache)
            own = zip(rows, cache.stacked(), strict=True)
            return [{"keys_values": each[..., : real[row].sum(), :]} for row, each in own]

        found = [entry["keys_values"].to(self.model.device) for entry in self._kept(keys, encode)]
        padded = joined([F.pad(each, (0, 0, 0, real.shape[1] - each.shape[3]))[None] for each in found])
        return Segment(EncodedImage(padded.new_empty(len(image), 0), padded), image.route, "causal", real)

    def texts(self, texts: Segment) -> Segment:
        """Target texts [B, L], padded on the right, to `States` [B, L, D]."""
        if "texts" not in self.parts or not len(texts):
            return texts
        assert isinstance(texts.data, Tensor)
        real = torch.ones_like(texts.data, dtype=torch.bool) if texts.real is None else texts.real
        name = self.name("texts", texts.route.task)

        def encode(rows: list[int]) -> list[Entry]:
            with evaluating(self.model), self._precision(texts.route.task):
                parts = [
                    self.model.encoder.encode_text(texts[each]) for each in torch.tensor(rows).split(_TEXTS_AT_ONCE)
                ]
            whole = torch.cat([each.states for each in parts]).float()
            return [{"states": each[real[row]]} for row, each in zip(rows, whole, strict=True)]

        entries = self._kept([digest(name, ids[mask]) for ids, mask in zip(texts.data, real, strict=True)], encode)
        states = torch.zeros(*real.shape, self.model.config.shape("text").width)
        states[real] = torch.cat([entry["states"] for entry in entries])
        return replace(texts, data=States(states), real=None if real.all() else real)

    def _kept(self, keys: list[str], make: Callable[[list[int]], list[Entry]], needed: bool = False) -> list[Entry]:
        """The entry of each key. `make` gives those that the store lacks, from their places among the keys."""
        found = {key: entry for key in dict.fromkeys(keys) if (entry := self.store.get(key)) is not None}
        missing = {key: at for at, key in enumerate(keys) if key not in found}
        for key, entry in zip(missing, make(list(missing.values())) if missing else (), strict=True):
            self.store.put(key, found.setdefault(key, entry), needed=needed)
        return [found[key] for key in keys]

    def _through_tower(self, visuals: list[Visual], task: str, with_keys: bool) -> list[Entry]:
        encoder, dtype, whole = self.model.encoder, self.model.dtype, concatenate(visuals)
        with evaluating(self.model), self._precision(task):
            if isinstance(whole, Tiles):
                places = [each.places for each in visuals if isinstance(each, Tiles)]
                states = encoder.encode_tiles(whole, task).values.to(dtype).split([len(each) for each in places])
                return [{"values": x[:, : at.shape[1]], "places": at} for x, at in zip(states, places, strict=True)]
            encoded = encoder.encode_image(Segment(whole, captions.image_route(task)).to(self.model.device))
        tensors = {"states" if isinstance(encoded, States) else "pooled": encoded[0].to(dtype)}
        if isinstance(encoded, EncodedImage) and with_keys:
            halves = isinstance(self.store, DiskStore) and encoded.keys_values.dtype == torch.float32
            tensors["keys_values"] = encoded.keys_values.half() if halves else encoded.keys_values
        parts = [each.split([len(views) for views in visuals]) for each in tensors.values()]
        return [dict(zip(tensors, own, strict=True)) for own in zip(*parts, strict=True)]

    def _precision(self, task: str) -> AbstractContextManager[Any]:
        casts = self.dtype != torch.float32 and not self.model.is_int8(task)
        return torch.autocast(self.model.device.type, self.dtype if casts else None, enabled=casts)


def as_visual(entry: Entry) -> Visual:
    if "places" in entry:
        return Tiles(entry["values"], entry["places"])
    if "states" in entry:
        return States(entry["states"])
    pooled = entry["pooled"]
    return EncodedImage(pooled, entry.get("keys_values", pooled.new_empty(len(pooled), 0, 2, 0, 0, 0)))


def digest(settings: object, *tensors: Tensor) -> str:
    hashed = hashlib.sha256(repr(settings).encode())
    for each in tensors:
        hashed.update(repr(each.shape).encode())
        hashed.update(each.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]


def _is_encodable(visual: Visual) -> bool:
    if isinstance(visual, Tiles):
        return not isinstance(visual.data, States) and bool(visual.places.any())
    return isinstance(visual, Tensor) and visual.shape[1] == 1
