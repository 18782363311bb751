"""Choosing frames of a video, and decoding just those, as a player shows them."""

import contextlib
import itertools
import math
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from PIL import Image

from uniperceiver.errors import InputError
from uniperceiver.inputs.colours import HLG, PQ, tone_map
from uniperceiver.inputs.media_files import MAX_FRAME_PIXELS, File, in_memory, name_of, open_container, open_media
from uniperceiver.model import Clips

MAX_FRAMES = 5_000_000
"""Longer videos are refused. This is 46 hours at 30 frames a second."""
MAX_SAMPLED_FRAMES = 4096
"""The most frames that all views of one video may ask for together."""
DEFAULT_FPS = 30.0
"""The rate of an array of frames, and of a file that gives neither times nor a rate."""

_SEEK_BEYOND = 16  # Fewer frames than this are quicker to decode than to skip.
_MATROSKA_SEGMENT = bytes.fromhex("18538067")

BROADCAST = ("mpeg", "mpegts")
"""Containers with no index, which may start and stop anywhere."""


def frame_indices(total: int, fps: float, clips: Clips, position: float | None = None) -> list[list[int]]:
    """`clips.views * clips.interleave` runs of `clips.frames` indices into `total` frames.

    With a stride, runs start at evenly spaced times and wrap around the end, as the original's did. Without,
    the video is split into equal parts and each gives a frame: its middle one, or with several views evenly spaced
    ones. A `position` in [0, 1) asks instead for one run, that far through the possible starts, as training does.
    """
    if min(total, clips.frames, clips.views, clips.interleave) < 1 or clips.stride < 0:
        raise InputError(f"Cannot take {clips} from {total} frames: counts start at 1, and the stride at 0.")
    if clips.frames * clips.views * clips.interleave > MAX_SAMPLED_FRAMES:
        raise InputError(f"{clips} takes more than {MAX_SAMPLED_FRAMES} frames of a video: use fewer frames or views.")
    hands = clips.interleave if position is None else 1
    count = clips.frames * hands
    if clips.stride:
        step = max(1, clips.stride // hands) * fps / 30
        spare = max(0, total - math.floor(step * count))
        if position is None:
            # With no frames to spare this ends at -1, the last frame. The original's scores include that.
            starts = [view * (spare - 1) // max(1, clips.views - 1) for view in range(clips.views)]
        else:
            starts = [int(position * (spare + 1))]
        runs = [[int(start + i * step) % total for i in range(count)] for start in starts]
    else:
        shifts = [(view + 0.5) / clips.views for view in range(clips.views)] if position is None else [position]
        runs = [[min(total - 1, int((i + shift) * total / count)) for i in range(count)] for shift in shifts]
    if clips.consecutive:
        return [run[start : start + clips.frames] for run in runs for start in range(0, count, clips.frames)]
    return [run[hand::hands] for run in runs for hand in range(hands)]


@dataclass(frozen=True, eq=False)
class Video:
    """When a file's frames are shown, measured from its packets: the counts and rates in headers are often wrong."""

    path: File
    fps: float
    """The mean rate."""
    shown: np.ndarray
    """[N]: the number of the frame on screen at each of N evenly spaced moments. At a constant rate, 0 to N - 1."""
    times: np.ndarray
    """[N] timestamps in order; empty where the file has none that can be trusted, and frames are counted instead."""
    keys: np.ndarray
    """[K, 4]: for each frame at which decoding can start, its number, the time to seek to, its time and its bytes."""

    def __len__(self) -> int:
        return len(self.shown)


def scan_video(path: File) -> Video:
    """Read through a file without decoding it. A cut-off, sound-only or oversized one is an InputError."""
    path, name = in_memory(path), name_of(path)
    stamps, keys = array("q"), array("q")
    timed, last_dts, latest, last_length = True, None, -math.inf, 0
    with _open_video(path) as (container, stream):
        tick, stated_fps = float(stream.time_base or 0), float(stream.guessed_rate or DEFAULT_FPS)
        broadcast = container.format.name in BROADCAST
        for count, packet in enumerate(_all_packets(container, stream, path)):
            if count == MAX_FRAMES:
                raise InputError(f"{name} has more than {MAX_FRAMES:,} frames: split it into shorter videos.")
            pts = _time(packet)
            if packet.dts is not None:
                # Where recordings were joined the clock jumps, and players carry straight on.
                step, last_dts = (0 if last_dts is None else packet.dts - last_dts), packet.dts
                timed = timed and step >= 0 and not (broadcast and step * tick > 10)
            if pts is None:
                timed, pts = False, 0
            if packet.is_keyframe:
                # Those streams have no index, and a search in them is inexact, so it aims a second early.
                keys.extend((0, pts - round(1 / tick) if broadcast else pts, pts, packet.size))
            if not packet.is_discard:  # Trimming without re-encoding leaves frames that are never shown.
                stamps.append(pts)
                if pts > latest:
                    latest, last_length = pts, packet.duration or 0
    if not stamps:
        raise InputError(f"{name} has no frames: copy or download it again.")

    times, total = np.sort(stamps), len(stamps)
    gaps = np.diff(times)
    if not (timed and tick and total > 1 and gaps.min() > 0):
        return Video(path, stated_fps, np.arange(total), np.empty(0, np.int64), np.empty((0, 4), np.int64))
    span = float(times[-1]) - float(times[0])
    # The last frame's stated length counts only where it is held: otherwise it is a rounded or missing gap.
    usual = span / (total - 1)
    interval = (span + (last_length if last_length > 2 * usual else usual)) / total
    shown = np.searchsorted(times - times[0], (np.arange(total) + 0.5) * interval, side="right") - 1
    fps = 1 / (interval * tick)
    # Timestamps are rounded, often to milliseconds, so a stated rate that agrees with them is the more exact.
    fps = stated_fps if abs(total / stated_fps - total / fps) <= 2 * tick else fps
    starts = np.array(keys, dtype=np.int64).reshape(-1, 4)
    starts[:, 0] = np.searchsorted(times, starts[:, 2])
    return Video(path, fps, shown, times, starts)


def read_frames(video: Video, indices: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
    """Each distinct index in rising order, with its upright, square-pixel RGB frame. One frame is held at a time."""
    waiting = sorted(set(indices), reverse=True)
    # Should a seek fail or land too late, what is left is decoded from the start.
    for may_seek in (True, False):
        with _open_video(video.path) as (container, stream):
            frames, reformatter = _decode(container, stream, video, None), VideoReformatter()
            number, frame = next(frames, (0, None))
            if frame is None:
                break
            # Only the first frame is sure to carry the rotation.
            turns, stretch = _turns(frame), float(stream.sample_aspect_ratio or 1)
            while waiting:
                wanted = video.shown[waiting[-1]]
                key = np.searchsorted(video.keys[:, 0], wanted, side="right") - 1
                if may_seek and key >= 0 and video.keys[key, 0] > number + _SEEK_BEYOND:
                    try:
                        container.seek(int(video.keys[key, 1]), stream=stream)
                    except av.FFmpegError:
                        break
                    frames = _decode(container, stream, video, video.keys[key])
                    number, frame = next(frames, (0, None))
                    if frame is None:
                        break
                while number < wanted and (following := next(frames, None)):
                    number, frame = following
                # A few packets may hold no picture, in which case the last frame stays on screen.
                if wanted - number > 2 + len(video) // 10:
                    break
                yield waiting.pop(), _as_shown(frame, reformatter, stretch, turns)
            else:
                return
    raise InputError(f"{name_of(video.path)} is damaged, and its frames cannot be decoded: replace or remove it.")


def check_video(path: File) -> None:
    """Raise InputError unless the file is whole, and its first, middle and last frames decode."""
    video = scan_video(path)
    for _ in read_frames(video, (0, len(video) // 2, len(video) - 1)):
        pass


def _time(packet: av.Packet) -> int | None:
    return packet.dts if packet.pts is None else packet.pts


def _decode(
    container: InputContainer, stream: av.VideoStream, video: Video, key: np.ndarray | None
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Frames from the container's position on, or from `key` (a row of `video.keys`), each with its number."""
    packets = _packets_of(container, stream)
    if key is not None:
        # Just after a seek, a scrap of one frame can carry another's time, so the size must match as well.
        packets = itertools.dropwhile(lambda packet: (_time(packet), packet.size) != (key[2], key[3]), packets)
    # AVI and ASF store no display times, so with reordered frames only a keyframe's can be believed.
    in_turn = container.format.name in ("avi", "asf") and stream.codec_context.has_b_frames
    number = -1
    for packet in itertools.chain(packets, [None]):  # None draws out the frames that the decoder holds back.
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            continue  # Players carry on past a bad packet.
        for frame in frames:
            if len(video.times) and frame.pts is not None and not (in_turn and number >= 0):
                number = int(np.searchsorted(video.times, frame.pts))
            else:
                number += 1
            yield number, frame


def _turns(frame: av.VideoFrame) -> list[Image.Transpose]:
    """The flips that carry out the display matrix, to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))  # (x, y) is shown at (ax + cy, bx + dy).
    swapped = abs(b) > abs(a)
    needed = {
        Image.Transpose.TRANSPOSE: swapped,
        Image.Transpose.FLIP_LEFT_RIGHT: (c if swapped else a) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (b if swapped else d) < 0,
    }
    return [turn for turn, applies in needed.items() if applies]


def _as_shown(
    frame: av.VideoFrame, reformatter: VideoReformatter, stretch: float, turns: list[Image.Transpose]
) -> Image.Image:
    is_hdr = frame.color_trc in (PQ, HLG)
    pixels = reformatter.reformat(frame, format="rgb48le" if is_hdr else "rgb24").to_ndarray()
    image = Image.fromarray(tone_map(pixels, frame.color_trc, frame.color_primaries) if is_hdr else pixels)
    if stretch != 1 and 1 / 4 <= stretch <= 4:  # No real format's pixels are further from square.
        image = image.resize((max(1, round(image.width * stretch)), image.height), Image.Resampling.BICUBIC)
    for turn in turns:
        image = image.transpose(turn)
    return image


@contextlib.contextmanager
def _open_video(source: File) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The container and its main picture stream. FFmpeg's errors inside the block become InputErrors."""
    with open_container(source) as container:
        stream = _main_stream(container, name_of(source))
        stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        stream.codec_context.thread_count = 1  # Loader workers already run side by side.
        yield container, stream


def _packets_of(container: InputContainer, *streams: av.VideoStream) -> Iterator[av.Packet]:
    """From the container's position on, the packets of `streams`, or of all."""
    # PyAV raises IndexError after the last packet if a further stream turned up on the way.
    with contextlib.suppress(IndexError):
        yield from (packet for packet in container.demux(*streams) if packet.size)


def _all_packets(container: InputContainer, stream: av.VideoStream, source: File) -> Iterator[av.Packet]:
    """Every packet of `stream`, and then an InputError if the file stops short of its end."""
    broken = False
    for packet in _packets_of(container, *([stream] if container.format.name in BROADCAST else [])):
        broken = packet.is_corrupt
        if packet.stream_index == stream.index:
            yield packet
    indexed = stream.index_entries[-1].pos + 1 if len(stream.index_entries) else 0
    if broken or 0 < (container.size or 0) < max(indexed, _stated_size(container, source)):
        raise InputError(f"{name_of(source)} is cut off: copy or download it again.")


def _stated_size(container: InputContainer, source: File) -> int:
    """The bytes that the header promises, or 0. FFmpeg reads these formats up to a cut, and then stops in silence."""
    with open_media(source) as file:
        head = file.read(256)
    if container.format.name == "flv":
        return int(stated) if (stated := container.metadata.get("filesize", "")).isdecimal() else 0
    # In both of the others, a recording that was streamed has all ones in place of its size.
    if container.format.name == "avi":
        return int.from_bytes(head[4:8], "little") % 0xFFFFFFFF
    if container.format.name.startswith("matroska") and (rest := head.partition(_MATROSKA_SEGMENT)[2]):
        width = 9 - rest[0].bit_length()  # A number's first 1 bit marks its length, and is no part of it.
        ones = (1 << 7 * width) - 1
        size = int.from_bytes(rest[:width]) & ones
        return 0 if size == ones else len(head) - len(rest) + width + size
    return 0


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
