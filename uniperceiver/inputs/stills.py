"""A quick look at an image, a document or a clip: whether it can be read, and a picture of it for people."""

import base64
import io

from PIL import Image

from uniperceiver.inputs.images import ImageInput, load_image
from uniperceiver.inputs.media_files import File, is_file, is_video
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.video import check_video, read_frames, scan_video


def check_media(file: File) -> None:
    """Raise InputError unless a clip is whole, or every page of an image decodes."""
    if is_video(file):
        check_video(file)
    else:
        for page in pages_of(file):
            load_image(page, at_least=32)


def load_still(file: ImageInput, at_least: int) -> Image.Image:
    """An image, a first page or a clip's middle frame. A large JPEG's short side is reduced to `at_least` or more."""
    if not (is_file(file) and is_video(file)):
        return load_image(pages_of(file)[0], at_least=at_least)
    video = scan_video(file)
    ((_, frame),) = read_frames(video, [len(video) // 2])
    return frame


def thumbnail_url(file: ImageInput, side: int) -> str:
    """A data URL of at most `side` pixels a side, encoded anew: any format shows, and no metadata goes with it."""
    picture, encoded = load_still(file, side), io.BytesIO()
    picture.thumbnail((side, side))
    # A picture smaller than that is shown enlarged, and its artefacts with it.
    picture.save(encoded, "JPEG", quality=85 if max(picture.size) == side else 95)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
