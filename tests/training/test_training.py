import json
import shutil
from collections import Counter

import projects
import pytest
from projects import logged, run
from safetensors.torch import load_file
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, UniPerceiver
from uniperceiver.config import load_config, train
from uniperceiver.data.records import Record
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.data.splits import hold_out, share_of
from uniperceiver.parallel import parallelize
from uniperceiver.run.train import build
from uniperceiver.training.solver import Solver, SolverConfig

BRIEF = "SOLVER.TASKS_PER_STEP 0 SOLVER.MAX_ITER 2 SOLVER.LOG_PERIOD 2 TASKS.caption.DECODE.MAX_TOKENS 1"


def weights(folder, name="model"):
    return UniPerceiver.from_pretrained(folder / "run" / name).state_dict()


def test_every_kind_of_task_is_learned(trained):
    scores = json.loads((trained / "eval.json").read_text())
    assert set(scores) == set(projects.TASKS)
    for name in ("classification", "video_classification"):
        assert scores[name]["top1"] == scores[name]["top5"] == 100
    for name in ("retrieval", "video_retrieval"):
        assert scores[name]["t2i_R@1"] == 100
    assert scores["caption"]["BLEU-3"] > 99 and scores["video_caption"]["BLEU-3"] > 99
    assert scores["vqa"]["accuracy"] == scores["text_classification"]["accuracy"] == 100
    assert scores["masked_words"]["perplexity"] < 30  # Chance is the size of the vocabulary, about 300.


def test_what_a_run_leaves(trained):
    lines = logged(trained.parent)
    assert [line["step"] for line in lines] == [50, 100, 150]
    assert {"loss", "grad_norm", "local_parameters", "lr", "loss/caption"} <= set(lines[0])
    assert load_config(trained / "config.yaml").SOLVER.MAX_ITER == 150
    assert set(json.loads((trained / "predictions/caption.json").read_text())[0]) == {
        "image_id",
        "caption",
        "finish_reason",
    }
    assert (trained / "predictions/caption.png").exists() and list((trained / "tensorboard").iterdir())
    assert {path.suffix for name in ("model", "checkpoints") for path in (trained / name).rglob("*.*")} == {
        ".json",
        ".md",
        ".safetensors",
    }


def test_a_finished_run_is_not_overwritten(data, tmp_path):
    scores = run(data, tmp_path, ["classification"])
    before = weights(tmp_path)
    with pytest.raises(InputError, match="--resume"):
        run(data, tmp_path, ["classification"], "SEED 1")
    assert run(data, tmp_path, ["classification"], resume=True) == scores
    assert run(data, tmp_path, ["classification"], eval_only=True) == scores
    assert_close(weights(tmp_path), before, atol=0, rtol=0)


def test_scoring_another_model_leaves_a_runs_own_scores(data, tmp_path, trained):
    run(data, tmp_path, ["caption"])
    own = (tmp_path / "run/eval.json").read_text()
    assert run(data, tmp_path, ["caption"], f"MODEL.WEIGHTS {trained}/model", eval_only=True)["caption"]["BLEU-3"] > 99
    assert (tmp_path / "run/eval.json").read_text() == own


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    run(data, folder, ["caption", "classification"], BRIEF)
    return weights(folder)


@pytest.mark.parametrize(
    "overrides",
    [
        "SEED 1",
        "MOE.ROUTER none",
        "MOE.ROUTER modality MOE.TOP_K 1",
        "MOE.ROUTER task MOE.LAYERS all",
        "MOE.NOISE 1",
        "MOE.BALANCE_LOSS 1",
        "MOE.ATTENTION false",
        "MOE.MLP false",
        "MODEL.DROP_PATH 0.5",
        "MODEL.IMAGE.FEATURE_DROPOUT 0.5",
        "MODEL.TEXT.FEATURE_DROPOUT 0.5",
        "PROMPT.TARGET_TOKENS 2",
        "MODEL.CAPTIONS probe MODEL.VOCABULARY encoded",
        "SOLVER.OPTIMIZER lamb",
        "SOLVER.PRECISION bf16",
        "SOLVER.PRECISION fp16",
        "SOLVER.FORCE_EXPERT_ADDING_FP16 True",
        "SOLVER.EMA_DECAY 0.9",
        "SOLVER.CLIP_NORM 0",
        "SOLVER.LAYER_DECAY 0.5",
        "SOLVER.NORMALIZE_TASK_GRADIENTS true",
        "TASKS.caption.LABEL_SMOOTHING 0.2",
        "TASKS.caption.LOSS_WEIGHT 3",
        "TASKS.caption.CAPTIONS_PER_IMAGE 1",
        "TASKS.caption.TRAIN_FRACTION 0.5",
        "TASKS.classification.AUGMENT.AUTO_AUGMENT rand-m9-mstd0.5",
        "TASKS.classification.AUGMENT.MIXUP 1",
    ],
)
def test_each_option_trains_and_has_an_effect(data, tmp_path, plain, overrides):
    run(data, tmp_path, ["caption", "classification"], f"{BRIEF} {overrides}")
    changed, name = weights(tmp_path), "encoder.embeddings.image.patches.weight"
    assert all(value.isfinite().all() for value in changed.values())
    assert not changed[name].equal(plain[name])


