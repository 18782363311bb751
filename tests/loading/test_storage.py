import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from uniperceiver import InputError, UniPerceiver
from uniperceiver.files import atomic_folder, recover_folder


@pytest.fixture
def folder(tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("config", tiny.VARIANTS.values(), ids=tiny.VARIANTS)
def test_round_trip(config, tmp_path):
    model = tiny.model(config)
    model.save_pretrained(tmp_path)
    loaded = UniPerceiver.from_pretrained(tmp_path)
    assert loaded.config == config and not loaded.training
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_an_extra_vocabulary_row_names_the_key_and_both_shapes(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({**weights, "encoder.embeddings.text.words": torch.zeros(13, 16)}, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"text.words has shape \[13, 16\].*\[12, 16\]"):
        UniPerceiver.from_pretrained(folder)


def test_cut_off_weights(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(InputError, match="model.safetensors is damaged"):
        UniPerceiver.from_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"format_version": None}, "not written by"),
        ({"architecture": {"width": "x"}}, "width"),
        ({"architecture": {"heads": 0}}, "config.json: Impossible"),
        ({"architecture": {"depth": 10**9}}, "config.json: Impossible"),
    ],
)
def test_foreign_config(folder, change, message):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        UniPerceiver.from_pretrained(folder)


def test_stored_vocabulary_is_used_only_with_its_own_weights(tmp_path):
    config = tiny.VARIANTS["probe_encoded"]
    model = tiny.model(config)
    table = model.vocabularies.get("caption")
    model.save_pretrained(tmp_path / "a")
    assert UniPerceiver.from_pretrained(tmp_path / "a").vocabularies.current()["words"].equal(table)
    tiny.model(config, seed=1).save_pretrained(tmp_path / "b")
    shutil.copy(tmp_path / "b/model.safetensors", tmp_path / "a")
    assert UniPerceiver.from_pretrained(tmp_path / "a").vocabularies.current() == {}


def test_a_folder_with_a_base_keeps_only_what_changed(folder, tmp_path):
    tuned = UniPerceiver.from_pretrained(folder)
    with torch.no_grad():
        tuned.logit_scales["caption"].add_(1)
    tuned.save_pretrained(tmp_path / "tuned", base=folder)
    assert list(load_file(tmp_path / "tuned/model.safetensors")) == ["logit_scales.caption"]
    assert_close(UniPerceiver.from_pretrained(tmp_path / "tuned").state_dict(), tuned.state_dict())
    tiny.model(seed=1).save_pretrained(folder)
    with pytest.raises(InputError, match="moved or changed"):
        UniPerceiver.from_pretrained(tmp_path / "tuned")


def test_a_failed_or_killed_replacement_leaves_the_old_folder(folder):
    with pytest.raises(OSError), atomic_folder(folder) as temporary:
        (temporary / "config.json").write_text("half")
        raise OSError("disk full")
    folder.rename(folder.with_name(".model.previous"))
    recover_folder(folder)
    assert UniPerceiver.from_pretrained(folder).config == tiny.CONFIG
    assert [path.name for path in folder.parent.iterdir()] == ["model"]
