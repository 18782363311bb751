import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor

import uniperceiver.hf  # noqa: F401
from uniperceiver import InputError, Predictor, UniPerceiverProcessor
from uniperceiver.model import captions
from uniperceiver.segments import Segment

TEXTS = ["a red wall", "a wall painted green", "blue"]


@pytest.fixture(scope="module")
def model(trained):
    return AutoModel.from_pretrained(trained / "model")


@pytest.fixture(scope="module")
def processor(trained):
    return AutoProcessor.from_pretrained(trained / "model")


@pytest.fixture(scope="module")
def predictor(trained):
    return Predictor.from_pretrained(trained, device="cpu")


@pytest.fixture
def files(data):
    return [data / f"classes/{colour}/7.png" for colour in ("red", "green", "blue")]


def test_captions_are_the_predictors(model, processor, predictor, files, data):
    inputs = processor(images=files, return_tensors="pt").to(model.device)
    ids = model.generate(**inputs, num_beams=3, max_new_tokens=7)
    written = processor.batch_decode(ids, skip_special_tokens=True)
    assert written == predictor.caption(files, beams=3, max_tokens=7) and "red" in written[0]
    assert processor.decode(ids[1]) == written[1]
    assert processor.decode(ids[0], skip_special_tokens=False).startswith(f"{written[0]}<|end|>")
    clips = [data / "red_test.mp4", data / "blue_test.mp4"]
    assert processor.batch_decode(model.generate(**processor(videos=clips))) == predictor.caption(clips)


def test_features_and_logits_are_the_predictors(model, processor, predictor, files, data):
    images, texts = predictor.embed(files), predictor.embed(texts=TEXTS)
    torch.testing.assert_close(model.get_image_features(**processor(images=files)), images)
    torch.testing.assert_close(model.get_text_features(**processor(text=TEXTS, padding="max_length")), texts)
    output = model(**processor(images=files, text=TEXTS[:2], padding=True, truncation=True))
    torch.testing.assert_close(output.logits_per_image, model.model.logit_scale("retrieval") * images @ texts[:2].T)
    assert output.logits_per_text.argmax(dim=1).tolist() == [0, 1]
    assert list(model(**processor(text=TEXTS))) == ["text_embeds"]
    clip = data / "red_test.mp4"
    torch.testing.assert_close(model(**processor(videos=clip)).image_embeds, predictor.embed(clip))


def test_a_text_is_continued_as_teacher_forcing_would(model, processor, files):
    prompts = ["a wall painted", "", "a wall painted"]
    ids = model.generate(**processor(images=files, text=prompts), num_beams=1, max_new_tokens=2)
    config, route = model.model.config, captions.image_route("caption")
    for file, prompt, row in zip(files, prompts, ids.tolist(), strict=True):
        expected = processor.core.tokenizer.encode(prompt)
        for _ in range(2):
            words, _ = captions.teacher_forced(config, "caption", [[[*expected, config.text.end_id]]])
            image = Segment(processor(images=file).pixel_values, route)
            expected.append(int(model.model.word_logits([image, *words], config.card("caption"))[-1].argmax()))
        assert processor.decode(row) == processor.decode(expected)
    with_beams = model.generate(**processor(images=files, text="a wall"), num_beams=3)
    assert processor.batch_decode(with_beams) == [f"a wall painted {colour}" for colour in ("red", "green", "blue")]


def test_lengths(model, processor, files):
    plain, prompted = processor(images=files), processor(images=files, text="a wall")
    assert model.generate(**plain, max_length=2).shape == (3, 2)
    assert model.generate(**prompted, max_length=3).shape == (3, 3)
    assert model.generate(**prompted, max_new_tokens=1, max_length=9).shape == (3, 3)
    assert model.generate(**plain, max_length=10_000).equal(model.generate(**plain))
    for inputs, least in ((plain, {"min_length": 9}), (prompted, {"min_new_tokens": 7})):
        assert (model.generate(**inputs, **least, max_length=12)[:, :9] != processor.tokenizer.eos_token_id).all()


def test_sampling_follows_the_seed(model, processor, files, caplog):
    inputs = processor(images=files)

    def draw(**options):
        torch.manual_seed(0)
        return processor.batch_decode(model.generate(**inputs, do_sample=True, num_return_sequences=2, **options))

    greedy = processor.batch_decode(model.generate(**inputs, num_beams=1, temperature=0))
    assert "does not use temperature" in caplog.text
    assert draw(top_k=1) == [text for text in greedy for _ in range(2)]
    assert draw(temperature=5.0) == draw(temperature=5.0) != draw(top_k=1)