def test_bad_files_are_skipped_in_training_and_stop_evaluation(data, tmp_path, caplog):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "classes/red/0.png").write_bytes((data / "classes/red/0.png").read_bytes()[:200])
    (data / "classes/blue/1.png").write_bytes(b"")
    run(data, tmp_path / "a", ["caption"])
    assert logged(tmp_path / "a")[-1]["bad_files"] == 2
    assert "red/0.png" in caplog.text and "blue/1.png" in caplog.text
    with pytest.raises(InputError, match="2 files were unreadable"):
        run(data, tmp_path / "b", ["caption"], "DATALOADER.MAX_BAD_FILES 1")
    (data / "classes/red/7.png").write_bytes(b"")
    with pytest.raises(InputError, match="red/7.png"):
        run(data, tmp_path / "a", ["caption"], eval_only=True)


def test_a_missing_held_out_file_is_found_before_training(data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "classes/red/7.png").unlink()
    with pytest.raises(InputError, match="7.png"):
        run(data, tmp_path, ["caption"])
    assert not (tmp_path / "run/checkpoints").exists()


def test_fine_tuning_at_a_new_size_interpolates_positions(data, tmp_path, trained, caplog):
    caplog.set_level("INFO")
    overrides = f"MODEL.WEIGHTS {trained}/model MODEL.IMAGE.SIZE 24 SOLVER.BASE_LR 1e-4"
    overrides += " TASKS.video_classification.VIDEO.FRAMES 10"
    scores = run(data, tmp_path, ["classification", "video_classification"], overrides)
    assert "positions from 16 px to 24 px" in caplog.text and "frame positions from 8 to 10" in caplog.text
    assert scores["classification"]["top1"] == 100
    assert "red" in Predictor.from_pretrained(tmp_path / "run").caption(data / "classes/red/7.png")[0]


def test_weights_that_do_not_fit_are_refused_unless_partial(data, tmp_path, trained):
    overrides = f"MODEL.WEIGHTS {trained}/model MODEL.MLP_RATIO 3"
    with pytest.raises(InputError, match=r"mlp.up.*has shape \[64, 32\].*needs \[96, 32\].*PARTIAL_WEIGHTS"):
        run(data, tmp_path, ["classification"], overrides)
    run(data, tmp_path, ["classification"], f"{overrides} MODEL.PARTIAL_WEIGHTS true SOLVER.BASE_LR 0")
    name = "encoder.embeddings.text.words"
    assert weights(tmp_path)[name].equal(weights(trained.parent)[name])


def test_a_dense_model_gets_experts_through_the_config(data, tmp_path):
    run(data, tmp_path / "dense", ["retrieval"], "MOE.ROUTER none")
    run(data, tmp_path / "moe", ["retrieval"], f"MODEL.WEIGHTS {tmp_path}/dense/run SOLVER.BASE_LR 0")
    dense, experts = (Predictor.from_pretrained(tmp_path / name / "run") for name in ("dense", "moe"))
    assert len(experts.model.encoder.gates) == 1
    assert_close(experts.embed(data / "classes/red/0.png"), dense.embed(data / "classes/red/0.png"))


def test_tasks_that_are_not_trained_are_scored_before_and_after(data, tmp_path, trained):
    overrides = f"MODEL.WEIGHTS {trained}/model TASKS.caption.WEIGHT 0 SOLVER.BASE_LR 0.3 SOLVER.MAX_ITER 8"
    after = run(data, tmp_path, ["caption", "text_classification"], overrides)
    before = json.loads((tmp_path / "run/before/eval.json").read_text())
    assert list(before) == ["caption"] and before["caption"]["BLEU-3"] > 99 > after["caption"]["BLEU-3"]
    assert not any("loss/caption" in line for line in logged(tmp_path))


