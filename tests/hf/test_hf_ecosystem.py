"""What transformers does with a model of its own: pipelines, Trainer and the hub."""

import json
import shutil

import numpy as np
import pytest
import torch
from mock_hub import mock_hub
from PIL import Image
from torch.testing import assert_close
from transformers import AutoModel, AutoProcessor, PreTrainedModel, ProcessorMixin, pipeline

import uniperceiver.hf  # noqa: F401
from uniperceiver import InputError, Predictor
from uniperceiver.config import load_config, train
from uniperceiver.data import Record
from uniperceiver.loading.locating import find_folder
from uniperceiver.tasks import Caption

COLOURS = ["red", "green", "blue"]
WALLS = [f"a {colour} wall" for colour in COLOURS]


@pytest.fixture
def model(trained):
    return AutoModel.from_pretrained(trained / "model")


@pytest.fixture(scope="module")
def processor(trained):
    return AutoProcessor.from_pretrained(trained / "model")


@pytest.fixture
def files(data):
    return [str(data / f"classes/{colour}/7.png") for colour in COLOURS]


def test_they_are_of_transformers_own_kinds(model, processor):
    assert isinstance(model, PreTrainedModel) and isinstance(processor, ProcessorMixin)
    assert "Tokenizer" in repr(processor) and model.num_parameters(exclude_embeddings=True) < model.num_parameters()


def test_the_pipeline_for_captions(trained, files):
    captioner, expected = (
        pipeline("image-text-to-text", trained / "model"),
        Predictor.from_pretrained(trained).caption(files),
    )
    assert [each["generated_text"] for each in captioner(files, [""] * 3)] == expected
    assert captioner(files[0], "a wall", max_new_tokens=4)[0]["generated_text"] == "a wall painted red"
    rows = [{"images": file, "text": text} for file, text in zip(files, ["", "a wall painted", "a wall"], strict=True)]
    assert list(captioner((row for row in rows), batch_size=3)) == [captioner(**row) for row in rows]
    asked = {"role": "user", "content": [{"type": "image", "url": files[1]}]}
    assert captioner(text=[asked])[0]["generated_text"][-1] == {"role": "assistant", "content": expected[1]}
    with pytest.raises(InputError, match="follows no instructions"):
        captioner(text=[{"role": "user", "content": [*asked["content"], {"type": "text", "text": "What is it?"}]}])
    begun = captioner(text=[asked, {"role": "assistant", "content": [{"type": "text", "text": "a wall"}]}])
    assert begun[0]["generated_text"][-1]["content"][0]["text"] == "a wall painted green"


def test_the_pipeline_for_labels(trained, model, processor, files):
    classifier = pipeline("zero-shot-image-classification", trained / "model")
    results = classifier(files, candidate_labels=COLOURS, hypothesis_template="a {} wall", batch_size=2)
    assert [each[0]["label"] for each in results] == COLOURS
    found = [[{one["label"]: one["score"] for one in each}[colour] for colour in COLOURS] for each in results]
    assert_close(torch.tensor(found), model(**processor(files, WALLS)).logits_per_image.softmax(dim=1))


