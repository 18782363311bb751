"""Converted models: where they come from, how they are kept whole, and how results refer to them."""

import errno
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from mock_hub import COMMIT, mock_hub
from outside_models import cosines, logit_factor
from PIL import Image
from run.test_adapt import adapt
from safetensors.torch import load, load_file
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, UniPerceiver, export_task
from uniperceiver.families.table import FAMILIES
from uniperceiver.inputs.tiles import own_resolution
from uniperceiver.loading.locating import find_folder
from uniperceiver.model import TaskCard
from uniperceiver.search import Searcher, update_index


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def clip(outside, tmp_path):
    return shutil.copytree(outside["clip"], tmp_path / "here/clip")


@pytest.fixture
def hub(monkeypatch, tmp_path, outside):
    with mock_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.models["a/clip"] = {path.name: path.read_bytes() for path in outside["clip"].iterdir()}
        yield hub


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("damage", ["zeros", "model.safetensors", "tokenizer.json", "source.json"])
def test_a_damaged_conversion_is_made_again(clip, damage):
    folder = find_folder(clip)
    whole, weights = {path: path.read_bytes() for path in folder.iterdir()}, folder / "model.safetensors"
    if damage == "zeros":
        before = weights.stat()
        weights.write_bytes(whole[weights][:-4096] + bytes(4096))
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        (folder / damage).unlink()
    assert find_folder(clip) == folder
    assert_close(load_file(weights), load(whole[weights]), atol=0, rtol=0)
    assert set(folder.iterdir()) == set(whole)


def test_what_a_killed_conversion_left_is_removed(clip):
    folder = find_folder(clip)
    shutil.copytree(folder, folder.with_name("tmpabcd1234"))
    folder.rename(folder.with_name(".other.partial"))
    find_folder(clip)
    assert not [*folder.parent.glob("tmp*"), *folder.parent.glob(".*.partial")]


def test_editing_a_readme_converts_nothing(clip):
    first = find_folder(clip)
    (clip / "README.md").write_text("mine")
    assert find_folder(clip) == first


def test_a_read_only_cache_is_named(clip, monkeypatch):
    def refuse(path, *_, **__):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)  # Modes do not bind root.
    with pytest.raises(InputError, match="cannot be written.*HF_ASSETS_CACHE"):
        find_folder(clip)


def test_a_converted_model_opens_without_transformers_or_the_exporter(clip):
    find_folder(clip)
    code = "import sys, uniperceiver as u; u.Predictor.from_pretrained(sys.argv[1]); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code, clip], text=True).split())
    assert "uniperceiver.loading" in imported and not imported & {"transformers", "uniperceiver.export"}


def test_no_absolute_path_is_stored_and_a_result_and_its_index_move_with_the_base(clip, data, tmp_path):
    here, there, photo = clip.parent, tmp_path / "there", data / "classes/red/7.png"
    edit(clip / "config.json", _name_or_path=str(clip))
    result = adapt("search", clip, data, here / "run")
    for format in ("peft", "transformers"):
        export_task(result, here / format, format=format)
    for file in (file for folder in (result, here / "peft", here / "transformers") for file in folder.iterdir()):
        assert os.fsencode(tmp_path.parent) not in file.read_bytes(), file
    expected = Predictor.from_pretrained(result).embed([photo])
    alone = shutil.copytree(result, tmp_path / "alone")
    assert Predictor.from_pretrained(alone).embed([photo]).equal(expected)
    update_index(result, data / "classes/red", out=here / "index")

    result = here.rename(there) / "run/model"
    assert Predictor.from_pretrained(result).embed([photo]).equal(expected)
    (there / "clip").rename(there / "renamed")
    with pytest.raises(InputError, match="has moved.*base.id"):
        UniPerceiver.from_pretrained(result)
    base = json.loads((result / "config.json").read_text())["base"]
    edit(result / "config.json", base=base | {"id": "../../renamed"})
    assert Searcher.open(there / "index").by_example(photo)[0].score == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("converted", [True, False])
def test_a_base_on_another_drive(clip, tmp_path, monkeypatch, converted):
    def relpath(*_):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    model = UniPerceiver.from_pretrained(clip)
    model.save_pretrained(tmp_path / "own")
    with monkeypatch.context() as windows:
        windows.setattr("os.path.relpath", relpath)
        model.save_pretrained(tmp_path / "tuned", base=clip if converted else tmp_path / "own")
    assert str(tmp_path) not in (tmp_path / "tuned/config.json").read_text()
    assert_close(UniPerceiver.from_pretrained(tmp_path / "tuned").state_dict(), model.state_dict())


def test_weights_are_as_readable_as_the_other_files(clip, tmp_path):
    UniPerceiver.from_pretrained(clip).save_pretrained(tmp_path / "out")
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


def test_quantized_weights_are_refused(clip):
    edit(clip / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="quantization_config"):
        find_folder(clip)


def test_nested_processor_settings_win_as_in_transformers(clip):
    plain = json.loads((clip / "preprocessor_config.json").read_text())
    (clip / "processor_config.json").write_text(json.dumps({"image_processor": plain | {"image_mean": [0.1] * 3}}))
    theirs = hf.AutoImageProcessor.from_pretrained(clip, backend="pil").image_mean
    assert Predictor.from_pretrained(clip).processor.image_format.mean == tuple(theirs) == (0.1,) * 3


def test_a_stored_output_layer_that_differs_is_kept(outside, tmp_path):
    folder = shutil.copytree(outside["idefics3"], tmp_path / "model")
    edit(folder / "config.json", tie_word_embeddings=True)
    theirs = hf.AutoModelForImageTextToText.from_pretrained(folder).lm_head.weight
    assert UniPerceiver.from_pretrained(folder).encoder.word_table.equal(theirs)


