"""The one transformer block: pre-norm attention and an MLP, over spans that each use the weights of their route."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniperceiver.layers.attention import (
    KeysValues,
    Rotation,
    attend,
    attend_in_int8,
    attend_sparsely,
    join,
    mean_of_values,
    rotate,
    split_heads,
)
from uniperceiver.layers.cache import LayerCache
from uniperceiver.moe import MLP, Decision, FusedExperts, Load, TokenMoE
from uniperceiver.moe.fused import Choice, Layout, Projection, in_int8, int8_of, lay_out
from uniperceiver.moe.int8 import Before
from uniperceiver.segments import Modality, Route

ALL = slice(None)


class Choices(NamedTuple):
    """What one route chose for the four projections of one block. None where it uses a dense or base weight."""

    qkv: Choice = None
    out: Choice = None
    up: Choice = None
    down: Choice = None


class Span(NamedTuple):
    """Adjacent segments with one route, as a block sees them. A span has one product per projection."""

    route: Route
    tower: Modality
    """Whose weights it runs on. Past a connector, an image is in the text tower."""
    states: Tensor | None
    """[B, L, D]. None for an encoded image, which brings `keys_values` instead."""
    rows: slice | None = ALL
    """The positions whose new states are wanted. With None it only offers its keys and values."""
    choices: Choices = Choices()
    sees: tuple[int, ...] = ()
    """The spans whose keys it attends to."""
    mask: Tensor | None = None
    """[B, 1, L, keys of those spans], true where attention is allowed. None allows all."""
    padding_mask: Tensor | None = None
    """[B, L], false on padding."""
    rotation: Rotation | None = None
    probes: int = 0
    """How many of its last positions are probes, which stay out of a cache."""
    keys_values: KeysValues | None = None


class Block(nn.Module):
    """Spans meet in attention. Everything else is done by the branch of each span's tower.

    Args:
        branches: keyed `image` or `text` for a modality's own tower, and `shared` for the rest.
        prompts: the number of deep prompts, keyed `input` and, if targets have their own, `target`.
        normalize_image: text reads the image's keys and values normalised per head. A pretrained tower's have scales
            that a new text side would spend much of a short run adapting to.
    """

    def __init__(
        self,
        branches: Mapping[str, "Branch"],
        width: int,
        *,
        prompts: Mapping[str, int],
        dropout: float = 0.0,
        drop_path: float = 0.0,
        normalize_image: bool = False,
    ) -> None:
        super().__init__()
        self.towers = nn.ModuleDict(branches)
        self.prompts = nn.ParameterDict({side: nn.Parameter(torch.zeros(n, width)) for side, n in prompts.items()})
        self.dropout, self.drop_path, self.normalize_image = dropout, drop_path, normalize_image

    def forward(
        self, spans: list[Span], prompt: str | None = None, cache: LayerCache | None = None
    ) -> tuple[list[Tensor | None], list[Load]]:
        """Each span's new states [B, rows, D], or None where none are wanted; and the loads of any token router."""
        # Every span makes its queries, keys and values with its own weights.
        queries, own = zip(*(self.branch(span.tower).project(span) for span in spans), strict=True)
        offered = [self._for_text(span, each) for span, each in zip(spans, own, strict=True)]
        is_int8 = any(int8_of(span.choices.qkv) for span in spans)
        if is_int8 and (cache is not None or any(span.tower != "image" for span in spans)):
            offered = [join([each], torch.float16) for each in offered]  # As a cache holds them, even without one.

        # A new sequence starts with the deep prompts. A cached one goes on from its past, which holds them.
        continues = cache is not None and cache.buffer is not None
        front = [] if continues or prompt is None else [self._deep_prompt(prompt, spans[0], own[0][0].shape[0])]
        if cache is not None:
            added = join([*front, *offered], offered[-1][0].dtype)
            past = cache.extend(added, keep=added[0].shape[2] - spans[-1].probes)
        attention = attend_sparsely if continues and cache is not None and cache.is_sparse else attend
        attention = attend_in_int8 if is_int8 else attention

        # Each span attends to those that it sees, and goes through its MLP.
        paths, outputs, loads = self._kept_paths(own[0][0]), [], []
        for span, asked in zip(spans, queries, strict=True):
            states, load = None, None
            if asked is not None:
                branch, sources = self.branch(span.tower), own if span.tower == "image" else offered
                seen = past if continues else join([*front, *(sources[index] for index in span.sees)], asked.dtype)
                # A frozen tower cannot adapt to noise, and must give what its cached outputs would.
                learns = self.training and any(parameter.requires_grad for parameter in branch.parameters())
                states, load = branch(span, asked, seen, attention, self.dropout * learns, paths if learns else None)
            outputs.append(states)
            loads += [] if load is None else [load]
        return outputs, loads

    def branch(self, tower: str) -> "Branch":
        branch = self.towers[tower if tower in self.towers else "shared"]
        assert isinstance(branch, Branch)
        return branch

    def merge(self, tower: str, choices: Choices) -> Choices:
        """The dense weights that decisions amount to."""
        return Choices(*map(_merged, self.branch(tower).projections(), choices))

    def prepare(self, tower: str, choices: Choices, bases: Choices, layout: Layout, unmerged: bool) -> Choices:
        """Let each layer ready its decision for many calls without gradients. One that has none keeps its base."""
        prepared = list(bases)
        for at, (layer, choice, base) in enumerate(zip(self.branch(tower).projections(), choices, bases, strict=False)):
            if isinstance(layer, FusedExperts) and isinstance(choice, Decision):
                prepared[at] = layer.prepare(choice, base, layout, unmerged)
        return Choices(*prepared)

    def laid_out(self, tower: str, layout: Layout) -> Choices:
        """The base weights, packed or in int8."""
        layers = self.branch(tower).projections()
        return Choices(*(None if each.weight is None else lay_out(each.weight, each.bias, layout) for each in layers))

    def _for_text(self, span: Span, keys_values: KeysValues) -> KeysValues:
        """A span's keys and values as text reads them. Those of an encoded image are stored in that form."""
        if not (self.normalize_image and span.tower == "image" and span.states is not None):
            return keys_values
        keys, values = keys_values
        return F.layer_norm(keys, keys.shape[-1:]), F.layer_norm(values, values.shape[-1:])

    def _deep_prompt(self, side: str, first: Span, batch: int) -> KeysValues:
        """Deep prompts are keys and values only, made by the experts of the sequence's first span."""
        span = Span(first.route, first.tower, self.prompts[side][None], None, first.choices)
        _, (keys, values) = self.branch(span.tower).project(span)
        return keys.expand(batch, -1, -1, -1), values.expand(batch, -1, -1, -1)

    def _kept_paths(self, like: Tensor) -> Tensor | None:
        """Stochastic depth: a factor [2, B, 1, 1] on each sub-layer of each sample."""
        if not (self.training and self.drop_path):
            return None
        survival = 1 - self.drop_path
        return torch.empty(2, len(like), 1, 1, device=like.device).bernoulli_(survival) / survival


