import gc
import json
import random
import struct
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from av.codec.context import Flags
from av.stream import Disposition
from safetensors.torch import load_file

from uniperceiver.errors import InputError
from uniperceiver.inputs import video as video_module
from uniperceiver.inputs.augment import Augment
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.media_files import find_media, is_video
from uniperceiver.inputs.video import check_video, frame_indices, read_frames, scan_video
from uniperceiver.inputs.views import load_training_view, load_views
from uniperceiver.model.cards import Clips
from uniperceiver.seeding import seeded

PLAIN = ImageFormat(size=16, mean=(0, 0, 0), std=(1, 1, 1))
PUBLISHED = ImageFormat(size=32, video_mean=(0.5,) * 3, video_std=(0.5,) * 3)


def numbered(count):
    """Frames [count, 32, 64, 3] that show their number in binary, as eight bars."""
    bits = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1) * 255
    return np.tile(bits.repeat(8, axis=1)[:, None, :, None], (1, 32, 1, 3))


def number(image):
    return int(np.packbits(np.asarray(image)[16, 4::8, 0] > 127)[0])


def numbers(path, indices):
    return [number(image) for _, image in read_frames(scan_video(path), indices)]


def write(path, frames, codec="libx264", times=None, options=None, pixels="yuv420p", **settings):
    with av.open(f"file:{path}", "w", container_options=options) as container:
        extra = {"x264-params": "scenecut=0:b-adapt=0"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate=25, options=extra)
        stream.height, stream.width = frames[0].shape[:2]
        for name, value in {"pix_fmt": pixels, "gop_size": 12, "thread_count": 1, **settings}.items():
            setattr(stream.codec_context, name, value)
        for time, array in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(array)
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_sound(path, cover):
    with av.open(path, "w") as container:
        sound = container.add_stream("aac", rate=8000, layout="mono")
        if cover:
            picture = container.add_stream("png", width=64, height=32, pix_fmt="rgb24")
            picture.disposition = Disposition.attached_pic.value
            container.mux(picture.encode(av.VideoFrame.from_ndarray(numbered(1)[0])) + picture.encode())
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux(sound.encode(frame) + sound.encode())
    return path


def test_published_frame_sampling(shared):
    for case in json.loads((shared / "reference/dense/expected.json").read_text())["frame_sampling"]:
        clips = Clips(frames=case["frames"], stride=case["stride"], views=case["clips"])
        assert frame_indices(case["total"], case["fps"], clips) == case["indices"]


@pytest.mark.parametrize(
    ("total", "clips", "expected"),
    [
        (1, Clips(8), [[0] * 8]),
        (3, Clips(8), [[0, 0, 0, 1, 1, 2, 2, 2]]),
        (9, Clips(1), [[4]]),
        (8, Clips(8), [list(range(8))]),
        (80, Clips(2, views=2), [[10, 50], [30, 70]]),
        (10, Clips(4, stride=4), [[0, 4, 8, 2]]),
        (99, Clips(2, stride=8, interleave=2), [[0, 8], [4, 12]]),
        (99, Clips(2, stride=8, interleave=2, consecutive=True), [[0, 4], [8, 12]]),
    ],
)
def test_frame_sampling(total, clips, expected):
    assert frame_indices(total, 30, clips) == expected


def test_a_position_gives_one_run():
    assert frame_indices(40, 30, Clips(2, views=3), position=0.25) == [[5, 25]]
    assert frame_indices(40, 30, Clips(2, stride=8, views=3, interleave=2), position=0.999) == [[24, 32]]


@pytest.mark.parametrize("clips", [Clips(0), Clips(2, stride=-1), Clips(10**9), Clips(2, crops=2)])
def test_impossible_sampling_is_refused(clips):
    with pytest.raises(InputError):
        load_views(numbered(2), PLAIN, clips, 1.0)


def test_published_video_preprocessing(shared, tmp_path):
    arrays = load_file(shared / "reference/dense/expected.safetensors")
    files = [
        write(tmp_path / f"{i}.mkv", clip.numpy(), "ffv1", pixels="bgr0")
        for i, clip in enumerate(arrays["video.frames"])
    ]
    for name, crops in (("video.pixels", 1), ("video.pixels_3crop", 3)):
        for sources in (arrays["video.frames"], files):
            views = torch.cat([load_views(clip, PUBLISHED, Clips(3, crops=crops), 0.875) for clip in sources])
            torch.testing.assert_close(views, arrays[name], atol=1e-5, rtol=0)


