"""Several tasks of one base model: from one look, in one batch, in int8, combined, and as activated LoRAs."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from outside_models import written
from PIL import Image
from test_adapt import adapt, outputs
from test_chat_runs import run, write_rows

from uniperceiver import InputError, Predictor, UniPerceiver, UniPerceiverProcessor, combine, export_task, fold
from uniperceiver.cli import main
from uniperceiver.generation.loop import Decoder
from uniperceiver.hf.model import UniPerceiverModel
from uniperceiver.model import BASE
from uniperceiver.model.captions import word_route
from uniperceiver.model.encoder import Encoder
from uniperceiver.moe.int8 import has_int8
from uniperceiver.segments import Segment
from uniperceiver.tasks.frozen import Frozen

needs_int8 = pytest.mark.skipif(not has_int8(), reason="needs the int8 kernels")


@pytest.fixture(scope="module")
def apart(outside, data, tmp_path_factory):
    """By name, results that were trained apart, with unlike ranks and segments."""
    root, start = tmp_path_factory.mktemp("apart"), outside["idefics3"]
    rows = write_rows(root / "data", [{"image": f"{n}.png", "fields": {"odd": bool(n % 2)}} for n in range(8)])
    run("fields", start, rows, root / "fields", "TASKS.fields.RESOLUTION 24")
    return {
        "text": adapt("captions", start, data, root / "text", "NAME text MOE.SEGMENTS text MOE.RANK 2"),
        "caption": adapt("captions", start, data, root / "all", "MOE.RANK 3 MOE.NUM_EXPERTS 3 MOE.LAYERS [3]"),
        "vqa": adapt("answers", start, data, root / "vqa", "MOE.SEGMENTS text"),
        "fields": root / "fields",
    }


@pytest.fixture(scope="module")
def combined(apart, tmp_path_factory):
    out = tmp_path_factory.mktemp("combined")
    assert main(["combine", *map(str, apart.values()), "--out", str(out)]) == 0
    return out


@pytest.fixture
def files(data):
    return sorted((data / "classes").glob("*/[67].png"))


def alone(model, name, files, **options):
    predictor = Predictor.from_pretrained(model, batch_size=1, **options)
    if name == "vqa":
        return predictor.answer(files, "why", task=name, max_tokens=20)
    return (predictor.extract if name == "fields" else predictor.caption)(files, task=name, max_tokens=20)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        numbers = [each.logprobs if isinstance(each, str) else list(each.confidence.values()) for each in (a, b)]
        assert getattr(a, "fields", a) == getattr(b, "fields", b) and a.familiar == b.familiar
        assert numbers[0] == pytest.approx(numbers[1], abs=1e-3)


def test_together_equals_alone_and_combined_equals_separate(apart, combined, files, monkeypatch):
    looks, batches, encode, step = [], [], Encoder.encode_image, Decoder.step
    monkeypatch.setattr(Encoder, "encode_image", lambda self, image: looks.append(len(image)) or encode(self, image))
    monkeypatch.setattr(Decoder, "step", lambda self: batches.append({x.task for x in self.replies}) or step(self))
    names = ["text", "caption", "vqa", "base"]
    rows = Predictor.from_pretrained(combined).run(files, names, question="why", max_tokens=20, resolution=24)
    assert sum(looks) == len(files) and set(names) in batches
    rows = Predictor.from_pretrained(combined).run(files, list(apart), question="why", max_tokens=20)
    for name, model in apart.items():
        assert_same([row[name] for row in rows], alone(model, name, files))


def test_the_command_gives_each_task_its_own_row(combined, files, tmp_path, capsys):
    (bad := tmp_path / "bad.png").write_text("no picture")
    assert main(["run", str(combined), str(files[0]), str(bad), "--tasks", "text", "fields", "--json"]) == 1
    (row,) = map(json.loads, capsys.readouterr().out.splitlines())
    for name, command in (("text", "caption"), ("fields", "extract")):
        main([command, str(combined), str(files[0]), "--as", name, "--json"])
        assert {"file": row["file"], **row["tasks"][name]} == json.loads(capsys.readouterr().out)
    assert main(["run", str(combined), str(files[0]), "--tasks", "vqa"]) == 1
    assert "needs --question" in capsys.readouterr().err


def test_pictures_reach_the_disk_only_if_asked(apart, files, store, monkeypatch):
    expected = alone(apart["text"], "text", files)
    assert not store.exists()
    assert_same(alone(apart["text"], "text", files, cache=True), expected)
    monkeypatch.setattr(Encoder, "encode_image", None)
    assert_same(alone(apart["text"], "text", files, cache=True), expected)


def test_a_second_task_on_the_same_pictures_encodes_nothing(outside, data, tmp_path, store, monkeypatch):
    first = adapt("captions", outside["idefics3"], data, tmp_path / "first", "SOLVER.MAX_ITER 1")
    monkeypatch.setattr(Encoder, "encode_image", None)
    second = adapt("answers", first, data, tmp_path / "second", "SOLVER.MAX_ITER 1 MOE.RANK 7")
    assert UniPerceiver.from_pretrained(second).config.experts.ranks == (4, 7)


def test_names_and_bases_must_fit_and_a_task_can_be_dropped(apart, combined, outside, data, files, tmp_path):
    other = adapt("captions", outside["idefics3"], data, tmp_path / "other", "SEED 1 SOLVER.MAX_ITER 2")
    with pytest.raises(InputError, match="a task called caption. Rename one: NEW_NAME="):
        combine([combined, other], tmp_path / "clash")
    with pytest.raises(InputError, match="different base models: .*idefics3 and .*smolvlm"):
        combine([combined, outside["smolvlm"]], tmp_path / "bases")
    names = combine([combined, apart["vqa"], ("new", other)], tmp_path / "fewer", without=["fields", "text"])
    assert names == ["caption", "vqa", "new"]
    assert_same(alone(tmp_path / "fewer", "new", files), alone(other, "caption", files))
    assert len(UniPerceiver.from_pretrained(tmp_path / "fewer").config.experts.stages) == 3


def test_contrastive_results_combine(outside, data, files, tmp_path):
    parts = [adapt(recipe, outside["siglip"], data, tmp_path / recipe) for recipe in ("search", "classes")]
    combine(parts, tmp_path / "both")
    torch.testing.assert_close(outputs(tmp_path / "both", data, "retrieval"), outputs(parts[0], data, "retrieval"))
    rows = Predictor.from_pretrained(tmp_path / "both").run(files, ["classification", "retrieval"], texts=["red"])
    for row, scores in zip(rows, Predictor.from_pretrained(parts[1]).classify(files), strict=True):
        assert row["classification"] == pytest.approx(scores, abs=1e-4) and list(row["retrieval"]) == ["red"]


def test_an_activated_lora_writes_what_we_write(apart, outside, files, tmp_path):
    card = export_task(apart["text"], tmp_path / "adapter", format="peft")
    base = hf.AutoModelForImageTextToText.from_pretrained(outside["idefics3"])
    model, processor = (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter"),
        hf.AutoProcessor.from_pretrained(tmp_path / "adapter", backend="pil"),
    )
    ours = alone(apart["text"], "text", files)
    assert [written(model, processor, Image.open(each), card.prompt, 20) for each in files] == ours
    assert ours != alone(apart["text"], "base", files)
    combine([tmp_path / "adapter", apart["vqa"]], tmp_path / "both")
    assert_same(alone(tmp_path / "both", "text", files), ours)
    with pytest.raises(InputError, match="PEFT needs a fixed text.*MOE.SEGMENTS all"):
        export_task(apart["vqa"], tmp_path / "refused", format="peft")


@needs_int8
def test_a_task_runs_in_the_dtype_that_it_was_taught_in(apart, files):
    def sureness(**options):
        return [each.confidence["/odd"] for each in alone(apart["fields"], "fields", files, **options)]

    assert sureness() == sureness(dtype="int8") != sureness(dtype="float32")
    assert sureness() == pytest.approx(sureness(dtype="float32"), abs=0.1)
    assert_same(alone(apart["fields"], "base", files), alone(apart["fields"], "base", files, dtype="float32"))


@needs_int8
def test_tasks_from_all_recipes_share_one_look_in_int8(apart, outside, data, files, tmp_path, monkeypatch):
    start = apart["fields"]
    for recipe in ("captions", "answers"):
        start = adapt(recipe, start, data, tmp_path / recipe, dtype=None)
    predictor, looks, look = Predictor.from_pretrained(start), [], Frozen._through_tower
    monkeypatch.setattr(Frozen, "_through_tower", lambda *given: looks.append(len(given[1])) or look(*given))
    predictor.run(files[:1], names := ["fields", "caption", "vqa"], question="why", max_tokens=4, resolution=24)
    assert looks == [1] and all(map(predictor.model.is_int8, names))


@needs_int8
@pytest.mark.parametrize("recipe", ["classes", "search"])
def test_the_recipes_for_siglip_train_and_predict_in_int8(recipe, outside, data, files, tmp_path):
    model = adapt(recipe, outside["siglip"], data, tmp_path, dtype=None)

    def scores(**options):
        predictor = Predictor.from_pretrained(model, **options)
        rows = predictor.classify(files) if recipe == "classes" else predictor.match(files, ["red"], task="retrieval")
        return [score for row in rows for score in row.values()]

    assert scores() == scores(dtype="int8") != scores(dtype="float32")
    assert scores() == pytest.approx(scores(dtype="float32"), abs=0.1)


@needs_int8
def test_a_chat_model_in_bf16_writes_what_its_copy_in_fp32_does(outside, files, tmp_path):
    model = UniPerceiver.from_pretrained(outside["idefics3"], dtype=torch.bfloat16)
    for name in ("narrow", "wide"):
        model.save_pretrained(tmp_path / name)
        UniPerceiverProcessor.from_pretrained(outside["idefics3"]).save_pretrained(tmp_path / name)
        model.float()
    narrow, wide = (Predictor.from_pretrained(tmp_path / name, dtype="int8") for name in ("narrow", "wide"))
    assert_same(narrow.caption(files, max_tokens=8), wide.caption(files, max_tokens=8))
    assert narrow.model.encoder.output_words.dtype == torch.bfloat16
    assert narrow.model.encoder.embeddings.text.words.dtype == torch.bfloat16 != narrow.model.dtype
    narrow.model.encoder.prepared.int8 = False
    assert_same(narrow.caption(files, max_tokens=20), alone(tmp_path / "wide", None, files))


@needs_int8
@pytest.mark.parametrize("model", ["siglip", "trained"])
def test_int8_features_are_near_the_reference(outside, trained, files, model):
    folder = trained if model == "trained" else outside[model]
    exact, rounded = (Predictor.from_pretrained(folder, dtype=dtype).embed(files) for dtype in ("float32", "int8"))
    assert not exact.equal(rounded) and (exact * rounded).sum(dim=1).min() > 0.995


@needs_int8
def test_weights_that_are_stored_in_bf16_widen_when_a_float_pass_needs_them(outside, files, tmp_path):
    hf.AutoModel.from_pretrained(outside["siglip"]).bfloat16().save_pretrained(tmp_path)
    for path in outside["siglip"].glob("*[rn]_config.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    (tmp_path / "tokenizer.json").write_bytes((outside["siglip"] / "tokenizer.json").read_bytes())
    model, pixels = UniPerceiver.from_pretrained(tmp_path, dtype=torch.int8), torch.randn(2, 3, 24, 24)
    with torch.no_grad():
        rounded = model.get_image_features(pixels)
    assert torch.bfloat16 in {each.dtype for each in model.parameters()}
    exact = model.get_image_features(pixels)
    assert exact.equal(UniPerceiver.from_pretrained(tmp_path).get_image_features(pixels))
    assert (exact * rounded).sum(dim=1).min() > 0.995


@needs_int8
def test_more_pictures_than_one_pass_takes_embed_as_they_do_alone(outside):
    model = UniPerceiver.from_pretrained(outside["siglip"], dtype=torch.int8)
    pixels = torch.randn(model.encoder.images_at_once + 3, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        each = torch.cat([model.get_image_features(one) for one in pixels.split(1)])
        assert (model.get_image_features(pixels) * each).sum(dim=1).min() > 0.9999


@needs_int8
def test_transformers_is_told_the_precision_of_the_model_and_not_of_its_mapped_weights(outside, tmp_path):
    UniPerceiver.from_pretrained(outside["idefics3"], dtype=torch.bfloat16).save_pretrained(tmp_path)
    assert UniPerceiverModel.from_pretrained(tmp_path, dtype="int8").dtype == torch.float32


@needs_int8
def test_a_weight_that_learns_under_autocast_is_not_left_in_bf16(outside, tmp_path):
    UniPerceiver.from_pretrained(outside["idefics3"], dtype=torch.bfloat16).save_pretrained(tmp_path)
    model = UniPerceiver.from_pretrained(tmp_path, dtype=torch.int8)
    model.encoder.output_words.requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        model.encode([Segment(torch.tensor([[5, 6]]), word_route(BASE), "causal")])
    assert [name for name, x in model.named_parameters() if x.dtype == torch.bfloat16] == ["encoder.output_words"]


@needs_int8
@pytest.mark.parametrize("name", ["fields", "caption", "trained"])
def test_autocast_changes_nothing_in_int8(apart, trained, files, name):
    """Validation runs under it."""

    def predict():
        predictor = Predictor.from_pretrained(trained if name == "trained" else apart[name], dtype="int8")
        return [each.fields for each in predictor.extract(files)] if name == "fields" else predictor.caption(files)

    plain = predict()
    with torch.autocast("cpu", torch.bfloat16):
        assert predict() == plain


@needs_int8
def test_int8_writes_what_it_writes_alone_with_whole_and_folded_experts(trained, files, tmp_path):
    fold(trained, tmp_path / "folded")
    for model in (trained, tmp_path / "folded"):
        together = Predictor.from_pretrained(model, dtype="int8").caption(files, max_tokens=20)
        assert together == alone(model, "caption", files, dtype="int8") == alone(trained, "caption", files)


def test_continued_fields_keep_their_segments(apart, outside, tmp_path):
    def text_only(folder):
        return UniPerceiver.from_pretrained(folder).config.experts.text_only

    rows, keys = apart["fields"].parent / "data/rows.jsonl", "SOLVER.MAX_ITER 0 TASKS.fields.VAL_FRACTION 0"
    run("fields", outside["idefics3"], rows, tmp_path / "all", f"{keys} MOE.SEGMENTS all")
    run("fields", tmp_path / "all", rows, tmp_path / "again", f"{keys} NAME fields")
    assert (text_only(apart["fields"]), text_only(tmp_path / "again")) == (("fields",), ())


@pytest.mark.parametrize("corrected", [False, True])
def test_a_continued_run_keeps_its_start_unless_labels_were_corrected(corrected, apart, tmp_path, caplog):
    rows = [{"image": f"{n}.png", "fields": {"odd": bool(n % 2) != (corrected and n < 4)}} for n in range(8)]
    # With so small a rate no step validates better, and of equal ones the first is kept.
    keys = "NAME fields SOLVER.BEST_BY score SOLVER.PATIENCE 3 SOLVER.BASE_LR 1e-7"
    run("fields", apart["fields"], write_rows(tmp_path / "data", rows), tmp_path / "again", keys)
    old, new = (UniPerceiver.from_pretrained(each).state_dict() for each in (apart["fields"], tmp_path / "again"))
    assert any(new[name].any() for name in new.keys() - old.keys() if name.endswith(".b")) == corrected
    assert ("changed labels" in caplog.text) == corrected


def test_an_untaught_model_finds_its_pictures_in_the_cache(outside, files, monkeypatch):
    plain, first, second = (Predictor.from_pretrained(outside["siglip"], cache=each) for each in (False, True, True))
    expected = plain.embed(files)
    torch.testing.assert_close(first.embed(files), expected)
    monkeypatch.setattr(second.model.encoder.embeddings.image, "forward", None)
    torch.testing.assert_close(second.embed(files), expected)
    assert second.classify(files[0], ["a", "b"])[0] == pytest.approx(plain.classify(files[0], ["a", "b"])[0], abs=1e-5)


def test_a_taught_model_opens_without_the_compiler(apart):
    code = "import sys, uniperceiver as u; u.Predictor.from_pretrained(sys.argv[1]); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code, apart["fields"]], text=True).split())
    assert "uniperceiver.loading" in imported and not imported & {"torch._dynamo", "sympy"}


def test_adapters_of_others_combine_under_new_names(outside, files, tmp_path):
    for rank in (2, 5):
        base = hf.AutoModelForImageTextToText.from_pretrained(outside["idefics3"])
        settings = peft.LoraConfig(r=rank, target_modules=r".*text_model.*\.(q|up)_proj", init_lora_weights=False)
        peft.get_peft_model(base, settings).save_pretrained(tmp_path / f"r{rank}")
    combine([(name, tmp_path / name) for name in ("r2", "r5")], tmp_path / "both")
    for name in ("r2", "r5"):
        assert_same(alone(tmp_path / "both", f"{name}_caption", files), alone(tmp_path / name, "caption", files))
