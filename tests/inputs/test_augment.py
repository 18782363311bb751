import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from uniperceiver.errors import InputError
from uniperceiver.inputs.augment import Augment, mix_pairs, random_region
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.views import load_training_view, load_views
from uniperceiver.model.cards import Clips
from uniperceiver.seeding import seeded

FORMAT = ImageFormat(size=32)
POLICIES = ["rand-m9-n3-mstd0.5-inc1-p0.9-mmax12", "rand-tweights", "augmix-m5-w2-d2-a0.5-b1", "v0", "originalr", "3a"]


@pytest.fixture
def photo(tmp_path):
    pixels = np.random.default_rng(0).integers(30, 220, (12, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((192, 144)).save(tmp_path / "a.jpg")
    return tmp_path / "a.jpg"


def view(path, augment, seed=0):
    with seeded(seed):
        return load_training_view(path, FORMAT, Clips(), 0.875, augment)


def test_no_augmentation_gives_the_evaluation_view(photo):
    assert torch.equal(view(photo, Augment()), load_views(photo, FORMAT, Clips(), 0.875)[0])


def test_a_flip_mirrors_a_reduced_decoding(photo):
    difference = (view(photo, Augment(flip=1.0)).flip(-1) - view(photo, Augment())).abs().mean()
    assert 0 < difference < 0.15


@pytest.mark.parametrize(
    "augment",
    [Augment(min_scale=0.3), Augment(flip=0.5), Augment(color_jitter=0.4), Augment(erase=0.5)]
    + [Augment(auto_augment=policy) for policy in POLICIES],
    ids=str,
)
def test_each_option_varies_with_the_seed_alone(photo, augment):
    views = [view(photo, augment, seed) for seed in range(8)]
    assert all(each.shape == (1, 3, 32, 32) and each.isfinite().all() for each in views)
    assert any(not torch.equal(each, views[0]) for each in views)
    copy = pickle.loads(pickle.dumps(augment))
    assert all(torch.equal(view(photo, copy, seed), views[seed]) for seed in reversed(range(8)))


def test_it_is_timms_training_pipeline(tmp_path, photo):
    from timm.data import create_transform

    image = Image.open(photo).resize((32, 32))
    image.save(tmp_path / "a.png")
    settings = {"scale": (1, 1), "ratio": (1, 1), "hflip": 0, "interpolation": "bicubic", "separate": True}
    _, colour, final = create_transform(
        32, is_training=True, auto_augment=POLICIES[0], re_prob=0.5, re_mode="pixel", **settings
    )
    for seed in range(8):
        with seeded(seed):
            ours = load_training_view(
                tmp_path / "a.png", FORMAT, Clips(), 1.0, Augment(auto_augment=POLICIES[0], erase=0.5)
            )
        with seeded(seed):
            torch.testing.assert_close(ours[0], final(colour(image)))


@pytest.mark.parametrize(("resize", "width"), [("crop", 200), ("squash", 800)])
def test_random_regions_keep_enough(resize, width):
    with seeded(0):
        sizes = [random_region(Image.new("RGB", (width, 200)), ImageFormat(resize=resize), 0.5).size for _ in range(99)]
    shares = [w * h / (width * 200) for w, h in sizes]
    assert 0.49 < min(shares) < 0.6 and max(shares) > 0.9


@pytest.mark.parametrize(
    "settings",
    [{"auto_augment": text} for text in ("random", "rand-x3", "rand-strong", "rand-m9.5", "v1", "augmix-a0")],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Augment(**settings)


def mix(count, seed=0, **settings):
    """Mix pictures that are their own one-hot label everywhere, spread over 3 frames x 3 channels."""
    labels = torch.arange(count) % 9
    pixels = torch.eye(9)[labels].view(count, 3, 3, 1, 1).repeat(1, 1, 1, 12, 12)
    before = pixels.clone()
    with seeded(seed):
        mixed, shares = mix_pairs(pixels, labels, 9, **settings)
    assert torch.equal(pixels, before)
    return before, mixed, shares


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 0.0), (0.0, 1.0), (0.8, 1.0)])
def test_labels_follow_the_pixels_within_each_pair(mixup, cutmix):
    before, mixed, shares = mix(9, mixup=mixup, cutmix=cutmix)
    torch.testing.assert_close(mixed.mean((-1, -2)).flatten(1), shares)
    torch.testing.assert_close(mixed[0:8:2] + mixed[1:8:2], before[0:8:2] + before[1:8:2])
    assert torch.equal(mixed[8], before[8])
    assert len(set(shares.diagonal()[0:8:2].tolist())) > 2
    assert torch.equal(mix(4, mixup=mixup, cutmix=cutmix)[1], mixed[:4])


def test_probability_and_switch():
    before, mixed, _ = mix(1000, mixup=5.0, cutmix=5.0, probability=0.6, switch=0.25)
    changed, blended = (mixed != before).flatten(1).any(1), (mixed != mixed.round()).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.6, abs=0.07)
    assert blended.float().mean() == pytest.approx(0.45, abs=0.07)
    before, mixed, shares = mix(9, mixup=0.0, cutmix=0.0)
    assert torch.equal(mixed, before) and torch.equal(shares, torch.eye(9))