def test_hub_options_reach_the_base(hub, tmp_path):
    options = {"cache_dir": tmp_path / "elsewhere"}
    UniPerceiver.from_pretrained("a/clip").save_pretrained(tmp_path / "tuned", base="a/clip")
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(InputError, match="not in the cache"):
        UniPerceiver.from_pretrained(tmp_path / "tuned", hub_options=options | {"local_files_only": True})
    UniPerceiver.from_pretrained(tmp_path / "tuned", hub_options=options)
    assert (tmp_path / "elsewhere/models--a--clip").is_dir() and not (tmp_path / "hub").exists()


def test_an_adapter_on_the_hub_and_an_export_from_part_of_a_download(hub, data, tmp_path, monkeypatch):
    hub.models["a/clip"]["generation_config.json"] = b"{}"
    result, photo = adapt("search", "a/clip", data, tmp_path / "run"), data / "classes/red/7.png"
    export_task(result, tmp_path / "adapter", format="peft")
    hub.models["a/adapter"] = {path.name: path.read_bytes() for path in (tmp_path / "adapter").iterdir()}
    assert_close(*(Predictor.from_pretrained(each).embed([photo]) for each in ("a/adapter", result)))

    cache = tmp_path / "hub/models--a--clip"
    (cache / "snapshots" / COMMIT / "generation_config.json").unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="cache of downloads"):
        export_task(result, tmp_path / "out")
    shutil.rmtree(cache / "trees")  # As in a cache that was filled file by file.
    with pytest.raises(InputError, match="cache of downloads"):
        export_task(result, tmp_path / "out")


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_an_exported_classifier_has_its_crop_its_classes_and_its_lower_case(
    outside, data, tmp_path, monkeypatch, family
):
    keys = "TASKS.classification.CROP 0.75" + " TASKS.classification.MAX_LENGTH 40" * (family == "clip")
    result = adapt("classes", outside[family], data, tmp_path / "run", keys)
    export_task(result, out := tmp_path / "out")
    image = Image.fromarray(torch.randint(256, (40, 56, 3), generator=torch.manual_seed(0)).byte().numpy())
    ours = Predictor.from_pretrained(result)
    found = ours.classify(image)[0]
    template, case = ours.model.config.card("classification").template, str.upper if family == "siglip" else str
    texts = [template.format(case(label)) for label in found]

    def check(model, folder):
        logits = cosines(model, folder, [image], texts) * model.logit_scale.exp() * logit_factor(out)
        assert_close(logits.softmax(dim=1), torch.tensor([list(found.values())]), atol=2e-3, rtol=0)

    check(hf.AutoModel.from_pretrained(out), out)
    if family == "siglip":
        export_task(result, tmp_path / "adapter", format="peft")
        monkeypatch.chdir(tmp_path / "adapter")
        check(peft.AutoPeftModel.from_pretrained("."), ".")
    card, text = ours.model.config.card("classification"), (out / "README.md").read_text()
    assert "pipeline_tag: zero-shot-image-classification" in text
    assert repr(list(card.label_texts or card.labels)) in text and repr(card.template) in text


@pytest.mark.parametrize("resolution", [24, 72])
def test_an_exported_processor_cuts_the_tiles_of_the_task(outside, data, tmp_path, resolution):
    keys = f"TASKS.vqa.RESOLUTION {resolution} SOLVER.MAX_ITER 1"
    export_task(
        adapt("answers", outside["idefics3"], data, tmp_path / "run", keys), out := tmp_path / "out", format="peft"
    )
    images = hf.Idefics3Processor.from_pretrained(out, backend="pil").image_processor
    assert len(images([Image.new("RGB", (90, 90))]).pixel_values[0]) == {24: 1, 72: 10}[resolution]
    assert "processor=folder" in (out / "README.md").read_text()


def test_the_card_of_an_export_says_how_to_keep_a_small_picture_s_size(outside, tmp_path):
    ours, card = Predictor.from_pretrained(outside["idefics3"]).processor, TaskCard("a", "vqa", resolution=96)
    (note,) = FAMILIES["idefics3"].whole.export_inputs(tmp_path, card, ours.image_format, ours.tokenizer)
    formula = re.search("`size=(.*?)`", note)[1]
    for n in range(28, 96):
        expected = own_resolution(Image.new("RGB", (n, 9)), ours.image_format)
        assert eval(formula, {"n": n, "math": math}) == {"longest_edge": expected}


def test_the_code_on_an_adapter_s_card_gives_our_probabilities(outside, data, tmp_path, monkeypatch):
    result = adapt("classes", outside["clip"], data, tmp_path / "run", "TASKS.classification.MAX_LENGTH 40")
    export_task(result, out := tmp_path / "out", format="peft")
    monkeypatch.chdir(out)
    Image.new("RGB", (24, 24), "red").save("a.jpg")
    code = (out / "README.md").read_text().split("```python\n")[1].split("\n```")[0]
    *setup, call = code.replace("FOLDER_OR_HUB_ID", ".").splitlines()
    exec("\n".join(setup), names := {})
    found = {each["label"]: each["score"] for each in eval(call, names)}
    found = dict(
        zip(found, (torch.tensor([*found.values()]).log() * logit_factor(out)).softmax(0).tolist(), strict=True)
    )
    assert found == pytest.approx(Predictor.from_pretrained(result).classify("a.jpg")[0], abs=1e-4)
