import random
import runpy
from pathlib import Path

import fuzz_config
import pytest
import torch

from uniperceiver import InputError, UniPerceiver
from uniperceiver.config import load_config
from uniperceiver.config.load import RESOLVED_HEADING, dump_config
from uniperceiver.families.family import Pretrained
from uniperceiver.files import shipped_configs
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.run.architecture import describe_model

TASK = "TASKS:\n  a:\n    TYPE: classification\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "mine.yaml").write_text(text)
        return load_config(tmp_path / "mine.yaml", overrides)

    return load


def test_exponents_are_floats_everywhere(load):
    config = load(
        f"SOLVER: {{BASE_LR: 1e-4, MIN_LR: 0}}\n{TASK}    WEIGHT: 1.0e3",
        "TASKS.a.LOSS_WEIGHT",
        "1e-4",
        "SOLVER.EPS=1.0e3",
    )
    values = [
        config.SOLVER.BASE_LR,
        config.SOLVER.MIN_LR,
        config.TASKS.a.WEIGHT,
        config.TASKS.a.LOSS_WEIGHT,
        config.SOLVER.EPS,
    ]
    assert values == [1e-4, 0, 1000, 1e-4, 1000] and {type(value) for value in values} == {float}
    assert config.is_frozen()


def test_names_and_labels_stay_as_typed(load):
    config = load(
        "OUTPUT_DIR: '10'\nTASKS:\n  10:\n    TYPE: classification\n    LABELS: [no, yes, on, 010, 1.50, null]"
    )
    assert config.OUTPUT_DIR == "10" and config.TASKS["10"].LABELS == ["no", "yes", "on", "010", "1.50", "null"]
    assert load(TASK, "TASKS.a.LABELS", "[no, 010]", "TASKS.a.TEMPLATE", "{}").TASKS.a.LABELS == ["no", "010"]


@pytest.mark.parametrize(
    ("value", "expected"), [("other", "other"), ("null", None), ("None", None), ("'None'", "None")]
)
def test_an_optional_path_is_set_and_cleared(load, value, expected):
    assert expected == load(f"MODEL: {{WEIGHTS: some}}\n{TASK}", "MODEL.WEIGHTS", value).MODEL.WEIGHTS
    config = load(f"MODEL: {{WEIGHTS: {value}}}\n{TASK}")
    assert expected == config.MODEL.WEIGHTS and load(dump_config(config)) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"{TASK}SOLVER:\n  MAX_ITER: 2.5",
            r"mine.yaml, line 5: SOLVER.MAX_ITER must be a whole number \(int\), not '2.5'",
        ),
        (f"{TASK}    BACH_SIZE: 2", r"line 4: TASKS.a.BACH_SIZE is not a config key. Did you mean BATCH_SIZE\?"),
        (f"{TASK}SEED: 1\nSEED: 2", r"line 5: SEED is given twice.*line 4"),
        (f"{TASK}BASE_LR: 1", r"Did you mean SOLVER.BASE_LR\?"),
        (f"{TASK}SOLVR:\n  BASE_LR: 1", r"Did you mean SOLVER.BASE_LR\?"),
        (f"{TASK}SOLVER.EPS: 1\nSOLVER: {{EPS: 2}}", r"line 5: SOLVER.EPS is given twice.*line 4"),
        (f"{TASK}    TEMPLATE: {{}}", "TEMPLATE must be text.*in quotes"),
        (f"{TASK}    TEMPLATE: {{a}}", "TEMPLATE must be text.*in quotes"),
        (f"{TASK}  b: caption", "TASKS.b is a section"),
        (f"{TASK}    DECODE: {{MAX_TOKENS: 24}}", "line 4: .*no effect on a classification task"),
        (f"{TASK}    LABELS: [*a]", "Quote text that starts with"),
        (f"{TASK}SOLVER: 3", "SOLVER is a section"),
        (f"{TASK}SOLVER: {{BETAS: [0.9, x]}}", "SOLVER.BETAS must be a list"),
        (f"{TASK}SOLVER: {{BASE_LR: .nan}}", "SOLVER.BASE_LR must be auto or a number"),
        (f"{TASK}MOE: {{ROUTER: atribute}}", r"Did you mean attribute\?"),
        (f"{TASK}    BATCH_SIZE: 0", "at least 1"),
        (f"{TASK}    DECODE: {{BEAMS: 5}}", "no effect on a classification task"),
        (f"{TASK}\tDATA: x", "line 4.*tabs"),
        (f'{TASK}    DATA: "C:\\Users\\me"', "Windows path"),
        (f"{TASK}SEED: !!python/object/apply:os.getpid []", "Tags are never run"),
        (f"{TASK}_BASE_: mine.yaml", "circle"),
        (f"{TASK}_BASE_: models/tinny", r"line 4: _BASE_ .*Did you mean models/tiny\?"),
        ("TASKS:\n  ../out: {TYPE: caption}", "task name"),
        ("TASKS: [caption]", "TASKS is a mapping"),
        ("", "no TASKS"),
        ("a: " + "[" * 600, "nesting"),
        ("a: &a [*a]", "anchors' aliases"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases"),
    ],
    ids=lambda value: value[-24:],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_unusual_line_breaks_survive_a_dump(load):
    config = load(TASK, "TASKS.a.TEMPLATE", "a\x85b\u2028{}")
    assert load(dump_config(config)) == config


def test_yaml_pasted_from_a_web_page(load):
    assert load(f"```yaml\nMODEL:\n\xa0\xa0WEIGHTS:\xa0my\xa0model\n{TASK}```\n").MODEL.WEIGHTS == "my\xa0model"
    with pytest.raises(InputError, match="line 3: MODEL.X"):
        load("```yaml\nMODEL:\n\xa0\xa0X: 1\n```\n")