def test_only_tasks_that_choose_among_labels_store_them(trained):
    labels = {card.name: card.labels for card in Predictor.from_pretrained(trained).model.config.tasks}
    assert labels["video_classification"] == ("blue", "green", "red")
    assert labels["video_caption"] == labels["video_retrieval"] == ()  # Of the same file.


def test_prompt_tuning_trains_and_saves_only_the_prompts(data, tmp_path, trained):
    (tmp_path / "tune.yaml").write_text(
        f"_BASE_: prompt_tuning\nDATA_ROOT: {data}\nOUTPUT_DIR: {tmp_path}/run\nMODEL: {{WEIGHTS: {trained}/model}}\n"
        "PROMPT: {LABEL: true, FC: true}\nSOLVER: {MAX_ITER: 20, WARMUP_ITERS: 0, BASE_LR: 0.03}\n"
        "TASKS:\n  new: {TYPE: classification, DATA: classes, BATCH_SIZE: 8, "
        "LABELS: [red, green, blue], LABEL_TEXTS: [x, y, z]}\n"
    )
    assert train(load_config(tmp_path / "tune.yaml"))["new"]["top1"] == 100
    for path in (
        tmp_path / "run/model/model.safetensors",
        *(tmp_path / "run/checkpoints").glob("*/weights.safetensors"),
    ):
        stored = load_file(path)
        assert all("prompt" in name or "norm" in name for name in stored)
        assert {"fc_prompt.weight", "encoder.embeddings.label_prompt", "encoder.blocks.0.prompts.input"} <= set(stored)
    scores = Predictor.from_pretrained(tmp_path / "run/model").classify(data / "classes/blue/7.png", ["blue", "red"])[0]
    assert scores["blue"] > 0.5


def test_task_router_needs_a_route_for_an_unseen_task(data, tmp_path):
    overrides = "MOE.ROUTER task TASKS.classification.WEIGHT 0"
    with pytest.raises(InputError, match="TASKS.classification.ROUTE"):
        run(data, tmp_path, ["retrieval", "classification"], overrides)
    scores = run(data, tmp_path, ["retrieval", "classification"], f"{overrides} TASKS.classification.ROUTE retrieval")
    assert scores["classification"]["n"] == 6  # The others are trained on.


def test_parameter_groups(data, tmp_path):
    model = build(projects.configure(data, tmp_path, ["retrieval"]))[0].model
    solver = Solver(parallelize(model), SolverConfig(weight_decay=0.1, layer_decay=0.5, lr_factors={"gates": 10}))
    groups = solver.optimizer.param_groups
    settings = {id(each): (group["scale"], group["weight_decay"]) for group in groups for each in group["params"]}
    expected = {
        "embeddings.text.words": (0.125, 0),
        "embeddings.image.patches.weight": (0.125, 0.1),
        "blocks.0.towers.shared.norm1.weight": (0.25, 0),
        "gates.0.mlp.scores": (2.5, 0),
        "blocks.1.towers.shared.qkv.bias": (0.5, 0),
        "heads.shared.projection.weight": (1, 0.1),
    }
    assert {name: settings[id(model.encoder.get_parameter(name))] for name in expected} == expected


def test_learning_rate_warms_up_then_follows_a_cosine():
    schedule = SolverConfig(max_iter=30, warmup_iters=10, base_lr=1.0, min_lr=0.2)
    assert [schedule.learning_rate(step) for step in (1, 10, 11, 21)] == pytest.approx([0.1, 1.0, 1.0, 0.6])
    assert 0.2 < schedule.learning_rate(30) < 0.21


def test_tasks_are_drawn_by_weight_and_epochs_cover_every_sample():
    pools = [Pool("a", 10, 4, 3.0), Pool("b", 7, 2, 1.0)]
    steps = list(plans(pools, 1, seed=0, done=0, last=2000))
    assert Counter(name for plan in steps for name in plan.samples)["a"] == pytest.approx(1500, abs=60)
    seen = [index for plan in steps for index in plan.samples.get("a", [])]
    assert sorted(seen[:10]) == sorted(seen[10:20]) == list(range(10)) and seen[:10] != seen[10:20]
    assert list(plans(pools, 1, seed=0, done=1234, last=2000)) == steps[1234:]


