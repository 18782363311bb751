"""What transformers does with a model of its own: pipelines, Trainer and the hub."""

import pytest
import torch
from mock_hub import mock_hub
from torch.testing import assert_close
from transformers import AutoModel, AutoProcessor, PreTrainedModel, ProcessorMixin, pipeline

import uniperceiver.hf  # noqa: F401
from uniperceiver import InputError, Predictor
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


def test_the_pipeline_for_captions(trained, files, caplog):
    captioner, expected = (
        pipeline("image-text-to-text", trained / "model"),
        Predictor.from_pretrained(trained).caption(files),
    )
    assert [each["generated_text"] for each in captioner(files, [""] * 3)] == expected
    assert captioner(files[0], "a wall", max_new_tokens=4)[0]["generated_text"] == "a wall painted red"
    rows = [{"images": file, "text": text} for file, text in zip(files, ["", "a wall painted", "a wall"], strict=True)]
    assert list(captioner((row for row in rows), batch_size=3)) == [captioner(**row) for row in rows]
    asked = {"role": "user", "content": [{"type": "image", "url": files[1]}, {"type": "text", "text": "Describe it."}]}
    assert captioner(text=[asked])[0]["generated_text"][-1] == {"role": "assistant", "content": expected[1]}
    assert "follows no instructions" in caplog.text
    begun = captioner(text=[asked, {"role": "assistant", "content": [{"type": "text", "text": "a wall"}]}])
    assert begun[0]["generated_text"][-1]["content"][0]["text"] == "a wall painted green"


def test_the_pipeline_for_labels(trained, model, processor, files):
    classifier = pipeline("zero-shot-image-classification", trained / "model")
    results = classifier(files, candidate_labels=COLOURS, hypothesis_template="a {} wall", batch_size=2)
    assert [each[0]["label"] for each in results] == COLOURS
    found = [[{one["label"]: one["score"] for one in each}[colour] for colour in COLOURS] for each in results]
    assert_close(torch.tensor(found), model(**processor(files, WALLS)).logits_per_image.softmax(dim=1))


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


def test_a_chat_model_takes_its_text_as_a_prompt(outside, files):
    folder, prompts = str(find_folder(outside["idefics3"])), ["what: is it?", "", "say what colour the wall is"]
    model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    predictor = Predictor.from_pretrained(folder)
    expected = [predictor.caption(a, prompt=b or None, max_tokens=5)[0] for a, b in zip(files, prompts, strict=True)]
    inputs = processor(files, prompts)
    ids = model.generate(**inputs, max_new_tokens=5)
    assert processor.batch_decode(ids[:, inputs.input_ids.shape[1] :]) == expected and len(set(expected)) > 1
    asked = [{"role": "user", "content": [{"type": "image", "path": files[0]}, {"type": "text", "text": prompts[0]}]}]
    (result,) = pipeline("image-text-to-text", folder)(text=asked, max_new_tokens=5, return_full_text=False)
    assert result["generated_text"].strip() == expected[0]

    core, own = model.model, processor.core.tokenizer
    answer = [*own.encode(core.config.chat.reply_prefix + "a wall"), own.format.end_id]
    likelihoods = core.log_likelihoods(
        inputs.pixel_values[::2], [answer], core.config.card("caption"), [own.encode(each) for each in prompts[::2]]
    )
    loss = model(**processor(files[::2], prompts[::2], suffix=["a wall"] * 2)).loss
    assert_close(loss, -likelihoods.mean() / len(answer), atol=1e-4, rtol=0)
    taught = processor.apply_chat_template([*asked, {"role": "assistant", "content": "a wall"}])
    assert_close(model(**taught).loss, -likelihoods[0, 0] / len(answer), atol=1e-4, rtol=0)


def test_the_contrastive_loss_is_clips(model, processor, files):
    from transformers.models.clip import modeling_clip

    inputs = processor(files, WALLS[::-1])
    output = model(**inputs, return_loss=True)
    both_ways = (modeling_clip.contrastive_loss(output.logits_per_text), modeling_clip.contrastive_loss(output[1]))
    assert_close(output.loss, sum(both_ways) / 2)
    captions = model(**inputs, labels=inputs.input_ids).loss
    assert_close(model(**inputs, labels=inputs.input_ids, return_loss=True).loss, captions + output.loss)


@pytest.mark.parametrize("loss", ["caption", "contrastive"])
def test_trainer_teaches_saves_and_resumes(trained, model, processor, files, tmp_path, loss):
    pytest.importorskip("accelerate", reason="Trainer needs accelerate, from the dev extra")
    from transformers import Trainer, TrainingArguments

    def collate(rows):
        images, texts = zip(*rows, strict=True)
        return (
            processor(images, suffix=texts) if loss == "caption" else {**processor(images, texts), "return_loss": True}
        )

    def train(model, resume=None):
        arguments = TrainingArguments(
            tmp_path, max_steps=30, save_steps=28, learning_rate=1e-2, use_cpu=True, report_to=[], disable_tqdm=True
        )
        rows = list(zip(files, wrong, strict=True))
        trainer = Trainer(model, arguments, data_collator=collate, train_dataset=rows, processing_class=processor)
        trainer.train(resume)
        return trainer

    wrong = WALLS[1:] + WALLS[:1]
    train(model).save_model(tmp_path / "model")
    taught = Predictor.from_pretrained(tmp_path / "model")
    found = (
        taught.caption(files) if loss == "caption" else [max(each, key=each.get) for each in taught.match(files, WALLS)]
    )
    assert found == wrong
    resumed = train(AutoModel.from_pretrained(trained / "model"), str(tmp_path / "checkpoint-28")).model
    assert_close(resumed.state_dict(), model.state_dict(), atol=1e-3, rtol=0)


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
