"""Requests that a model cannot meet, and settings that would otherwise give a wrong result without a word."""

import projects
import pytest
import torch

from uniperceiver import InputError, Predictor


def test_a_classifier_says_that_it_cannot_write_or_answer(data, tmp_path):
    projects.run(data, tmp_path, ["classification"], "SOLVER.MAX_ITER 1")
    predictor, file = Predictor.from_pretrained(tmp_path / "run"), data / "classes/red/0.png"
    with pytest.raises(InputError, match="can do classification, but has never learned to write.*SmolVLM"):
        predictor.caption(file)
    with pytest.raises(InputError, match="has not learned to answer"):
        predictor.answer(file, "what?")


def test_a_captioner_says_that_its_answers_mean_nothing_and_keeps_its_route(data, tmp_path, caplog):
    projects.run(data, tmp_path, ["caption"], "SOLVER.MAX_ITER 1 MOE.ROUTER none")
    predictor, file = Predictor.from_pretrained(tmp_path / "run"), data / "classes/red/0.png"
    predictor.answer(file, "what?")
    assert "answers mean nothing" in caplog.text
    with pytest.raises(InputError, match="never seen a prompt"):
        predictor.caption(file, prompt="say it in French")

    keys = f"SOLVER.MAX_ITER 0 MOE.ROUTER task MODEL.WEIGHTS {tmp_path / 'run'}"
    projects.run(data, tmp_path / "next", ["classification"], keys)
    assert Predictor.from_pretrained(tmp_path / "next/run").caption(file) == predictor.caption(file)


def test_a_caption_task_learns_behind_its_prompt(data, tmp_path):
    projects.run(data, tmp_path, ["caption"], ["SOLVER.MAX_ITER", "1", "TASKS.caption.PROMPT", "a wall"])
    predictor, file = Predictor.from_pretrained(tmp_path / "run"), data / "classes/red/0.png"
    pixels, ids = predictor.processor(images=file)["pixel_values"], predictor.processor.tokenizer.encode("a wall")
    stored, given, none = (
        predictor.model.generate(pixels, prompt_ids=each, return_dict_in_generate=True).logprobs
        for each in (None, [ids], [[]])
    )
    assert stored.equal(given) and not stored.equal(none)


def test_embedded_texts_give_the_cosines_of_match_for_clips(data, tmp_path, caplog):
    projects.run(data, tmp_path, ["retrieval", "video_retrieval"], "MOE.ROUTER task SOLVER.TASKS_PER_STEP 0")
    predictor, clip = Predictor.from_pretrained(tmp_path / "run"), data / "red_test.mp4"
    texts = predictor.embed(texts="a red wall", media="video")
    assert "media='video'" not in caplog.text
    assert (predictor.embed(clip) @ texts.T).item() == pytest.approx(
        predictor.match(clip, "a red wall")[0]["a red wall"]
    )
    assert not torch.allclose(predictor.embed(texts="a red wall"), texts) and "media='video'" in caplog.text


def test_an_image_that_opens_with_a_word_is_not_cached_while_that_learns(outside, data, tmp_path, store):
    sizes = "MODEL.WIDTH null MODEL.HEADS null MODEL.IMAGE.SIZE null MODEL.IMAGE.PATCH null"
    keys = f"MODEL.INIT.IMAGE {outside['siglip']} MODEL.FREEZE image MODEL.LEAD marker {sizes} SOLVER.MAX_ITER 1"
    projects.run(data, tmp_path / "learns", ["retrieval"], keys)
    assert not any(store.glob("*.safetensors"))
    projects.run(data, tmp_path / "frozen", ["retrieval"], f"{keys} MODEL.FREEZE [image,embeddings.text]")
    assert any(store.glob("*.safetensors"))