def test_frames_are_otherwise_treated_as_images():
    frames = np.random.default_rng(0).integers(0, 256, (4, 30, 47, 3), dtype=np.uint8)
    views = load_views(frames, PLAIN, Clips(2, views=2, crops=3), 0.875)
    assert views.shape == (6, 2, 3, 16, 16)
    for view, run in ((1, (0, 2)), (4, (1, 3))):
        images = [load_views(frames[index], PLAIN, Clips(), 0.875)[0, 0] for index in run]
        assert torch.equal(views[view], torch.stack(images))


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("a.mp4", "libx264", {}),
        ("fragments.mp4", "libx264", {"options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("trimmed.mp4", "libx264", {"times": range(-5, 95)}),
        ("10:30 %d é.mov", "mpeg4", {}),
        ("a.mkv", "libx264", {}),
        ("live.webm", "libvpx", {"options": {"live": "1"}}),
        ("a.avi", "libx264", {}),
        ("b.avi", "mpeg4", {"max_b_frames": 2}),
        ("c.avi", "mjpeg", {"pixels": "yuvj420p"}),
        ("a.ts", "libx264", {}),
        ("a.mpg", "mpeg2video", {"max_b_frames": 2}),
        ("interlaced.mts", "mpeg2video", {"flags": Flags.interlaced_dct.value}),
        ("hdr.mov", "libx264", {"pixels": "yuv420p10le", "colorspace": 9, "color_primaries": 9, "color_trc": 18}),
        ("a.flv", "flv", {}),
        ("a.wmv", "wmv2", {}),
        ("a.h264", "libx264", {}),
    ],
)
def test_containers_give_the_exact_frames(tmp_path, name, codec, settings):
    path = write(tmp_path / name, numbered(100), codec, **settings)
    hidden = 5 if name == "trimmed.mp4" else 0
    video = scan_video(path)
    assert (len(video), video.fps) == (100 - hidden, 25)
    for indices in (range(len(video)), [3, 40, 41, 72, len(video) - 1], [47], [48], [59]):
        assert numbers(path, indices) == [index + hidden for index in indices]
    check_video(path)


@pytest.mark.parametrize("count", [1, 3])
def test_short_clips_fill_all_frames_in_order(tmp_path, count):
    path = write(tmp_path / "a.mp4", [np.full((32, 32, 3), 100 * i, np.uint8) for i in range(count)])
    views = load_views(path.rename(tmp_path / "no_suffix"), PLAIN, Clips(8), 1.0)
    levels = (views[0].mean((1, 2, 3)) * 2.55).round().tolist()
    assert levels == ([0] * 8 if count == 1 else [0, 0, 0, 1, 1, 2, 2, 2])


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_a_variable_rate_is_sampled_by_time(tmp_path, name, codec):
    path = write(tmp_path / name, numbered(41), codec, times=[0, *range(40, 80)], max_b_frames=0)
    video = scan_video(path)
    first, second, third, fourth = numbers(path, frame_indices(len(video), video.fps, Clips(4))[0])
    assert (first, second) == (0, 0) and abs(third - 11) <= 1 and abs(fourth - 31) <= 1


@pytest.mark.parametrize("restart", [0, 9000])
def test_joined_recordings_play_one_after_the_other(tmp_path, restart):
    first = write(tmp_path / "a.ts", numbered(30))
    second = write(tmp_path / "b.ts", numbered(60)[30:], times=range(restart, restart + 30))
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert numbers(tmp_path / "joined.ts", [10, 45, 59]) == [10, 45, 59]


@pytest.mark.parametrize("claimed", [0, 7, 5000])
def test_the_stated_frame_count_is_not_believed(tmp_path, claimed):
    path = write(tmp_path / "a.avi", numbered(30), "mpeg4")
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.index(b"avih") + 24, claimed)
    struct.pack_into("<I", content, content.index(b"strh") + 40, claimed)
    path.write_bytes(content)
    assert len(scan_video(path)) == 30 and numbers(path, [0, 29]) == [0, 29]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),  # A phone held upright.
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_rotation(tmp_path, matrix, shown):
    frame = np.zeros((32, 64, 3), np.uint8)
    frame[:16, :16] = 255
    path = write(tmp_path / "a.mp4", [frame] * 2)
    content = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    ((_, image),) = read_frames(scan_video(path), [1])
    assert np.array_equal(np.asarray(image) > 127, shown(frame) > 127)