def test_entries_of_a_mapping_merge_until_it_is_cleared(load):
    text = f"SOLVER: {{LR_FACTORS: {{blocks: 1, blocks.0.: 2}}, EPOCHS: 3}}\n{TASK}"
    assert load(text, "SOLVER", "{MAX_ITER: 5}").SOLVER.EPOCHS == 0
    assert load(text, "SOLVER.LR_FACTORS.blocks.1", "3").SOLVER.LR_FACTORS == {
        "blocks": 1,
        "blocks.0.": 2,
        "blocks.1": 3,
    }
    assert load(text, "SOLVER.LR_FACTORS", "null", "SOLVER.LR_FACTORS.x", "4").SOLVER.LR_FACTORS == {"x": 4}
    assert load(text, "SOLVER", {}) == load(text) and load(text, "SOLVER", "null") == load(TASK)


def test_what_an_earlier_run_spelt_out_stays_readable(load):
    stored = f"{RESOLVED_HEADING}\nTOKENIZER: {{NAME: published}}\n{TASK}    DECODE: &d {{MAX_TOKENS: 24}}\n"
    stored += "  b: {TYPE: vqa, DECODE: *d}\n  c: {TYPE: caption, DECODE: *d}\n"
    first, second = load(stored), load(stored + "MOE: {BASE: true}")
    assert (first.TOKENIZER.NAME, first.MOE.BASE, second.MOE.BASE) == ("original", False, True)
    assert [task.DECODE.MAX_TOKENS for task in first.TASKS.values()] == [None, None, 24]
    assert [task.DECODE.MAX_TOKENS for task in second.TASKS.values()] == [None, 24, 24]
    with pytest.raises(InputError, match="no effect"):
        load(stored, "TASKS.a.DECODE.BEAMS", "5")


def test_mistakes_in_overrides(load):
    with pytest.raises(InputError, match="SEED has no value"):
        load(TASK, "SEED")
    with pytest.raises(InputError, match=r"command line: TASKS.aa needs a TYPE.*Did you mean a\?"):
        load(TASK, "TASKS.aa.WEIGHT", "2")


def test_bases_merge_mappings_and_replace_lists(load, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.yaml").write_text(
        f"_BASE_: models/tiny\n{TASK}    LABELS: [x, y]\n    WEIGHT: 2\n  b: {{TYPE: caption}}"
    )
    config = load(
        "_BASE_: [sub/base.yaml, models/experts]\nTASKS:\n  a: &a {LABELS: [z]}\n  b: null\n  c: {<<: *a, TYPE: vqa}"
    )
    assert (config.MODEL.WIDTH, config.MOE.ROUTER, list(config.TASKS)) == (192, "attribute", ["a", "c"])
    assert (config.TASKS.a.LABELS, config.TASKS.a.WEIGHT, config.TASKS.c.LABELS) == (["z"], 2, ["z"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes(f"{TASK}    LABELS: [café]\n".replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path / "a.yaml").TASKS.a.LABELS == ["café"]


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_and_dump_to_themselves(load, name):
    config = load(f"_BASE_: {name}\n{TASK}")
    assert load(dump_config(config)) == config


@pytest.mark.parametrize(("size", "millions"), [("tiny", 5), ("small", 21), ("base", 85), ("large", 302)])
def test_model_sizes(load, size, millions):
    config = load(f"_BASE_: models/{size}\n{TASK}")
    with torch.device("meta"):
        model = UniPerceiver(describe_model(config, Pretrained(), [], TextTokenizer.train([], 259)))
    assert round(sum(each.numel() for each in model.encoder.blocks.parameters()) / 1e6) == millions


def test_damaged_configs_load_or_are_refused(tmp_path):
    outcomes = [fuzz_config.check(random.Random(seed), tmp_path) for seed in range(300)]
    assert 20 < sum(outcomes) < 280


def test_the_reference_page_is_current(capsys):
    root = Path(__file__).parents[2]
    runpy.run_path(root / "tools/config_reference.py", run_name="__main__")
    is_current = capsys.readouterr().out == (root / "docs/config.md").read_text()
    assert is_current, "run: python tools/config_reference.py > docs/config.md"


def test_overrides_from_python(tmp_path):
    values = {"DATA": tmp_path, "SOLVER.MAX_ITER": 10, "SOLVER.BETAS": (0.5, 0.6), "MODEL.WEIGHTS": None}
    values |= {"SOLVER.LR_FACTORS": {"blocks.0": 1e-7}, "EVAL.BEFORE": True, "TASKS.caption.BATCH_SIZE": "4"}
    config = load_config("demo", values)
    assert config == load_config("demo", [each for pair in values.items() for each in pair])
    assert (str(tmp_path), 10, [0.5, 0.6]) == (config.DATA, config.SOLVER.MAX_ITER, config.SOLVER.BETAS)
    assert config.SOLVER.LR_FACTORS == {"blocks.0": 1e-7} and config.EVAL.BEFORE and config.MODEL.WEIGHTS is None


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("WANDB.PROJECT", None),
        ("WANDB.NAME", None),
        ("MODEL.IMAGE.STD", None),
        ("SOLVER.IMS_PER_BATCH", None),
        ("SOLVER.LR", "SOLVER.BASE_LR"),
        ("solver.epoch", "SOLVER.EPOCHS"),
        ("MODEL.NUM_EXPERTS", "MOE.NUM_EXPERTS"),
    ],
)
def test_a_suggestion_is_near_or_absent(load, typed, meant):
    with pytest.raises(InputError, match=f"config key. Did you mean {meant}" if meant else "config key. docs/config"):
        load(TASK, typed, "1")