def test_subsets_keep_a_files_records_together_and_every_class_alive(tmp_path):
    records = [Record("x", tmp_path / f"{n // 2}.jpg", label="rare" if n < 2 else "common") for n in range(200)]
    held = hold_out(records, 0.9)
    assert len(held) == 180 and len({each.file for each in held}) == 90 and {each.label for each in held} == {"common"}
    assert Counter(each.label for each in share_of(records, 0.1)) == {"rare": 2, "common": 20}


def test_no_task_trains_on_what_is_held_out_for_another(data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "some.csv").write_text("file,caption\n" + "".join(f"classes/red/{n}.png,red\n" for n in range(8)))
    overrides = "TASKS.caption.DATA some.csv TASKS.caption.VAL_FRACTION 0.5"
    tasks = build(projects.configure(data, tmp_path, ["caption", "classification"], overrides))[2]
    assert not {each.file for entry in tasks for each in entry.test} & {
        each.file for entry in tasks for each in entry.train
    }


def test_an_unreadable_file_is_never_held_out_and_a_set_of_them_stops_the_run(data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    held = build(projects.configure(data, tmp_path, ["classification"]))[2][0].test
    held[0].file.write_bytes(b"cut")
    assert run(data, tmp_path / "a", ["classification"])["classification"]["n"] == len(held) - 1
    for file in data.glob("classes/*/[0-5].png"):
        file.unlink()
    with pytest.raises(InputError, match="files were unreadable"):
        run(data, tmp_path / "b", ["caption"])


def test_a_bad_validation_file_costs_no_steps(data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "classes/red/6.png").write_bytes(b"cut")
    with pytest.raises(InputError, match="red/6.png"):
        run(data, tmp_path, ["caption"], "SOLVER.EVAL_PERIOD 3")
    assert (tmp_path / "run/checkpoints/step_0000003").exists()


def test_evaluation_does_not_quietly_change_the_model(data, tmp_path, caplog):
    run(data, tmp_path, ["masked_words"], "MOE.TOP_K 1")
    own = (tmp_path / "run/eval.json").read_text()
    run(data, tmp_path, ["masked_words"], eval_only=True)
    assert "MOE.TOP_K: 1 -> 2" in caplog.text and (tmp_path / "run/eval.json").read_text() == own
    with pytest.raises(InputError, match="MODEL.HEADS is 4"):
        run(data, tmp_path, ["masked_words"], "MODEL.HEADS 4", eval_only=True)


def test_answers_are_not_taken_from_the_questions_being_scored(data, tmp_path, trained):
    (tmp_path / "q.csv").write_text(f"file,question,answer\n{data}/classes/red/0.png,what is it?,zebra\n")
    overrides = f"MODEL.WEIGHTS {trained} TASKS.vqa null TASKS.new.TYPE vqa TASKS.new.TEST_DATA {tmp_path}/q.csv"
    assert run(data, tmp_path, ["vqa"], overrides, eval_only=True)["new"]["accuracy"] == 0


def test_class_prompts_stay_with_their_classes(data, tmp_path):
    run(data, tmp_path, ["classification"], "PROMPT.FC true")
    other = "TASKS.classification null TASKS.new.TYPE classification TASKS.new.DATA classes"
    other += " TASKS.new.LABELS [red,green,blue,x]"
    config = projects.configure(data, tmp_path, ["classification"], f"MODEL.WEIGHTS {tmp_path}/run {other}")
    scored = build(config, training=False)[0].model
    assert scored.config.prompted_labels() == ("blue", "green", "red") and scored.fc_prompt.weight.any()
    tuned = build(config)[0].model
    assert len(tuned.config.prompted_labels()) == 4 and not tuned.fc_prompt.weight.any()


def test_texts_that_will_be_cut_are_mentioned(data, tmp_path, caplog):
    build(projects.configure(data, tmp_path, ["caption"], "TASKS.caption.MAX_LENGTH 4"))
    assert "TASKS.caption.MAX_LENGTH cuts about 50% of its texts" in caplog.text


def test_a_users_config_in_the_output_folder_is_kept(data, tmp_path):
    path = projects.write_config(data, tmp_path, ["classification"])
    mine = path.read_text()
    train(load_config(path, ["OUTPUT_DIR", str(tmp_path)]))
    assert (tmp_path / "config.original1.yaml").read_text() == mine
