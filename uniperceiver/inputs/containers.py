"""A video file's main stream and its packets, and whether all of them are there."""

import contextlib
from collections.abc import Iterator

import av
from av.container import InputContainer
from av.stream import Disposition

from uniperceiver.errors import InputError
from uniperceiver.inputs.media_files import MAX_FRAME_PIXELS, File, name_of, open_container

BROADCAST = ("mpeg", "mpegts")
"""Containers with no index, which may start and stop anywhere."""


@contextlib.contextmanager
def open_video(source: File) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The container and its main picture stream. FFmpeg's errors inside the block become InputErrors."""
    with open_container(source) as container:
        stream = _main_stream(container, name_of(source))
        stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        stream.codec_context.thread_count = 1  # Loader workers already run side by side.
        yield container, stream


def packets_of(container: InputContainer, *streams: av.VideoStream) -> Iterator[av.Packet]:
    """From the container's position on, the packets of `streams`, or of all."""
    # PyAV raises IndexError after the last packet if a further stream turned up on the way.
    with contextlib.suppress(IndexError):
        yield from (packet for packet in container.demux(*streams) if packet.size)


def all_packets(container: InputContainer, stream: av.VideoStream, name: str) -> Iterator[av.Packet]:
    """Every packet of `stream`, and then an InputError if the file stops short of its end."""
    broken, end = False, 0.0
    for packet in packets_of(container, *([stream] if container.format.name in BROADCAST else [])):
        broken = packet.is_corrupt
        end = max(end, ((packet.pts or 0) + (packet.duration or 0)) * float(packet.time_base or 0))
        if packet.stream_index == stream.index:
            yield packet
    if len(stream.index_entries) and container.size:
        broken = broken or stream.index_entries[-1].pos >= container.size
    # Matroska's reader drops a broken packet in silence. Other containers' durations are often wrong in whole files.
    if container.format.name.startswith("matroska"):
        broken = broken or end + 0.1 < 0.95 * (container.duration or 0) / av.time_base
    if broken:
        raise InputError(f"{name} is cut off: copy or download it again.")


def _main_stream(container: InputContainer, name: str) -> av.VideoStream:
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise InputError(f"{name} has {'sound but ' if container.streams.audio else ''}no video: replace or remove it.")
    streams = [each for each in streams if each.codec_context is not None]
    if not streams:
        raise InputError(f"{name} uses a codec that cannot be decoded: save it as H.264 in MP4.")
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
        raise InputError(f"{name} is {stream.width} x {stream.height}, over {MAX_FRAME_PIXELS:,} pixels: shrink it.")
    return stream
