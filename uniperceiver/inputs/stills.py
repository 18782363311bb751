"""Pictures of images and clips for people to look at."""

import base64
import io
from pathlib import Path

from PIL import Image

from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.media_files import is_video
from uniperceiver.inputs.video import read_frames, scan_video

__all__ = ["load_still", "thumbnail_url"]


def load_still(file: Path, at_least: int) -> Image.Image:
    """An image, or a clip's middle frame. A large JPEG is reduced while its short side stays `at_least` long."""
    if not is_video(file):
        return load_image(file, at_least=at_least)
    video = scan_video(file)
    ((_, frame),) = read_frames(video, [len(video) // 2])
    return frame


def thumbnail_url(file: Path, side: int) -> str:
    """A data URL of at most `side` pixels a side, encoded anew: any format shows, and no metadata goes with it."""
    picture, encoded = load_still(file, side), io.BytesIO()
    picture.thumbnail((side, side))
    # A picture smaller than that is shown enlarged, and its artefacts with it.
    picture.save(encoded, "JPEG", quality=85 if max(picture.size) == side else 95)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