def test_wide_pixels_are_made_square(tmp_path):
    path = write(tmp_path / "a.mp4", numbered(2), sample_aspect_ratio=Fraction(3, 2))
    assert [image.size for _, image in read_frames(scan_video(path), [0])] == [(96, 32)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"colorspace": 1}, (254, 116, 69)), ({"colorspace": 6}, (241, 103, 74)), ({"color_range": 2}, (226, 105, 78))],
)
def test_the_stated_colour_space_is_used(tmp_path, settings, expected):
    planes = np.stack([np.full((32, 32), value, np.uint8) for value in (137, 95, 191)])
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", width=32, height=32, pix_fmt="yuv444p", options={"qp": "0"})
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")) + stream.encode())
    ((_, image),) = read_frames(scan_video(tmp_path / "a.mp4"), [0])
    assert image.getpixel((8, 8)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(
    ("curve", "grey", "white", "orange"),
    [(16, 0.38, 0.58, (0.4682, 0.3936, 0.279)), (18, 0.38, 0.75, (0.5762, 0.3951, 0.1988))],
)
def test_hdr_is_tone_mapped(tmp_path, curve, grey, white, orange):
    """The signals are those of 26 nits, of 203, of the brightest light, and of sRGB's (180, 100, 40) at 203."""
    colours = np.array([[0] * 3, [grey] * 3, [white] * 3, [1] * 3, orange])
    luma = colours @ [0.2627, 0.6780, 0.0593]
    blue, red = (colours[:, 2] - luma) / 1.8814, (colours[:, 0] - luma) / 1.4746
    planes = np.stack([64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red]).round().astype("<u2")
    frame = av.VideoFrame(80, 16, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(np.resize(values.repeat(16), plane.line_size // 2)[None].repeat(16, axis=0))
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("libx264", width=80, height=16, pix_fmt="yuv444p10le", options={"qp": "0"})
        for name, value in {"colorspace": 9, "color_primaries": 9, "color_trc": curve}.items():
            setattr(stream.codec_context, name, value)
        container.mux(stream.encode(frame) + stream.encode())
    ((_, image),) = read_frames(scan_video(tmp_path / "a.mov"), [0])
    expected = [[0] * 3, [100] * 3, [243] * 3, [254] * 3, [180, 100, 40]]
    assert np.asarray(image)[8, 8::16].astype(int) == pytest.approx(np.array(expected), abs=3)


@pytest.mark.parametrize("name", ["a.mp4", "index_first.mp4", "a.mkv", "a.avi", "a.flv"])
def test_a_cut_off_file_is_named(tmp_path, name):
    frames = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), dtype=np.uint8)
    path = write(tmp_path / name, frames, options={"movflags": "faststart"} if "first" in name else None)
    whole = path.read_bytes()
    path.write_bytes(whole + b"a trailer that players ignore" * ("mp4" in name))
    check_video(path)
    with av.open(path) as container:
        between = [packet.pos for packet in container.demux() if packet.size][5:15]
    for length in (*range(len(whole) // 4, len(whole) * 3 // 4, len(whole) // 13), *between):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"{name} is (damaged, )?cut off"):
            check_video(path)


@pytest.mark.parametrize("format", ["matroska", "avi", "flv"])
def test_a_streamed_recording_states_no_size_and_is_whole(tmp_path, format):
    with open(tmp_path / "a.video", "wb") as file:
        pipe = SimpleNamespace(write=file.write)
        with av.open(pipe, "w", format=format) as container:
            stream = container.add_stream("libx264", rate=25, width=64, height=32)
            for array in numbered(20):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(array)))
            container.mux(stream.encode())
    assert numbers(tmp_path / "a.video", [0, 19]) == [0, 19]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_bytes_and_open_files_are_read_as_paths_are(tmp_path, name):
    path = write(tmp_path / name, numbered(60))
    with open(path, "rb") as file:
        for source in (path.read_bytes(), file):
            assert is_video(source) and numbers(source, [3, 55]) == [3, 55]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv", "a.ts"])
def test_sound_that_outlasts_the_picture_is_no_sign_of_a_cut(tmp_path, name):
    with av.open(tmp_path / name, "w") as container:
        picture = container.add_stream("libx264", rate=25, width=64, height=32)
        sound = container.add_stream("aac", rate=8000, layout="mono")
        for array in numbered(10):
            container.mux(picture.encode(av.VideoFrame.from_ndarray(array)))
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.float32), format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux(picture.encode() + sound.encode(frame) + sound.encode())
    assert numbers(tmp_path / name, [0]) == [0]


@pytest.mark.parametrize("cover", [False, True])
def test_sound_alone_is_named(tmp_path, cover):
    with pytest.raises(InputError, match="song.mp4 has sound but no video"):
        check_video(write_sound(tmp_path / "song.mp4", cover))


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize(
    "text",
    ["ffconcat version 1.0\nfile a.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"],
)
def test_playlists_are_not_followed(tmp_path, name, text):
    check_video(write(tmp_path / "a.ts", numbered(25)))
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*not a video"):
        check_video(tmp_path / name)
    assert not is_video(text.replace("a.ts", str(tmp_path / "a.ts")).encode())


def test_limits(tmp_path, monkeypatch):
    (tmp_path / "wide.y4m").write_bytes(b"YUV4MPEG2 W10000 H10000 F25:1\nFRAME\n")
    with pytest.raises(InputError, match="wide.y4m.*pixels"):
        check_video(tmp_path / "wide.y4m")
    monkeypatch.setattr(video_module, "MAX_FRAMES", 5)
    with pytest.raises(InputError, match="more than 5 frames"):
        check_video(write(tmp_path / "a.mp4", numbered(6)))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_damage_gives_frames_or_an_input_error(tmp_path, name):
    rng, path = random.Random(0), write(tmp_path / name, numbered(40))
    whole = path.read_bytes()
    for _ in range(25):
        content = bytearray(whole)
        for _ in range(10):
            content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        try:
            assert load_views(path, PLAIN, Clips(3), 1.0).shape == (1, 3, 3, 16, 16)
        except InputError as error:
            assert name in str(error)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.flv"])
def test_a_long_video_is_skipped_through_and_not_kept(tmp_path, monkeypatch, name):
    path, decode, decoded = write(tmp_path / name, numbered(250)), video_module._decode, []

    def counting(*arguments, **options):
        for number, frame in decode(*arguments, **options):
            decoded.append(number)
            yield number, frame

    monkeypatch.setattr(video_module, "_decode", counting)
    gc.collect()
    assert numbers(path, [100, 240]) == [100, 240]
    assert len(decoded) < 40
    assert not [each for each in gc.get_objects() if type(each) is av.VideoFrame]


def test_training_starts_anywhere_and_keeps_the_order(tmp_path):
    path = write(tmp_path / "a.mp4", [np.full((32, 32, 3), 10 * i, np.uint8) for i in range(24)])
    starts = set()
    for seed in range(12):
        with seeded(seed):
            view = load_training_view(path, PLAIN, Clips(3, views=2, crops=3), 1.0, Augment())
        first, second, third = (view.mean((1, 2, 3)) * 25.5).round().tolist()
        assert (second, third) == (first + 8, first + 16)
        starts.add(first)
    assert len(starts) > 3


@pytest.mark.parametrize("format", [PLAIN, PUBLISHED])
def test_all_frames_are_augmented_alike(tmp_path, format):
    frame = np.random.default_rng(0).integers(0, 256, (40, 48, 3), dtype=np.uint8)
    path = write(tmp_path / "a.mkv", [frame] * 4, "ffv1", pixels="bgr0")
    plain = load_training_view(path, format, Clips(4), 0.875, Augment())
    assert torch.equal(plain, load_views(path, format, Clips(4), 0.875)[0])
    views = []
    for seed in (0, 0, 1):
        with seeded(seed):
            views.append(load_training_view(path, format, Clips(4), 1.0, Augment(0.3, 0.5, 0.4, "rand-m9", 1.0)))
        assert torch.equal(views[-1], views[-1][:1].expand(4, -1, -1, -1))
    assert torch.equal(views[0], views[1]) and not torch.equal(views[0], views[2])


@pytest.mark.slow
def test_real_clips_match_plain_decoding(shared):
    for path in find_media([shared / "data/msvd/videos", shared / "data/weizmann/videos"]):
        video = scan_video(path)
        (run,) = frame_indices(len(video), video.fps, Clips(4))
        with av.open(path) as container:
            frames = enumerate(container.decode(video=0))
            expected = {index: frame.to_image() for index, frame in frames if index in run}
        for index, image in read_frames(video, run):
            # Some of these clips have pixels that are not quite square.
            assert np.array_equal(image, expected[index].resize(image.size)), (path.name, index)
