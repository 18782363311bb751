"""The original's configs, translated."""

import logging

import pytest
import torch

from uniperceiver import UniPerceiver
from uniperceiver.config.load import dump_config, load_config
from uniperceiver.errors import InputError
from uniperceiver.families.original.preprocessing import original_tokenizer
from uniperceiver.model import Clips, Decoding, PromptConfig
from uniperceiver.run.convert import describe_original
from uniperceiver.training.parameters import freeze

BASE = "reference/published_configs/BERT_L12_H768_experiments"
OLD = """
MODEL:
  META_ARCHITECTURE: MultiTaskTransformerEncoder
  BERT: {HIDDEN_SIZE: 64, INTERMEDIATE_SIZE: 96, NUM_HIDDEN_LAYERS: 8, NUM_ATTENTION_HEADS: 4}
  POSEMBED_SCALE: !!python/object/apply:eval ["160/224"]
  LAYER_SCALE: True
  LAYER_SCALE_INIT: 1e-3
  MAX_SEQ_LEN: 40
  WEIGHTS: ''
SEED: -1
MOE: {MOE: True, USE_TUTEL: True}
TASKS:
- NAME: words
  DATASETS: {TRAIN: ImageTextPairDataset, TASK_TYPE: image_caption, DATASET_NAME: MSCOCO}
  DATALOADER: {TRAIN_BATCH_SIZE: 8, S3_PATH: 's3://coco/'}
  MODEL: {MAX_SEQ_LEN: 30}
- NAME: pairs
  DATASETS: {TEST: ImageTextPairDataset, TASK_TYPE: image_retrieval, DATASET_NAME: FLICKR}
  DATALOADER: {S3_PATH: 's3://flickr/', ANNO_FOLDER: flickr}
"""


@pytest.fixture
def load(tmp_path):
    def load(overrides="", text=OLD):
        (tmp_path / "old.yaml").write_text(text)
        return load_config(tmp_path / "old.yaml", overrides.split())

    return load


@pytest.fixture(scope="module")
def tokenizer(shared):
    return original_tokenizer(shared / "data/clip_bpe")


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def build(path, tokenizer, overrides=()):
    config = load_config(path, overrides)
    with torch.device("meta"):
        model = UniPerceiver(describe_original(config, tokenizer))
    freeze(model, config.MODEL.FREEZE, config.MODEL.TRAIN_ONLY)
    return config, model


def test_the_pretraining_config_builds(shared, tokenizer):
    config, model = build(shared / BASE / "16tasks_training_basemoe_stage1_56gpu.yaml", tokenizer)
    assert (len(model.config.tasks), model.config.image.size, config.MOE.ROUTER) == (16, 160, "attribute")


def test_every_tuning_and_zero_shot_config_builds(shared, tokenizer, tmp_path):
    paths = [path for path in (shared / BASE).parent.glob("*/*/**/*.yaml") if "\nTASKS:" in path.read_text()]
    assert len(paths) == 12
    for path in paths:
        config, model = build(path, tokenizer)
        shape = (1024, 24, 16) if "L24" in str(path) else (768, 12, 12)
        assert (model.config.width, model.config.depth, model.config.heads) == shape
        assert model.config.experts.layers == (tuple(range(0, shape[1], 2)) if "moe" in str(path).lower() else ())
        (tmp_path / "resolved.yaml").write_text(dump_config(config))
        assert load_config(tmp_path / "resolved.yaml") == config


def test_published_settings_carry_over(shared, tokenizer):
    config, model = build(shared / BASE / "moe_finetuning/mscoco_caption_finetuning.yaml", tokenizer)
    task, solver = config.TASKS.mscoco_caption, config.SOLVER
    assert (task.BATCH_SIZE, task.LOSS_WEIGHT, task.LABEL_SMOOTHING, task.CAPTIONS_PER_IMAGE) == (32, 2.0, 0.1, 1)
    assert (solver.BASE_LR, solver.MIN_LR, solver.WARMUP_ITERS, solver.CLIP_NORM) == (2e-5, 1e-6, 500, 0.1)
    assert (model.config.drop_path, model.config.constant_drop_path, model.config.experts.noise) == (0.2, True, 1.0)
    assert model.config.card("caption").decoding == Decoding(beams=2, length_penalty=0.0, max_tokens=21)
    assert model.state_dict().keys() - trainable(model).keys() == {"encoder.embeddings.image.spatial"}
    _, model = build(shared / BASE / "zeroshot_config/k400_eval.yaml", tokenizer)
    assert model.config.tasks[0].clips == Clips(frames=8, stride=32, interleave=4, crops=3)


@pytest.mark.parametrize("case", ["moe_prompt", "moe_prompt_cls"])
def test_prompt_tuning_trains_what_the_original_does(shared, tokenizer, case):
    _, model = build(shared / "reference" / case / "config.yaml", tokenizer)
    stored = torch.load(shared / "reference" / case / "checkpoint.pth", weights_only=True)
    names = [group["name"].removeprefix(".") for group in stored["optimizer"]["param_groups"]]
    sizes = [stored["model"][name].numel() for name in names]
    assert sorted(each.numel() for each in trainable(model).values()) == sorted(sizes)