def test_every_form_of_image_gives_the_same_pixels(processor, files):
    expected = processor(images=files).pixel_values
    arrays = np.stack([np.asarray(Image.open(file)) for file in files])
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)
    for images in (map(str, files), [Image.open(file) for file in files], list(arrays), arrays, tensors, tensors / 255):
        assert processor(images=images).pixel_values.equal(expected)
    assert processor(images=arrays[0]).pixel_values.equal(expected[:1])
    assert processor(videos=arrays).pixel_values.shape == (1, 2, 3, 16, 16)
    assert np.array_equal(processor(images=files, return_tensors="np")["pixel_values"], expected.numpy())


def test_images_are_cropped_as_the_task_was_trained(trained, files, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    stored["architecture"]["tasks"][0]["crop"] = 0.5
    (folder / "config.json").write_text(json.dumps(stored))
    processor = UniPerceiverProcessor.from_pretrained(folder)
    default, half, whole = (processor(files, crop=crop)["pixel_values"] for crop in (None, 0.5, 1.0))
    assert default.equal(half) and not half.equal(whole)
    assert processor(files, task="retrieval")["pixel_values"].equal(whole)


def test_dtype_and_device_map(trained, processor, predictor, files):
    half = AutoModelForImageTextToText.from_pretrained(trained / "model", dtype=torch.bfloat16, device_map={"": "cpu"})
    assert half.dtype == torch.bfloat16 and not half.training
    for inputs in (processor(images=files), processor(images=files).to("cpu", torch.bfloat16)):
        assert (half.get_image_features(**inputs).float() - predictor.embed(files)).abs().max() < 0.05
    assert AutoModel.from_pretrained(trained / "model", dtype="auto", device_map="cpu").dtype == torch.float32


def test_what_is_saved_loads_again(model, processor, predictor, files, tmp_path):
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).architecture["width"] == 32
    assert Predictor.from_pretrained(tmp_path, device="cpu").embed(files).equal(predictor.embed(files))
    again = AutoModel.from_pretrained(tmp_path)(**AutoProcessor.from_pretrained(tmp_path)(files, TEXTS))
    assert again.logits_per_image.equal(model(**processor(files, TEXTS)).logits_per_image)


def test_a_hub_id_loads_at_its_revision(trained, processor, files, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--someone--walls"
    (repository / "refs").mkdir(parents=True)
    for name, digit in (("main", "a"), ("v2", "b")):
        (repository / "refs" / name).write_text(digit * 40)
        shutil.copytree(trained / "model", repository / "snapshots" / (digit * 40))
    changed = AutoModel.from_pretrained(trained / "model")
    changed.model.logit_scales["retrieval"].data.zero_()
    changed.save_pretrained(repository / "snapshots" / ("b" * 40))

    cache = {"cache_dir": tmp_path, "local_files_only": True}
    main, second = (AutoModel.from_pretrained("someone/walls", revision=each, **cache) for each in (None, "v2"))
    assert second.model.logit_scale("retrieval") == 1 < main.model.logit_scale("retrieval")
    from_hub = AutoProcessor.from_pretrained("someone/walls", revision="v2", **cache)
    assert from_hub(files).pixel_values.equal(processor(files).pixel_values)
    with pytest.raises(InputError, match="someone/else is not a folder"):
        type(main).from_pretrained("someone/else", **cache)


def test_mistakes_are_named(trained, model, processor, files):
    folder, inputs = trained / "model", processor(images=files)
    changed = AutoConfig.from_pretrained(folder)
    changed.architecture["depth"] = 1
    for message, call in {
        "one device": lambda: AutoModel.from_pretrained(folder, device_map={"a": "cpu", "b": "disk"}),
        "no option load_in_8bit": lambda: AutoModel.from_pretrained(folder, load_in_8bit=True),
        "fixed by the weights": lambda: AutoModel.from_pretrained(folder, config=changed),
        "2 texts for 3 images": lambda: model.generate(**processor(files, TEXTS[:2])),
        "no room": lambda: model.generate(**processor(files, "a red wall"), max_length=3),
        "num_return_sequences": lambda: model.generate(**inputs, num_return_sequences=2),
        "differ in length": lambda: processor(text=TEXTS, padding=False),
        "over 3 tokens": lambda: processor(text=TEXTS, truncation=False, max_length=3),
        "must lie between 2": lambda: processor(text=TEXTS, max_length=10_000),
        "'pt' or 'np'": lambda: processor(files, return_tensors="tf"),
        "images is empty": lambda: processor([]),
        "share a batch": lambda: processor(files, videos=files),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_the_bare_import_stays_light():
    code = "import sys, uniperceiver; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
