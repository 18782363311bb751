import shutil

import projects
import pytest
import transformers
from PIL import Image
from projects import logged, run

from uniperceiver import InputError, UniPerceiver
from uniperceiver.model.encoder import Encoder
from uniperceiver.seeding import seeded

TASKS = ["caption", "retrieval", "vqa"]


def tower(folder, seed=0):
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=8
    )
    with seeded(seed):
        transformers.Dinov2Model(config).save_pretrained(folder)
    frozen = f"MODEL.INIT.IMAGE {folder} MODEL.FREEZE image MODEL.TEXT.FIRST_LAYER 1"
    return f"{frozen} MODEL.IMAGE.NORMALIZE_MEMORY true MOE.LAYERS all SOLVER.TASKS_PER_STEP 0"


def test_cached_training_equals_uncached_and_leaves_the_tower_alone(data, tmp_path, store):
    overrides = f"{tower(tmp_path / 'tower')} MODEL.DROPOUT 0.2"
    run(data, tmp_path / "plain", TASKS, f"{overrides} DATALOADER.CACHE_IMAGES false")
    assert not store.exists()
    run(data, tmp_path / "cached", TASKS, overrides)
    assert len(list(store.glob("*.safetensors"))) == 2 * 21 and store.stat().st_mode & 0o77 == 0  # A note for each.
    for cached, plain in zip(logged(tmp_path / "cached"), logged(tmp_path / "plain"), strict=True):
        assert (cached["loss"], cached["grad_norm"]) == pytest.approx((plain["loss"], plain["grad_norm"]), rel=1e-3)
    trained = UniPerceiver.from_pretrained(tmp_path / "plain/run").encoder.blocks[1].branch("image")
    assert trained.mlp.up.weight.equal(
        transformers.Dinov2Model.from_pretrained(tmp_path / "tower").encoder.layer[1].mlp.fc1.weight
    )


def test_entries_are_keyed_by_weights_preprocessing_and_content(data, tmp_path, monkeypatch, store):
    data, counts, encode = shutil.copytree(data, tmp_path / "data"), [], Encoder.encode_image
    monkeypatch.setattr(Encoder, "encode_image", lambda self, image: counts.append(len(image)) or encode(self, image))

    def encoded(name, overrides):
        counts.clear()
        run(data, tmp_path / name, ["caption"], f"{overrides} SOLVER.MAX_ITER 1")
        return sum(counts)

    overrides = tower(tmp_path / "tower")
    assert (encoded("first", overrides), encoded("again", f"{overrides} SEED 1")) == (21, 0)
    max(store.iterdir(), key=lambda each: each.stat().st_size).write_bytes(b"cut")
    assert encoded("damaged", overrides) == 1
    Image.new("RGB", (16, 16), "white").save(data / "classes/red/0.png")
    assert encoded("edited", overrides) == 1
    assert encoded("cropped", f"{overrides} TASKS.caption.CROP 0.5") == 20  # The white one looks as it did.
    assert encoded("other", tower(tmp_path / "other_tower", seed=1)) == 21
    entries = set(store.glob("*.safetensors"))
    encoded("augmented", f"{overrides} TASKS.caption.AUGMENT.FLIP 0.5 TASKS.caption.CROP 0.7")
    assert set(store.glob("*.safetensors")) == entries


def test_keys_that_would_break_a_tower_are_refused(data, tmp_path):
    with pytest.raises(InputError, match="MODEL.HEADS is 4.*fixes it at 2"):
        projects.run(data, tmp_path, ["caption"], f"{tower(tmp_path / 'tower')} MODEL.HEADS 4")
    with pytest.raises(InputError, match="image has no tower of its own"):
        projects.run(data, tmp_path, ["caption"], "MODEL.FREEZE image")
