"""The one transformer block: pre-norm attention and MLP over spans, each with the weights of its route."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.layers.attention import KeysValues, LayerCache, attend, join, split_heads, summarize
from uniperceiver.layers.choices import Choices
from uniperceiver.layers.layout import Span
from uniperceiver.moe import MLP, Decision, FusedExperts, Load, TokenMoE
from uniperceiver.moe.fused import Choice, Projection


class Branch(nn.Module):
    """One tower's weights in one block."""

    def __init__(
        self,
        width: int,
        heads: int,
        qkv: Projection,
        out: Projection,
        mlp: MLP | TokenMoE,
        *,
        norm_eps: float,
        layer_scale: bool,
    ) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        """Of the attention that is computed here, which is a part of the whole where ranks split the heads."""
        self.norm1, self.norm2 = nn.LayerNorm(width, norm_eps), nn.LayerNorm(width, norm_eps)
        self.qkv, self.out, self.mlp = qkv, out, mlp
        self.scale1 = nn.Parameter(torch.ones(width)) if layer_scale else None
        self.scale2 = nn.Parameter(torch.ones(width)) if layer_scale else None

    def merge(self, choices: Choices) -> Choices:
        """Turn decisions into dense weights, to use them many times."""
        if isinstance(self.mlp, TokenMoE):
            return choices
        projections = (self.qkv, self.out, self.mlp.up, self.mlp.down)
        return Choices(*map(_merged, projections, choices))

    def project(self, x: Tensor, choice: Choice, rows: slice | None) -> tuple[Tensor | None, KeysValues]:
        """The queries of `rows` (None for no queries), and the keys and values of all of x [B, L, D]."""
        x = self.norm1(x)
        if rows == slice(None):
            queries, keys, values = split_heads(self.qkv(x, choice), self.heads, 3)
            return queries, (keys, values)
        choice = _merged(self.qkv, choice)
        keys, values = split_heads(self.qkv(x, choice, slice(self.width, None)), self.heads, 2)
        if rows is None:
            return None, (keys, values)
        return split_heads(self.qkv(x[:, rows], choice, slice(self.width)), self.heads, 1)[0], (keys, values)

    def update(
        self, stream: "Stream", queries: Tensor, memory: KeysValues, dropout: float, paths: Tensor | None
    ) -> tuple[Tensor, Load | None]:
        """Add both sub-layers to the wanted rows of a stream. `paths` [2, B, 1, 1] drops either for whole samples."""
        span, states, choices, rows, _ = stream
        assert states is not None and rows is not None
        mask = None if span.mask is None else span.mask[:, :, rows]

        def add(x: Tensor, change: Tensor, scale: Tensor | None, index: int) -> Tensor:
            change = F.dropout(change, dropout) if dropout else change
            if paths is not None:
                scale = paths[index] if scale is None else paths[index] * scale
            if not torch.is_grad_enabled() and change.dtype == x.dtype:  # The same values, in no new memory.
                return (change if scale is None else change.mul_(scale)).add_(x)
            return x + (change if scale is None else change * scale)

        x = add(states[:, rows], self.out(attend(queries, memory, mask), choices.out), self.scale1, 0)
        if isinstance(self.mlp, MLP):
            return add(x, self.mlp(self.norm2(x), choices.up, choices.down), self.scale2, 1), None
        # Values stand for the positions in the summary, because a cache and an encoded image hold nothing else of them.
        context = summarize(memory[1], mask) if self.mlp.reads_context else None
        change, load = self.mlp(self.norm2(x), None if span.real is None else span.real[:, rows], context)
        return add(x, change, self.scale2, 1), load


def _merged(projection: Projection, choice: Choice) -> Choice:
    return projection.merge(choice) if isinstance(projection, FusedExperts) and isinstance(choice, Decision) else choice


class Stream(NamedTuple):
    """One span on its way through one block."""

    span: Span
    states: Tensor | None
    """[B, L, D]. None if the span has not entered the stack yet, or if `memory` stands in for it."""
    choices: Choices
    rows: slice | None
    """The positions whose new states are wanted. With None it only offers its keys and values."""
    memory: KeysValues | None = None


