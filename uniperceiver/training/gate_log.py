"""What a run logs of the gates of merged experts."""

import logging
from collections.abc import Iterable

from uniperceiver.model.separation import collapse_warning, route_weights, separations
from uniperceiver.parallel import ShardedModel
from uniperceiver.segments import Route
from uniperceiver.tasks import Task

logger = logging.getLogger(__name__)


class GateLog:
    """Follows the routes of `tasks`, except for a user's own task that does not define them."""

    def __init__(self, sharded: ShardedModel, tasks: Iterable[Task]) -> None:
        self.sharded, self.experts, self.has_warned = sharded, sharded.model.config.experts, False
        self.names: dict[Route, str] = {}
        for task in (task for task in tasks if len(sharded.model.encoder.gates) and task.has_routes):
            for route in task.routes():
                side = "target" if route.attributes.is_target else route.modality
                self.names.setdefault(route, f"{task.card.name}/{side}")

    def values(self, *, warn: bool) -> dict[str, float]:
        """Each route's weights on the experts that it takes, and each gate's separation. All ranks call it together."""
        if not self.names:
            return {}
        weights = self.sharded.call(route_weights, self.sharded.model, self.names)
        if warn and not self.has_warned and (warning := collapse_warning(self.experts, weights)):
            logger.warning("%s", warning)
            self.has_warned = True
        values = {f"separation/{layer}/{gate}": x for (gate, layer), x in separations(self.experts, weights).items()}
        for route, gates in weights.items():
            for (gate, layer), mix in gates.items():
                values |= {f"gate/{self.names[route]}/{layer}/{gate}/{at}": x for at, x in enumerate(mix) if x}
        return {name: round(value, 4) for name, value in values.items()}
