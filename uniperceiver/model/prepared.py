"""The weights that each route predicts with, made ready once: merged, packed, or rounded to int8."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from uniperceiver.layers.block import Choices
from uniperceiver.model.config import BASE
from uniperceiver.model.routing import Routing
from uniperceiver.model.weight_cache import WeightCache
from uniperceiver.moe.fused import Choice, Projection, Unmerged
from uniperceiver.moe.int8 import Int8, has_int8
from uniperceiver.moe.matmul import Packed, matmul_dtype, uses_onednn
from uniperceiver.segments import Route

if TYPE_CHECKING:
    from uniperceiver.model.encoder import Encoder

_KEPT_ROUTES = 8
"""Of a model with many tasks, whose prepared experts would otherwise double their memory."""


class Prepared:
    def __init__(self, encoder: "Encoder") -> None:
        self.encoder = encoder
        self.int8: bool | None = None
        """For all tasks. None leaves it to each one's card."""
        self.is_narrow = False
        """Whether base weights are held in bf16, which is all that int8 and autocast need of them."""
        self._chosen: WeightCache[tuple[object, ...], Choices] = WeightCache()
        self._laid_out: WeightCache[object, Any] = WeightCache()
        self._outside: defaultdict[str, WeightCache[None, Int8]] = defaultdict(WeightCache)

    def clear(self) -> None:
        self._chosen.clear()

    def is_int8(self, task: str) -> bool:
        """Passes with gradients never are. Nor are those on a GPU, or in half precision."""
        cards, anchor = self.encoder.config.tasks, self.encoder.anchor
        wanted = any(x.route_name == task and x.dtype == "int8" for x in cards) if self.int8 is None else self.int8
        return wanted and anchor.is_cpu and anchor.dtype == torch.float32 and has_int8()

    def rounds(self, task: str) -> bool:
        """Whether the pass that is under way is in int8."""
        return not (self.encoder.training or torch.is_grad_enabled()) and self.is_int8(task)

    def narrow(self) -> None:
        """Hold in bf16 the frozen weights that lose nothing by it, which autocast would convert in every step."""
        for weight in (each.weight for each in self._projections()):
            if weight is not None and not weight.requires_grad and weight.bfloat16().to(weight.dtype).equal(weight):
                weight.data, self.is_narrow = weight.data.bfloat16(), True

    def widen_for(self, task: str) -> None:
        """Before a pass that needs the base weights in fp32. Under autocast, only those that learn do."""
        learns = self.encoder.training or torch.is_grad_enabled()
        is_cast = matmul_dtype(self.encoder.anchor) == torch.bfloat16
        if self.is_narrow and (learns or not (is_cast or self.is_int8(task))):
            self.is_narrow = is_cast
            for weight in self.encoder.parameters():
                if weight.dtype == torch.bfloat16 and (weight.requires_grad or not is_cast):
                    weight.data = weight.data.to(self.encoder.anchor.dtype)

    def base_routing(self, route: Route) -> Routing:
        """For a pass, without gradients, in which the route meets no experts."""
        return Routing({route: self._bases(route, Int8 if self.is_int8(route.task) else None)}, torch.zeros(()))

    def _bases(self, route: Route, layout: type[Int8 | Packed] | None) -> list[Choices]:
        """In each layer, the one copy of the base weights in this layout. Only a tower that writes is `Packed`."""
        config, choices = self.encoder.config, [Choices()] * self.encoder.config.depth
        known = self._laid_out.valid_for(self._base_weights()) if layout else {}
        for layer in range(config.first_layer(route), config.depth):
            tower = config.tower_name(config.runs_on(route.modality, layer))
            if layout is Int8 or (layout is Packed and tower != "image"):
                if (layer, tower, layout) not in known:
                    known[layer, tower, layout] = self.encoder.blocks[layer].laid_out(tower, layout)  # type: ignore[operator]
                choices[layer] = known[layer, tower, layout]
                choices[layer] = _fine(choices[layer]) if route.attributes.is_causal else choices[layer]
        return choices

    def round_ahead(self) -> None:
        """Make all the int8 weights that would else be made on first use."""
        known = self._laid_out.valid_for(self._base_weights())
        for layer, block in enumerate(self.encoder.blocks):
            known |= {(layer, tower, Int8): block.laid_out(tower, Int8) for tower in block.towers}  # type: ignore[operator, union-attr]
        if self.encoder.output_words is not None:
            self.int8_table()
        if self.encoder.connector is not None:
            self._whole("connector", self.encoder.connector.projection.weight)

    def cast_table(self) -> Tensor:
        """The word table in the precision of products. A frozen one is converted once, not by autocast in each step."""
        table = self.encoder.word_table
        if not self.is_narrow or table.requires_grad:
            return table
        known, dtype = self._laid_out.valid_for(self._base_weights()), matmul_dtype(self.encoder.anchor)
        return known[dtype] if dtype in known else known.setdefault(dtype, table.to(dtype))

    def int8_table(self) -> Int8:
        return self._whole("words", self.encoder.word_table)

    def connector(self, task: str) -> Int8 | None:
        assert self.encoder.connector is not None
        return self._whole("connector", self.encoder.connector.projection.weight) if self.rounds(task) else None

    def _whole(self, name: str, weight: Tensor) -> Int8:
        """A matrix outside the blocks, which has no bias."""
        known = self._outside[name].valid_for([weight])
        return known[None] if known else known.setdefault(None, Int8(weight, None).fine())

    def routing(self, routes: Sequence[Route]) -> Routing:
        """The experts of taught tasks are never merged, since a copy of the weights for each would add up."""
        encoder, config, anchor = self.encoder, self.encoder.config, self.encoder.anchor
        experts, choices = config.experts, {}
        known = self._chosen.valid_for(encoder) if len(encoder.gates) or experts.folded else {}
        if experts.stages and len(known) > _KEPT_ROUTES * config.depth:
            known.clear()
        packs = encoder.group is None and len(encoder.gates) and uses_onednn(anchor)
        writing = {experts.route_key(route) for route in routes if packs and route.attributes.is_causal} - {BASE}
        for route in routes:
            self.widen_for(route.task)
            name, unmerged = experts.route_key(route), bool(experts.stages)
            layout = Int8 if self.is_int8(route.task) else Packed if name in writing else None
            bases = self._bases(route, layout if unmerged or layout is Int8 else None)
            towers = [config.expert_tower(route, layer) for layer in range(config.depth)]
            is_fine = layout is Int8 and route.attributes.is_causal
            keys = [(at, tower, name, layout, is_fine, anchor.device, anchor.dtype) for at, tower in enumerate(towers)]
            if any(tower and key not in known for key, tower in zip(keys, towers, strict=True)):
                for at, chosen in enumerate(encoder.gates([route]).choices[route]):
                    if (tower := towers[at]) and keys[at] not in known:
                        own = None if layout is Packed and tower == "image" else layout
                        known[keys[at]] = encoder.blocks[at].prepare(tower, chosen, bases[at], own, unmerged)  # type: ignore[operator]
                        known[keys[at]] = _fine(known[keys[at]]) if is_fine else known[keys[at]]
            choices[route] = [known[key] if key[1] else base for key, base in zip(keys, bases, strict=True)]
        return Routing(choices, torch.zeros(()))

    def shares_batches(self) -> bool:
        """Whether rows of different tasks can take one step together."""
        config = self.encoder.config
        return bool(config.experts.stages) and not config.experts.folded and config.vocabulary == "tied"

    def _projections(self) -> Iterator[Projection]:
        return (x for block in self.encoder.blocks for each in block.towers.values() for x in each.projections())  # type: ignore[union-attr, operator]

    def _base_weights(self) -> list[Tensor]:
        weights = (each for layer in self._projections() for each in (layer.weight, layer.bias) if each is not None)
        return [*weights, self.encoder.word_table]

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights cannot be copied or pickled."""
        return vars(self) | {"_chosen": WeightCache(), "_laid_out": WeightCache(), "_outside": defaultdict(WeightCache)}


class Mixed:
    """The experts of several routes side by side, for a batch in which each row uses those of one."""

    def __init__(self, prepared: Prepared, routes: Sequence[Route]) -> None:
        self.routes, self._layers = list(routes), []
        for layer in zip(*prepared.routing(routes).choices.values(), strict=True):
            self._layers.append([_side_by_side(choices) for choices in zip(*layer, strict=True)])

    def routing(self, rows: Sequence[Route]) -> Routing:
        """The segments are to have the route of the first row."""
        owners, masks = torch.tensor([self.routes.index(route) for route in rows]), {}

        def masked(choice: Choice, ranks: tuple[int, ...]) -> Choice:
            if not isinstance(choice, Unmerged):
                return choice
            if ranks not in masks:
                parts = torch.arange(len(ranks)).repeat_interleave(torch.tensor(ranks))
                masks[ranks] = (owners[:, None, None] == parts).to(choice.a.device)
            return choice._replace(mask=masks[ranks])

        choices = [Choices(*(masked(*each) for each in layer)) for layer in self._layers]
        return Routing({rows[0]: choices}, torch.zeros(()))


def _fine(choices: Choices) -> Choices:
    """Generated text is read in two bytes."""
    return Choices(*(each.fine() if isinstance(each, Int8) else each for each in choices))


def _side_by_side(choices: Sequence[Choice]) -> tuple[Choice, tuple[int, ...]]:
    """Also gives the rank that each brought."""
    if not (updates := [each for each in choices if isinstance(each, Unmerged)]):
        return choices[0], ()
    a, b = torch.cat([each.a for each in updates]), torch.cat([each.b.T for each in updates]).T
    return Unmerged(a, b, updates[0].base), tuple(len(x.a) if isinstance(x, Unmerged) else 0 for x in choices)
