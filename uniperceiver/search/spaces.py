"""Keeping an index in one space: vectors that different experts made cannot be ranked against each other."""

from collections.abc import Sequence

from uniperceiver.inputs.media_files import is_video
from uniperceiver.model.config import ModelConfig
from uniperceiver.segments import Route


def common_task(config: ModelConfig, names: Sequence[str]) -> tuple[str | None, set[str]]:
    """The task that must embed all these files, and those of them for which the model would have chosen another.

    Where pictures and clips have different experts, it is that of the commoner kind. Elsewhere no task is needed.
    """
    (for_images, *older), (for_clips, *_) = config.cards("retrieval", "image"), config.cards("retrieval", "video")
    routes = [Route.of(card.route_name, "image", reads=("image",)) for card in (for_images, for_clips)]
    if len({config.experts.route_key(route) for route in routes}) == 1:
        return for_images.name if older else None, set()  # Of several, earlier releases took the newest unasked.
    clips = set(filter(is_video, names))
    return (for_clips.name, set(names) - clips) if 2 * len(clips) > len(names) else (for_images.name, clips)