def test_shared_target_prompts_and_other_trained_parts(shared, tokenizer):
    overrides = ["MODEL.PROMPT_EMBED.LABLE_PROMPT=False", "MODEL.PROMPT_PARAM=[prompt_embed, layers.3.gamma_1]"]
    _, model = build(shared / "reference/moe_prompt_cls/config.yaml", tokenizer, overrides)
    assert model.config.prompts == PromptConfig(input_length=10, shared=True, target_tokens=1, classes=5, fc=True)
    assert {name for name in trainable(model) if ".prompts." not in name} == {
        "encoder.embeddings.target_prompt",
        "encoder.blocks.3.towers.shared.scale1",
    }


def test_translation_and_its_one_report(load, caplog, monkeypatch):
    monkeypatch.setenv("DATA_PATH", "/data")
    config = load()
    model, words, pairs = config.MODEL, config.TASKS.words, config.TASKS.pairs
    assert (model.MLP_RATIO, model.LAYER_SCALE, model.IMAGE.POSITION_SCALE) == (1.5, 1e-3, 160 / 224)
    assert (config.DATA_ROOT, config.SEED, model.WEIGHTS, config.MOE.NOISE) == ("/data", 0, None, 0.0)
    assert (words.MAX_LENGTH, words.WEIGHT, words.TEST_DATA) == (30, 1.0, None)
    assert (pairs.MAX_LENGTH, pairs.WEIGHT) == (40, 0.0)
    assert pairs.TEST_DATA == "flickr/all_data_final_test_set0_2014.jsonline"
    (report,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert report.endswith("no effect here: DATALOADER.S3_PATH, MODEL.META_ARCHITECTURE, MOE.USE_TUTEL.")
    assert load("DATA_ROOT here").DATA_ROOT == "here"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("MODEL.BERT.NUM_HIDDEN_LAYERS 2", "MODEL.DEPTH 2"),
        ("MODEL.LAYER_SCALE False", "MODEL.LAYER_SCALE 0"),
        ("MODEL.POSEMBED_SCALE 160/320", "MODEL.IMAGE.POSITION_SCALE 0.5"),
        ("MOE.MOE_LAYER_START_IDX 1 MOE.MOE_LAYER_END_IDX 6", "MOE.LAYERS [2,4]"),
        ("LR_SCHEDULER.WARMUP 3", "SOLVER.WARMUP_ITERS 3"),
        ("TASKS.words.DECODE_STRATEGY.BEAM_SIZE 4", "TASKS.words.DECODE.BEAMS 4"),
        ("TASKS.1.MODEL.MAX_SEQ_LEN 9", "TASKS.pairs.MAX_LENGTH 9"),
        ("DATALOADER.TRAIN_BATCH_SIZE 2", "TASKS.words.BATCH_SIZE 2 TASKS.pairs.BATCH_SIZE 2"),
    ],
)
def test_overrides_take_either_name(load, theirs, ours):
    assert load(theirs) == load(ours) != load()


def test_our_keys_can_be_added_to_a_original_file(load):
    config = load(text=OLD + "  VAL_LIMIT: 7\nTOKENIZER: {BPE: merges.txt}\nSOLVER: {LR_FACTORS: {gates: 0.1}}\n")
    assert (config.TASKS.pairs.VAL_LIMIT, config.TOKENIZER.BPE) == (7, "merges.txt")
    assert config.SOLVER.LR_FACTORS == {"gates": 0.1}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("MODEL.BERT.HIDEN_SIZE 8", "Did you mean MODEL.BERT.HIDDEN_SIZE"),
        ("SOLVER.MAX_ITERS 8", "Did you mean SOLVER.MAX_ITER"),
        ("TASKS.word.MODEL.MAX_SEQ_LEN 8", "Did you mean words"),
        ("MODEL.BERT.HIDDEN_SIZE wide", "MODEL.BERT.HIDDEN_SIZE must be a whole number"),
        ("MODEL.BERT.HIDDEN_ACT relu", "HIDDEN_ACT is relu, but only gelu"),
        ("MOE.MOE_TYPE token", "only attribute"),
        ("MOE.MOE_EXPERT_TYPE FNN", "FFN, SA"),
        ("MODEL.PROMPT True", "names no parameter"),
        ("TASKS.words.DATASETS.TASK_TYPE vqa", "TASKS.words null"),
    ],
)
def test_mistakes_are_named(load, overrides, message):
    with pytest.raises(InputError, match=message):
        load(overrides)


def test_a_task_with_no_translation_can_be_left_out(load):
    assert list(load("TASKS.words null", OLD.replace("image_caption", "vqa")).TASKS) == ["pairs"]


def test_tags_are_never_run(load, tmp_path):
    for formula in (f"open('{tmp_path / 'ran'}', 'w')", "1/0", "2**8"):
        with pytest.raises(InputError, match="line 5: MODEL.POSEMBED_SCALE must be a number or a fraction"):
            load(text=OLD.replace("160/224", formula))
    with pytest.raises(InputError, match="line 5.*never run"):
        load(text=OLD.replace("apply:eval", "apply:str"))
    assert not (tmp_path / "ran").exists()