class Branch(nn.Module):
    """One tower's weights in one block. `qkv` packs `heads` queries, then `kv_heads` keys and as many values."""

    def __init__(
        self,
        qkv: Projection,
        out: Projection,
        mlp: MLP | TokenMoE,
        norms: tuple[nn.Module, nn.Module],
        *,
        width: int,
        heads: int,
        kv_heads: int,
        head_width: int,
        layer_scale: bool,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_width = heads, kv_heads, head_width
        """Those computed here, which are a part of the whole where ranks split the heads."""
        self.norm1, self.norm2 = norms
        self.qkv, self.out, self.mlp = qkv, out, mlp
        self.scale1 = nn.Parameter(torch.ones(width)) if layer_scale else None
        self.scale2 = nn.Parameter(torch.ones(width)) if layer_scale else None

    def project(self, span: Span) -> tuple[Tensor | None, KeysValues]:
        """The queries of the span's wanted rows, and the keys and values of all its positions."""
        if span.states is None:
            assert span.keys_values is not None
            return None, span.keys_values
        x, choice, rows, edge = span.states, span.choices.qkv, span.rows, self.heads * self.head_width
        if (int8 := int8_of(choice)) or rows == ALL:
            packed = in_int8(x, choice, Before(norm=self.norm1)) if int8 else self.qkv(self.norm1(x), choice)
            every = split_heads(packed, self.heads + 2 * self.kv_heads)
            turned, values = every.split_with_sizes([self.heads + self.kv_heads, self.kv_heads], 1)
            queries, keys = rotate(turned, span.rotation).split_with_sizes([self.heads, self.kv_heads], 1)
            return None if rows is None else queries if rows == ALL else queries[:, :, rows], (keys, values)
        # The q/kv split, on whole experts that are merged once for both products.
        x, choice = self.norm1(x), choice if getattr(self.qkv, "rank", 0) else _merged(self.qkv, choice)
        keys, values = split_heads(self.qkv(x, choice, slice(edge, None)), 2 * self.kv_heads).chunk(2, dim=1)
        offered = rotate(keys, span.rotation), values
        if rows is None:
            return None, offered
        return rotate(split_heads(self.qkv(x[:, rows], choice, slice(edge)), self.heads), span.rotation, rows), offered

    def forward(
        self,
        span: Span,
        queries: Tensor,
        seen: KeysValues,
        attention: Callable[[Tensor, KeysValues, Tensor | None], Tensor],
        dropout: float,
        paths: Tensor | None,
    ) -> tuple[Tensor, Load | None]:
        """Add both sub-layers to the wanted rows of a span."""
        assert span.states is not None and span.rows is not None
        x, mask, choices, load = span.states, span.mask, span.choices, None
        if span.rows != ALL:
            x, mask = x[:, span.rows], None if mask is None else mask[:, :, span.rows]

        def scaled(change: Tensor, scale: Tensor | None, sublayer: int) -> Tensor:
            change = F.dropout(change, dropout) if dropout else change
            if paths is not None:
                scale = paths[sublayer] if scale is None else paths[sublayer] * scale
            return change if scale is None else change * scale

        attended, mlp = attention(queries, seen, mask), self.mlp
        if isinstance(mlp, MLP) and int8_of(choices.up) and self.scale1 is None:
            # The same steps as below, but each projection does its neighbours' work in its own pass over memory.
            x = in_int8(attended, choices.out, residual=x)
            hidden = in_int8(x, choices.up, Before(norm=self.norm2))
            return in_int8(hidden, choices.down, Before(mlp.activation, mlp.gated, mlp.norm), x), None
        x = x + scaled(self.out(attended, choices.out), self.scale1, 0)
        if isinstance(self.mlp, MLP):
            change = self.mlp(self.norm2(x), choices.up, choices.down)
        else:
            # Values stand for the context, because a cache and an encoded image hold nothing else of it.
            context = mean_of_values(seen[1].to(queries.dtype), mask) if self.mlp.reads_context else None
            real = None if span.padding_mask is None else span.padding_mask[:, span.rows]
            change, load = self.mlp(self.norm2(x), real, context)
        return x + scaled(change, self.scale2, 1), load

    def projections(self) -> tuple[Projection, ...]:
        """In the order of `Choices`. Token experts make their own choices, and are left out."""
        return (self.qkv, self.out, self.mlp.up, self.mlp.down) if isinstance(self.mlp, MLP) else (self.qkv, self.out)


def _merged(projection: Projection, choice: Choice) -> Choice:
    return projection.merge(choice) if isinstance(projection, FusedExperts) and isinstance(choice, Decision) else choice
