"""Folding a model for some of its tasks, and checking the result."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uniperceiver.errors import InputError, suggest
from uniperceiver.files import atomic_folder, vacant_folder
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import BASE
from uniperceiver.model.folding import TOLERANCE, fold_routes, largest_difference
from uniperceiver.tasks import TASK_TYPES, Task, task_class


class Folded(NamedTuple):
    tasks: list[str]
    routes: int
    """The dense weights that each layer with experts now has."""
    bytes_before: int
    bytes_after: int
    difference: float
    """From the source's features, on random inputs, relative to their size."""


def fold(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    tasks: Sequence[str] = (),
    *,
    task_types: Mapping[str, type[Task]] = TASK_TYPES,
) -> Folded:
    """Write a model folder with only the weights that `tasks` use: names or kinds, by default all trained ones."""
    out = vacant_folder(out)
    source, processor = UniPerceiver.from_pretrained(model), UniPerceiverProcessor.from_pretrained(model)
    config, cards = source.config, []
    names = [card.name for card in config.tasks]
    taught = [name for name in names if name != BASE]
    for wanted in tasks or taught or names or ("caption", "retrieval"):
        if wanted not in names and wanted not in task_types:
            raise InputError(f"The model has no task called {wanted!r}. {suggest(wanted, [*names, *task_types])}")
        by_name = [card for card in config.tasks if card.name == wanted]
        cards += by_name or [card for card in config.tasks if card.kind == wanted] or [config.card(wanted)]
    if unknown := [card for card in cards if card.kind not in task_types]:
        raise InputError(
            f"The task {unknown[0].name} is of the kind {unknown[0].kind}: give its --plugin, or leave it out."
        )
    routes = [
        route for card in cards for route in task_class(task_types[card.kind], config)(card, config, processor).routes()
    ]
    folded = fold_routes(source, routes, (card.name for card in cards))
    with atomic_folder(out) as temporary:
        folded.save_pretrained(temporary)
        processor.save_pretrained(temporary)
        difference = largest_difference(source, UniPerceiver.from_pretrained(temporary), routes)
        if not difference <= TOLERANCE:
            raise InputError(f"The folded model differs from {model} by {difference:.1e}, so it was not kept.")
    before, after = (sum(each.nbytes for each in one.parameters()) for one in (source, folded))
    return Folded(
        list(dict.fromkeys(card.name for card in cards)), len(folded.config.experts.folded), before, after, difference
    )
