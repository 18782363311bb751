"""The encoder's passes as calls of named graphs: what tracing and running must agree on. K beams."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver import comm
from uniperceiver.errors import InputError
from uniperceiver.layers.cache import KVCache
from uniperceiver.model import ModelConfig, TaskCard
from uniperceiver.model.captions import one_view_tokens
from uniperceiver.model.routing import Routing
from uniperceiver.segments import Route, Segment, Tiles, first_tensor

Tensors = Mapping[str, Tensor]

SCORING = "scoring"
"""The graph that has no inputs, and gives the parameters of `UniPerceiver.similarity`."""

FIELDS = {
    "image": {"data": "pixels"},
    "tiles": {"data": "pixels", "tokens": "tokens", "positions": "frames"},
    "target": {"data": "ids", "real": "real"},
    "class": {"data": "ids", "real": "real", "classes": "classes"},
    "marked": {"data": "ids", "real": "real", "read": "read"},
    "prompt": {"data": "ids", "real": "real"},
    "causal": {"data": "ids", "positions": "positions", "groups": "groups", "read": "read"},
    "probe": {"data": "probe_ids", "positions": "probe_positions", "groups": "probe_groups", "read": "read"},
}
"""For each form of segment, the graph input that each of its fields becomes."""

_UNCACHED = {
    ("image",): "image_encoder",
    ("target",): "text_encoder",
    ("class",): "class_encoder",
    ("marked",): "masked_text",
    ("image", "marked"): "question",
}
_PREFILLS = {
    ("image",): "caption_prefill",
    ("image", "prompt"): "prompt_prefill",
    ("tiles", "prompt"): "prompt_prefill",
}


class Call(NamedTuple):
    graph: str
    inputs: Tensors
    segments: Sequence[Segment]
    cached: bool


def form_of(config: ModelConfig, segment: Segment) -> str:
    if segment.modality == "image":
        return "image" if segment.tokens is None else "tiles"
    if segment.attend != "full":
        return "prompt" if segment.groups is None else segment.attend
    if segment.route.attributes.is_target:
        return "class" if config.prompts.label and segment.classes is not None else "target"
    return "pooled" if segment.read is None else "marked"


def words_graph(config: ModelConfig, card: TaskCard) -> str:
    """The graph from features to the logits of all words."""
    if config.vocabulary == "tied":
        return "words"
    known = card.temperature_name in config.temperatures
    return "words" + _weights_of(config, [Route.of_words(card.route_name)]) + f"-{card.temperature_name}" * known


def _weights_of(config: ModelConfig, routes: Iterable[Route]) -> str:
    """Tells apart the graphs that differ only in their experts, by the numbers that folding gave those."""
    folded, keys = config.experts.folded, []
    for route in routes if folded else ():
        towers = {config.expert_tower(route, layer) for layer in range(config.depth)}
        towers |= {config.tower_name(route.modality)} & {"shared"}
        keys += [config.experts.folded_key(route, tower) for tower in sorted(filter(None, towers))]
    return "".join(f"-{folded.index(key) if key in folded else 'missing'}" for key in keys)


class GraphEncoder:
    """Stands in for the `Encoder` of a model with no gates left, and hands each pass to `run`."""

    group: comm.Group = None
    free_rows = 1
    """The graph of a step reads one token for each beam."""

    def __init__(self, config: ModelConfig, run: Callable[[Call], Tensors]) -> None:
        self.config, self._run = config, run

    def routing(self, routes: Iterable[Route]) -> Routing:
        """There is nothing to decide: the routes of a pass pick its graph."""
        return Routing({}, torch.zeros(()))

    def __call__(
        self, segments: Sequence[Segment], routing: Routing, cache: KVCache | None = None, *, project: bool = True
    ) -> Tensor:
        forms = tuple(form_of(self.config, segment) for segment in segments)
        if cache is None:
            kind = _UNCACHED.get(forms)
        else:
            # The first step has no word before its probe, and no past in the layers that the image skips.
            unfilled = any(layer.buffer is None for layer in cache.layers[self.config.text.first_layer :])
            kind = "caption_first_step" if unfilled or forms == ("probe",) else "caption_step"
        return self._call(kind, segments, cache)["features" if project else "states"]

    def encode_tiles(self, tiles: Tiles, task: str) -> Tiles:
        """The graph that reads a prompt holds the image tower too."""
        return tiles

    def prefill(self, segments: Sequence[Segment], routing: Routing, cache: KVCache) -> None:
        if self.config.chat and (image := segments[0]).tokens is None:
            frames = 1 if first_tensor(image.data).dim() == 4 else first_tensor(image.data).shape[1]
            tokens = torch.tensor(one_view_tokens(self.config, frames)).expand(image.batch, -1)
            places = torch.arange(frames).expand(image.batch, -1)
            segments = [replace(self._complete(image), tokens=tokens, positions=places), *segments[1:]]
        self._call(_PREFILLS.get(tuple(form_of(self.config, segment) for segment in segments)), segments, cache)
        # The graph has one group. Those of the first release, which read no prompt, do not give this output.
        nothing = torch.ones(segments[0].batch, 1, 0, dtype=torch.bool)
        cache.visible = (nothing if cache.visible is None else cache.visible).expand(-1, cache.groups, -1)

    def _call(self, kind: str | None, segments: Sequence[Segment], cache: KVCache | None) -> Tensors:
        if kind is None:
            forms = " and ".join(form_of(self.config, segment) for segment in segments)
            raise InputError(f"An exported model cannot run this pass ({forms}). Use the model that it came from.")
        segments = [self._complete(segment) for segment in segments]
        inputs = {
            name: value
            for segment in segments
            for field, name in FIELDS[form_of(self.config, segment)].items()
            if (value := getattr(segment, field)) is not None
        }
        if cache is not None and cache.visible is not None:
            inputs["visible"] = cache.visible
            pasts = {at: each for at, each in enumerate(cache.layers) if each.buffer is not None}
            inputs |= {f"past.{at}": each.buffer[:, :, :, : each.length] for at, each in pasts.items()}  # type: ignore[index]
        graph = kind + _weights_of(self.config, dict.fromkeys(segment.route for segment in segments))
        outputs = self._run(Call(graph, inputs, segments, cache is not None))
        if cache is not None:
            cache.visible = outputs.get("next_visible")
            for at, layer in enumerate(cache.layers):
                layer.buffer = outputs.get(f"present.{at}")
                layer.length = 0 if layer.buffer is None else layer.buffer.shape[3]
        return outputs

    def _complete(self, segment: Segment) -> Segment:
        """Fill in what a graph needs, and make the checks that tracing leaves behind."""
        config, data = self.config, segment.data
        fields = FIELDS[form_of(config, segment)]
        unread = [name for name in ("positions", "groups", "read") if name not in fields]
        if not isinstance(data, Tensor) or any(getattr(segment, name) is not None for name in unread):
            raise InputError("An exported model reads plain pixels and texts only. Use the model that it came from.")
        if segment.modality == "image":
            clips, size, frames = data[:, None] if data.dim() == 4 else data, config.image.size, config.image.max_frames
            if clips.shape[2:] != (3, size, size) or (clips.shape[1] > frames and segment.tokens is None):
                raise InputError(
                    f"Pixels have shape {list(data.shape)}, but this model reads [batch, 3, {size}, {size}] "
                    f"or clips of at most {frames} such frames."
                )
            return replace(segment, data=clips.float(), tiles=None)
        if "real" not in fields:
            return segment
        if data.shape[1] > config.text.max_length:
            raise InputError(
                f"A text has {data.shape[1]} tokens, but this model reads at most {config.text.max_length}."
            )
        real = torch.ones_like(data, dtype=torch.bool) if segment.real is None else segment.real
        return replace(segment, data=data.long(), real=real)