class Block(nn.Module):
    """Spans meet in attention; everything else is done by the branch of each span's modality.

    Args:
        branches: keyed `image` or `text` for a modality's own tower, and `shared` for the rest.
        prompts: the number of learned key/value rows, keyed `input` and, if targets have their own, `target`.
        normalize_image_memory: text reads the image's keys and values normalised per head. A pretrained tower's
            have scales that a new text side would spend much of a short run adapting to.
    """

    def __init__(
        self,
        branches: Mapping[str, Branch],
        width: int,
        *,
        prompts: Mapping[str, int],
        dropout: float = 0.0,
        drop_path: float = 0.0,
        normalize_image_memory: bool = False,
    ) -> None:
        super().__init__()
        self.towers = nn.ModuleDict(branches)
        self.prompts = nn.ParameterDict({side: nn.Parameter(torch.zeros(n, width)) for side, n in prompts.items()})
        self.dropout, self.drop_path, self.normalize_image_memory = dropout, drop_path, normalize_image_memory

    def branch(self, modality: str) -> Branch:
        branch = self.towers[modality if modality in self.towers else "shared"]
        assert isinstance(branch, Branch)
        return branch

    def merge(self, modality: str, choices: Choices) -> Choices:
        return self.branch(modality).merge(choices)

    def forward(
        self, streams: list[Stream], prompt: str | None = None, cache: LayerCache | None = None, probes: int = 0
    ) -> tuple[list[Tensor | None], list[Load]]:
        """The new states [B, rows, D] of each stream, or None where none were asked for; and any token router's loads.

        The last `probes` positions stay out of `cache`. Once it holds a past, there is one stream, which attends to it.
        """
        queries: dict[int, Tensor] = {}
        own: dict[int, KeysValues] = {}
        offered: dict[int, KeysValues] = {}
        for index, (span, states, choices, rows, memory) in enumerate(streams):
            if states is not None:
                asked, memory = self.branch(span.route.modality).project(states, choices.qkv, rows)
                own[index] = memory
                if asked is not None:
                    queries[index] = asked
                if self.normalize_image_memory and span.route.modality == "image":
                    memory = (
                        F.layer_norm(memory[0], memory[0].shape[-1:]),
                        F.layer_norm(memory[1], memory[1].shape[-1:]),
                    )
            if memory is not None:
                offered[index] = memory
        if not offered:
            return [None] * len(streams), []

        first = min(own or offered)
        sample = offered[first][0]
        continues = cache is not None and cache.buffer is not None
        front = [] if continues or prompt is None else [self._prompt(prompt, streams[first], sample.shape[0])]
        past = None
        if cache is not None:
            everything = join([*front, *offered.values()], sample.dtype)
            past = cache.extend(everything, everything[0].shape[2] - probes)

        paths = None
        if self.training and self.drop_path:
            survival = 1 - self.drop_path
            paths = torch.empty(2, len(sample), 1, 1, device=sample.device).bernoulli_(survival) / survival
        outputs: list[Tensor | None] = [None] * len(streams)
        loads = []
        for index, asked in queries.items():
            span = streams[index].span
            sources = own if span.route.modality == "image" else offered
            memory = past if continues else join([*front, *(sources[seen] for seen in span.sees)], asked.dtype)
            assert memory is not None
            branch = self.branch(span.route.modality)
            # A frozen tower cannot adapt to noise, and must give what its cached outputs would.
            learns = self.training and any(parameter.requires_grad for parameter in branch.parameters())
            noise = (self.dropout, paths) if learns else (0.0, None)
            outputs[index], load = branch.update(streams[index], asked, memory, *noise)
            loads += [] if load is None else [load]
        return outputs, loads

    def _prompt(self, side: str, lead: Stream, batch: int) -> KeysValues:
        """Deep prompts are keys and values only, made by the experts of the sequence's first span."""
        branch = self.branch(lead.span.route.modality)
        _, (keys, values) = branch.project(self.prompts[side][None], lead.choices.qkv, None)
        return keys.expand(batch, -1, -1, -1), values.expand(batch, -1, -1, -1)
