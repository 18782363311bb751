"""Opening a video file so that nothing else is opened, and telling whether all of it is there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from uniperceiver.errors import InputError
from uniperceiver.inputs.media_files import open_media
from uniperceiver.inputs.members import Extent, Member

__all__ = ["CONTAINERS", "MAX_FRAME_PIXELS", "open_video"]

CONTAINERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mxf,yuv4mpegpipe,h264,hevc,m4v,mpegvideo,gif"
"""FFmpeg's names for what is read (`mov` covers MP4, `matroska` WebM). Playlists name other files, so they are not."""
MAX_FRAME_PIXELS = 8192 * 8192
"""Videos with larger frames are refused."""


@contextmanager
def open_video(path: str | os.PathLike[str]) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The container and its main picture stream. FFmpeg's errors inside the block become InputErrors."""
    limits = {"max_pixels": str(MAX_FRAME_PIXELS)}
    protocols = "subfile,file" if isinstance(path, Member) else "file"
    try:
        with open_media(path) as file:
            if _ends_early(file):
                raise InputError(f"{path} is cut off: copy or download it again.")
        with av.open(
            _address(path),
            "r",
            options=limits,
            container_options={"format_whitelist": CONTAINERS, "protocol_whitelist": protocols},
            metadata_errors="ignore",
        ) as container:
            stream = _main_stream(container, path)
            stream.codec_context.options = limits
            stream.codec_context.thread_count = 1  # Loader workers already run side by side.
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{path} is damaged, cut off or not a video ({error.strerror}): replace it, or save it as MP4."
        ) from error


def _address(path: str | os.PathLike[str]) -> str | BinaryIO:
    """The `file:` keeps a name with a colon in it from being taken for an address."""
    if isinstance(path, Member) and path.extent:
        if not isinstance(path.extent, Extent):
            return path.open("rb")
        offset, size = path.extent
        return f"subfile,,start,{offset},end,{offset + size},,:file:{path.shard}"
    return f"file:{os.path.abspath(path)}"


def _main_stream(container: InputContainer, path: object) -> av.VideoStream:
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise InputError(f"{path} has {'sound but ' if container.streams.audio else ''}no video: replace or remove it.")
    streams = [each for each in streams if each.codec_context is not None]
    if not streams:
        raise InputError(f"{path} uses a codec that cannot be decoded: save it as H.264 in MP4.")
    # Matroska can carry a cover as a track of its own, which only its still-picture codec gives away.
    stream = max(
        streams,
        key=lambda each: (
            each.codec_context.name not in ("mjpeg", "png"),
            bool(each.disposition & Disposition.default),
            each.width * each.height,
        ),
    )
    if stream.width * stream.height > MAX_FRAME_PIXELS:
        raise InputError(f"{path} is {stream.width} x {stream.height}, over {MAX_FRAME_PIXELS:,} pixels: shrink it.")
    return stream


def _ends_early(file: BinaryIO) -> bool:
    """Whether an MP4, AVI or Matroska file is shorter than its outermost blocks say.

    Frame counts and durations cannot tell: they are often wrong in files that are whole.
    """
    head, size = file.read(256), file.seek(0, os.SEEK_END)
    if head[:4] == b"RIFF":
        length = int.from_bytes(head[4:8], "little")
        return length != 0xFFFFFFFF and length > size  # Some writers count the header too, so allow for it.
    if head[:4] == b"\x1aE\xdf\xa3":
        rest = head.partition(b"\x18S\x80g")[2]  # The segment's length follows; its leading zeros give its width.
        if not rest or not rest[0]:
            return False
        width = 9 - rest[0].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(rest[:width]) & unknown
        return length != unknown and len(head) - len(rest) + width + length > size
    start = 0
    while start + 8 <= size:
        file.seek(start)
        box = file.read(16)
        length, kind = int.from_bytes(box[:4]), box[4:8]
        length = int.from_bytes(box[8:]) if length == 1 else length
        if length < 8 or not kind.isalnum():
            return False
        start += length
        if start > size:
            return kind in (b"mdat", b"moov", b"moof")  # Anything else is a trailer that players pass over.
    return False
