import io
import os
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps
from safetensors.torch import load_file

from uniperceiver.errors import InputError
from uniperceiver.inputs.augment import Augment
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.images import DecodedImages, load_image, prepare_image
from uniperceiver.inputs.media_files import find_media, is_video
from uniperceiver.inputs.views import load_training_view, load_views
from uniperceiver.model.cards import Clips
from uniperceiver.seeding import seeded

PLAIN = ImageFormat(size=16, mean=(0, 0, 0), std=(1, 1, 1))


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def distance(a, b):
    return np.abs(np.asarray(a, dtype=float) - np.asarray(b, dtype=float)).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    noise(24, 16).save(path, exif=exif)
    with open(path, "rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file))
    image = load_image(path)
    assert image.size == ((16, 24) if orientation > 4 else (24, 16))
    assert distance(image, expected) == distance(load_image(image), expected) == 0
    assert torch.equal(load_training_view(path, PLAIN, Clips(), 1.0, Augment())[0], prepare_image(expected, PLAIN))


@pytest.mark.parametrize("augment", [Augment(), Augment(0.3, 0.5, 0.4, "rand-m9", 1.0)])
def test_kept_pictures_give_the_same_views_and_stay_within_their_budget(tmp_path, augment):
    paths, decoded = [tmp_path / "kept.jpg", tmp_path / "beyond.jpg"], DecodedImages(4 * 40 * 30 + 2000)

    def view(path, seed, decoded=None):
        with seeded(seed):
            return load_training_view(path, PLAIN, Clips(), 1.0, augment, decoded)

    for path in paths:
        noise(40, 30).save(path)
        assert all(torch.equal(view(path, seed, decoded), view(path, seed)) for seed in range(4))
        expected = view(path, 9)
        path.unlink()
    assert torch.equal(view(paths[0], 9, decoded), expected)
    with pytest.raises(InputError, match="does not exist"):
        view(paths[1], 9, decoded)


def test_a_callers_image_is_left_alone(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(24, 16).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        assert load_image(image, at_least=2).size == load_image(image).size == (16, 24)
        assert image.size == (24, 16) and "exif" in image.info


@pytest.mark.parametrize(
    ("mode", "colour", "format", "options", "expected"),
    [
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("P", (10, 200, 30), "PNG", {}, (10, 200, 30)),
        ("P", (10, 200, 30), "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("RGB", (9, 90, 200), "PNG", {"icc_profile": b"damaged", "exif": b"Exif\0\0damaged"}, (9, 90, 200)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 300, "PNG", {"transparency": 300}, (255, 255, 255)),
        ("I;16B", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("I;16", 200, "PPM", {}, (1, 1, 1)),
        ("I", 200, "TIFF", {}, (200, 200, 200)),
        ("F", 0.4, "TIFF", {}, (102, 102, 102)),
        ("F", float("nan"), "TIFF", {}, (0, 0, 0)),
        ("F", -9999.0, "TIFF", {}, (0, 0, 0)),
    ],
)
def test_colour_modes_under_a_wrong_suffix(tmp_path, mode, colour, format, options, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / "a.JPEG", format, **options)
    image = load_image(tmp_path / "a.JPEG")
    assert image.mode == "RGB" and image.getpixel((4, 4)) == expected


def test_floats_with_no_usual_range_are_stretched():
    image = load_image(Image.fromarray(np.array([[-500, 100, 1000]], dtype=np.float32)))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 102, 255]


def test_a_colour_profile_is_applied_once(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    Image.new("RGBA", (4, 4), "red").save(tmp_path / "a.png", icc_profile=swapped)
    assert load_image(load_image(tmp_path / "a.png")).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)


@pytest.mark.parametrize("suffix", ["gif", "png"])
def test_an_animation_gives_its_first_frame(tmp_path, suffix):
    first, second = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    assert load_image(tmp_path / f"a.{suffix}").getpixel((0, 0)) == (255, 0, 0)


def test_arrays_and_tensors_in_either_layout():
    array = np.array(noise(7, 5))
    planes = torch.from_numpy(array).permute(2, 0, 1)
    floats = (planes / 255).requires_grad_()
    for source in (array, array / 255, array.astype(int), planes, planes.numpy(), floats, planes.permute(1, 2, 0)):
        assert np.array_equal(load_image(source), array)
    for source in (array[..., 0], array[..., :1], planes[:1]):
        assert np.array_equal(load_image(source), array[..., [0, 0, 0]])
    assert np.array_equal(load_image(planes[:, :3, :3]), load_image(array[:3, :3]))


@pytest.mark.parametrize(
    "source", [np.zeros(4), np.zeros((5, 6, 7)), np.zeros((0, 5, 3)), np.full((5, 5), np.nan), -torch.ones(3, 5, 5), 7]
)
def test_what_is_not_a_picture_is_refused(source):
    with pytest.raises(InputError, match="An image"):
        load_image(source)


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def encoded(format):
    buffer = io.BytesIO()
    noise(48, 48).save(buffer, format)
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_files_are_named(tmp_path):
    jpeg = encoded("JPEG")
    cases = {
        "half.jpg": (jpeg[: len(jpeg) // 2], "cut off"),
        "half.png": (encoded("PNG")[:3000], "cut off"),
        "empty.jpg": (b"", "empty"),
        "page.jpg": (b"<html>404</html>", "not an image"),
        "postscript.jpg": (encoded("EPS"), "not an image"),
        "large.png": (png_header(13300, 13300), "175,000,000"),
        "huge.png": (png_header(10**5, 10**5), "175,000,000"),
    }
    for name, (content, cause) in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            load_image(tmp_path / name)
    with pytest.raises(InputError, match="missing.jpg does not exist"):
        load_image(tmp_path / "missing.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(InputError, match="pipe.jpg is not a regular file"):
        load_image(tmp_path / "pipe.jpg")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "TIFF"])
def test_damage_gives_a_picture_or_an_input_error(tmp_path, format):
    rng, whole = random.Random(0), encoded(format)
    for _ in range(30):
        content = bytearray(whole)
        content[rng.randrange(200)] ^= 1 << rng.randrange(8)
        (tmp_path / "a.img").write_bytes(content)
        try:
            assert load_image(tmp_path / "a.img").mode == "RGB"
        except InputError as error:
            assert "a.img" in str(error)


def test_reduced_decoding_keeps_the_short_side_long_enough(tmp_path):
    noise(320, 200).save(tmp_path / "a.jpg")
    sizes = [load_image(tmp_path / "a.jpg", at_least).size for at_least in (None, 101, 100, 50, 1)]
    assert sizes == [(320, 200), (320, 200), (160, 100), (80, 50), (40, 25)]


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_resize_settings(interpolation):
    image, method = noise(50, 30), Image.Resampling[interpolation.upper()]
    cropped, squashed = image.resize((30, 18), method).crop((7, 1, 23, 17)), image.resize((16, 16), method)
    for resize, crop, expected in (("crop", 0.875, cropped), ("squash", 1.0, squashed)):
        format = ImageFormat(16, (0.5,) * 3, (0.25,) * 3, resize, interpolation)
        expected = (torch.from_numpy(np.array(expected)).permute(2, 0, 1) / 255 - 0.5) / 0.25
        torch.testing.assert_close(prepare_image(image, format, crop), expected)
    with pytest.raises(InputError, match="crop is 1.5"):
        prepare_image(image, PLAIN, 1.5)


@pytest.mark.parametrize("resize", ["crop", "squash"])
@pytest.mark.parametrize("size", [(1, 3_000_000), (3_000_000, 1)])
def test_a_thin_strip_is_not_enlarged_whole(size, resize):
    image = Image.new("RGB", size)
    image.paste("white", (size[0] // 3, size[1] // 3, size[0] - size[0] // 3, size[1] - size[1] // 3))
    pixels = prepare_image(image, ImageFormat(224, (0, 0, 0), (1, 1, 1), resize))
    assert pixels.shape == (3, 224, 224) and pixels[:, 112, 112].tolist() == [1, 1, 1]


@pytest.mark.parametrize("case", ["dense", "moe_variants"])
def test_published_preprocessing(shared, case):
    folder = shared / "reference" / case
    arrays = load_file(folder / "expected.safetensors")
    for zoom, crop in (("", 1.0), ("_zoom", 0.875)):
        expected = dict(enumerate(arrays[f"image.pixels{zoom}"]))
        if case == "dense":
            expected |= {name: arrays[f"preprocess.{name}{zoom}"] for name in ("wide", "tall")}
        for name, pixels in expected.items():
            views = load_views(folder / "images" / f"{name}.png", ImageFormat(size=32), Clips(frames=8, crops=3), crop)
            torch.testing.assert_close(views, pixels[None, None], atol=1e-5, rtol=0)


def test_awkward_images_match_their_plain_counterparts(shared):
    images = {path.name: load_image(path) for path in find_media([shared / "data" / "awkward_images"])}
    assert len(images) == 28 and {image.mode for image in images.values()} == {"RGB"}
    alike = {
        "Landscape_1.jpg": ["Landscape_3.jpg", "Landscape_6.jpg"],
        "Portrait_1.jpg": ["Portrait_5.jpg", "Portrait_8.jpg"],
        "hopper.png": [f"hopper.{suffix}" for suffix in ("jpg", "gif", "bmp", "tif", "webp", "avif")],
        "pil_sample_rgb.jpg": ["pil_sample_cmyk.jpg"],
        "pil123rgba.png": ["pil123p.png"],
        "iss634.gif": ["iss634.webp"],
    }
    for plain, others in alike.items():
        for name in others:
            assert distance(images[plain].reduce(4), images[name].reduce(4)) < 4, name
    assert np.mean(images["16_bit_binary_pgm.png"]) == pytest.approx(127.5, abs=2)


def test_finding_media(tmp_path):
    for name in ("b.JPG", "a/2.mp4", "a/1.png", "a/notes.txt", "a/._1.png", ".cache/c.png", "text/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "a" / "knot").symlink_to("knot")
    found = [path.relative_to(tmp_path).as_posix() for path in find_media([tmp_path / "gone.txt", str(tmp_path)])]
    assert found == ["gone.txt", "a/1.png", "a/2.mp4", "b.JPG"]
    assert [is_video(name) for name in found] == [False, False, True, False]
    with pytest.raises(InputError, match="text holds no images"):
        list(find_media([tmp_path / "text"]))


def test_finding_media_does_not_import_torch():
    code = "import sys, uniperceiver.inputs.media_files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