def test_the_pipeline_for_labels_crops_as_the_predictor_does(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    next(card for card in stored["architecture"]["tasks"] if card["name"] == "retrieval")["crop"] = 0.5
    (folder / "config.json").write_text(json.dumps(stored))
    framed = np.full((32, 32, 3), (220, 30, 30), dtype=np.uint8)
    framed[8:24, 8:24] = 30, 30, 220
    image, predictor = Image.fromarray(framed), Predictor.from_pretrained(folder, device="cpu")
    cosines = torch.tensor(list(predictor.match(image, WALLS)[0].values()))
    found = pipeline("zero-shot-image-classification", folder)(image, candidate_labels=WALLS, hypothesis_template="{}")
    scores = torch.tensor([{each["label"]: each["score"] for each in found}[text] for text in WALLS])
    assert_close(scores, (cosines * predictor.model.logit_scale("retrieval")).softmax(dim=0), atol=1e-4, rtol=0)


def test_the_caption_loss_is_the_trainers(model, processor, files):
    texts, core = ["a red wall", "a wall painted green", "a red wall"], model.model
    task, inputs = Caption(core.config.card("caption"), core.config, processor.core), processor(files, texts)
    batch = task.batch([Record("", captions=(text,)) for text in texts], inputs.pixel_values)
    expected = task.loss(core, core(batch.inputs, batch.targets), batch)
    assert_close(model(**inputs, labels=inputs.input_ids).loss, expected)
    assert_close(model(**processor(files, suffix=texts)).loss, expected)
    written = model.generate(**processor(files[:1], "a wall"), num_beams=1, return_dict_in_generate=True)
    rest = model(**processor(files[:1], "a wall", suffix="painted red")).loss
    assert processor.decode(written.sequences[0]) == "a wall painted red"
    assert_close(rest, -written.logprobs[0, 2:].mean())


def test_the_contrastive_loss_is_clips(model, processor, files):
    from transformers.models.clip import modeling_clip

    inputs = processor(files, WALLS[::-1])
    output = model(**inputs, return_loss=True)
    both_ways = (modeling_clip.contrastive_loss(output.logits_per_text), modeling_clip.contrastive_loss(output[1]))
    assert_close(output.loss, sum(both_ways) / 2)
    captions = model(**inputs, labels=inputs.input_ids).loss
    assert_close(model(**inputs, labels=inputs.input_ids, return_loss=True).loss, captions + output.loss)


def trainer_for(model, processor, rows, folder, *, matching=False, task=None, **options):
    pytest.importorskip("accelerate", reason="Trainer needs accelerate, from the dev extra")
    from transformers import Trainer, TrainingArguments

    def collate(rows):
        images, texts = zip(*rows, strict=True)
        inputs = {**processor(images, texts), "return_loss": True} if matching else processor(images, suffix=texts)
        return {**inputs, "task": task}

    options = {"max_steps": 2, "learning_rate": 1e-2, "use_cpu": True, "report_to": [], "disable_tqdm": True} | options
    arguments = TrainingArguments(folder, **options)
    return Trainer(model, arguments, data_collator=collate, train_dataset=list(rows), processing_class=processor)


@pytest.mark.parametrize("matching", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_trainer_teaches_saves_and_resumes(trained, model, processor, files, tmp_path, matching, caplog):
    wrong, again = WALLS[1:] + WALLS[:1], AutoModel.from_pretrained(trained / "model")
    options = {"matching": matching, "max_steps": 30, "save_steps": 28}
    first, second = (
        trainer_for(x, processor, zip(files, wrong, strict=True), tmp_path, **options) for x in (model, again)
    )
    first.train()
    assert caplog.text.count("share the weights that are trained") == 1
    first.save_model(tmp_path / "model")
    taught = Predictor.from_pretrained(tmp_path / "model")
    assert wrong == ([max(x, key=x.get) for x in taught.match(files, WALLS)] if matching else taught.caption(files))
    second.train(str(tmp_path / "checkpoint-28"))
    assert_close(again.state_dict(), model.state_dict(), atol=1e-3, rtol=0)


def test_trainer_leaves_the_base_and_earlier_tasks_as_they_are(outside, data, files, tmp_path):
    start, keys = outside["clip"], "SOLVER.PATIENCE 0 SOLVER.MAX_ITER 2 SOLVER.WARMUP_ITERS 0 SOLVER.BASE_LR 0.05"
    assert all(each.requires_grad for each in AutoModel.from_pretrained(find_folder(start)).parameters())
    for recipe, source in (("search", "captions.jsonl"), ("classes", "classes")):
        paths = ["DATA", data / source, "MODEL.WEIGHTS", start, "OUTPUT_DIR", tmp_path / recipe]
        train(load_config(f"adapt/{recipe}", [*map(str, paths), *keys.split(), "DATALOADER.CACHE_IMAGES", "False"]))
        start = tmp_path / recipe / "model"
    model, processor = AutoModel.from_pretrained(start), AutoProcessor.from_pretrained(start)
    rows, tasks = list(zip(files, WALLS, strict=True)), ("base", "retrieval", "classification")
    before = [model(**processor(files, WALLS), task=task).logits_per_image for task in tasks]
    trainer_for(model, processor, rows, tmp_path, matching=True, task="classification", weight_decay=0.1).train()
    after = [model.eval()(**processor(files, WALLS), task=task).logits_per_image for task in tasks]
    assert [a.equal(b) for a, b in zip(before, after, strict=True)] == [True, True, False]
    with pytest.raises(InputError, match="weights of retrieval are frozen"):
        trainer_for(model, processor, rows, tmp_path, matching=True, task="retrieval").train()


def test_gradient_checkpointing_recomputes_and_changes_no_result(trained, model, processor, files, tmp_path):
    again, passes = AutoModel.from_pretrained(trained / "model"), []
    for each, wanted in ((model, False), (again, True)):
        passes.append([])
        norm = next(x for x in each.model.encoder.blocks[0].modules() if isinstance(x, torch.nn.LayerNorm))
        norm.register_forward_pre_hook(lambda *_: passes[-1].append(1))
        trainer_for(each, processor, zip(files, WALLS, strict=True), tmp_path, gradient_checkpointing=wanted).train()
    assert len(passes[1]) == 2 * len(passes[0]) > 0
    assert_close(again.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("option", ["label_smoothing_factor", "neftune_noise_alpha"])
def test_what_trainer_cannot_do_is_refused_before_a_step(model, processor, files, tmp_path, option):
    trainer = trainer_for(model, processor, zip(files, WALLS, strict=True), tmp_path, **{option: 0.1})
    with pytest.raises((InputError, NotImplementedError), match=option):
        trainer.train()
    assert trainer.state.global_step == 0


def test_the_generation_config_is_saved(model, processor, files, tmp_path):
    model.generation_config.update(max_new_tokens=2, num_beams=3)
    model.save_pretrained(tmp_path)
    again = AutoModel.from_pretrained(tmp_path)
    assert again.generation_config.num_beams == 3 and again.generate(**processor(files)).shape == (3, 2)


def test_what_is_pushed_loads_by_its_id(trained, model, processor, files, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, tmp_path) as hub:
        model.push_to_hub("someone/walls")
        processor.push_to_hub("someone/walls")
        assert b"Predictor.from_pretrained" in hub.models["someone/walls"]["README.md"]
        assert (
            Predictor.from_pretrained("someone/walls")
            .embed(files)
            .equal(Predictor.from_pretrained(trained).embed(files))
        )


def test_mistakes_are_named(model, processor, files):
    inputs, picture = processor(files, WALLS), {"type": "image", "path": files[0]}
    for message, call in {
        "a copy of input_ids": lambda: model(**inputs, labels=inputs.input_ids + 1),
        "needs both": lambda: model(**processor(files), return_loss=True),
        "not 2 for 3": lambda: model(**processor(files, WALLS[:2]), return_loss=True),
        "2 texts for 3 suffixes": lambda: processor(files, WALLS[:2], suffix=WALLS),
        "no room for its suffix": lambda: processor(files, WALLS, suffix=WALLS, max_length=3),
        "exactly one image": lambda: processor.apply_chat_template([{"role": "user", "content": [picture] * 2}]),
        "no system": lambda: processor.apply_chat_template([{"role": "system", "content": "Be brief."}]),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
