"""What each release stored still opens, and what it offered is accepted or has its upgrade step in the changelog.

`releases/` in the shared data has a folder per released commit, and its README says what each holds.
"""

import json
import pkgutil
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from uniperceiver import Predictor, export_task
from uniperceiver.cli import main
from uniperceiver.cli.parser import build_parsers
from uniperceiver.config.schema import KEYS, TASK_KEYS
from uniperceiver.moe import load_experts

ROOT = Path(__file__).parents[1]
FIRST, SECOND = "dfc78cc", "44fd481"
EXAMPLES = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
# An example that trains, exports or names a model on the hub.
HEAVY = re.compile(r'\b(train|export)\(|"(?!runs/|photos/|exported/)[\w.-]+/[\w.-]+"')
# An example that needs an account, or leaves its rows to the reader. Only its imports can be run.
SKETCH = re.compile(r"import wandb|}, \.\.\.]")


@pytest.fixture
def enter(shared, tmp_path, monkeypatch):
    """Go into a writable copy of a release's folder, and return its results and its surface."""

    def enter(commit):
        if not (shared / "releases" / commit).is_dir():
            pytest.skip(f"needs what {commit} stored, in {shared / 'releases'}")
        folder = shutil.copytree(shared / "releases" / commit, tmp_path / commit)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
        monkeypatch.chdir(folder)
        files = ("expected.json" if commit == FIRST else "adapted.json", "surface.json")
        return {key: value for file in files for key, value in json.loads(Path(file).read_bytes()).items()}

    return enter


def predictor(folder):
    return Predictor.from_pretrained(folder, device="cpu")


@pytest.mark.parametrize(
    "name", ["attribute", "token", "prompt_tuned", "encoded", "tower", "folded", "exported", "exported_int8"]
)
def test_models_and_exports_predict_as_they_did(enter, name):
    stored = enter(FIRST)
    if name.startswith("exported"):
        pytest.importorskip("onnxruntime")
    model, files, expected = predictor(name), stored["files"], stored["models"][name]
    close = {"atol": 2e-2 if "int8" in name else 1e-4, "rtol": 0}
    assert_close(model.match(files, stored["texts"]), expected["match"], **close)
    assert_close(model.classify(files), expected["classify"], **close)
    captions = model.caption(files)
    assert len(captions) == len(files) if "int8" in name else captions == expected["caption"]


def test_stages_of_low_rank_experts_score_as_they_did(enter):
    stored = enter(SECOND)
    files, expected, close = stored["files"], stored["clip_search_classes"], {"atol": 1e-4, "rtol": 0}
    for name in ("clip_search", "clip_search_classes"):  # The second stage left the first as it was.
        assert_close(predictor(name).match(files, stored["texts"]), expected["match"], **close)
    assert_close(predictor("clip_search_classes").classify(files), expected["classify"], **close)


@pytest.mark.slow
def test_a_taught_chat_model_writes_what_it_did(enter):
    stored = enter(SECOND)
    model, expected = predictor("smolvlm_caption_vqa"), stored["smolvlm_caption_vqa"]
    assert model.caption(stored["files"]) == expected["caption"]
    assert model.answer(stored["files"], stored["question"]) == expected["answer"]


def test_attached_experts_give_the_same_output(enter):
    stored, model = enter(SECOND)["attached"], nn.Sequential(nn.Linear(4, 3))
    model.load_state_dict({name: torch.tensor(values) for name, values in stored["weights"].items()})
    with load_experts(model, "attached.safetensors").use("b"):
        assert model(torch.ones(4)).tolist() == pytest.approx(stored["b of ones"], abs=1e-5)


@pytest.mark.parametrize(("commit", "query"), [(FIRST, "seven"), (SECOND, "apple")])
def test_the_index_gives_the_same_hits(enter, capsys, commit, query):
    expected = enter(commit)[f"search {query}"]
    assert main(["search", "photos", query, "--top", str(len(expected)), "--json"]) == 0
    hits = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [Path(hit["file"]) for hit in hits] == [Path(hit["file"]) for hit in expected]
    assert [hit["score"] for hit in hits] == pytest.approx([hit["score"] for hit in expected], abs=1e-4)


@pytest.mark.parametrize(("commit", "model"), [(FIRST, "attribute"), (SECOND, "clip_search_classes")])
def test_the_stopped_run_resumes_to_its_model(enter, commit, model):
    enter(commit)
    assert main(["train", "--config-file", "stopped_run/config.yaml", "--resume", "OUTPUT_DIR", "stopped_run"]) == 0
    found, expected = (predictor(name).model.state_dict() for name in ("stopped_run/model", model))
    assert_close(found, expected, atol=1e-3, rtol=0)


def without_upgrade_step(gone):
    """Those of these words that no `code` under the changelog's headings "Changed" mentions."""
    changes = re.findall(r"^### Changed(.*?)(?=^#|\Z)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.S | re.M)
    code = " ".join(re.findall(r"`([^`]+)`", "".join(changes)))
    return sorted({word for word in gone if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", code)})


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_names(enter):
    gone = [re.split("[:.]", name)[-1] for name in enter(SECOND)["names"] if not exists(name)]
    assert not without_upgrade_step(gone)


def test_commands_and_their_flags(enter):
    parsers, gone = build_parsers()[1], []
    for name, flags in enter(SECOND)["flags"].items():
        gone += set(flags) - set(parsers[name]._option_string_actions) if name in parsers else [name]
    assert not without_upgrade_step(gone)


def test_config_keys(enter):
    split = [re.fullmatch(r"(TASKS\.\w+\.)?(.*)", key).groups() for key in enter(SECOND)["keys"]]
    assert not without_upgrade_step(key for task, key in split if key not in (TASK_KEYS if task else KEYS))


def examples(commit):
    """The Python blocks of each page of that commit's manual."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=True).stdout

    try:
        pages = git("ls-tree", "--name-only", commit, "README.md", "docs/").splitlines()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history holds {commit}")
    return {page: EXAMPLES.findall(git("show", f"{commit}:{page}")) for page in pages if page.endswith(".md")}


@pytest.mark.parametrize("heavy", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["quick", "heavy"])
def test_the_examples_of_the_manual_still_run(enter, data, tmp_path, subtests, heavy):
    """The first release's tiny model stands in for the demo run."""
    enter(SECOND)
    if heavy:
        export_task("smolvlm_caption_vqa", tmp_path / "adapter", task="caption", format="peft")
    enter(FIRST)
    for run in ("runs/demo", "runs/adapt/captions"):
        shutil.copytree("attribute", f"{run}/model")
    shutil.copytree("photos", "runs/demo/data/test", ignore=shutil.ignore_patterns(".*"))
    for name in ("a.jpg", "new.jpg", "photo.jpg"):
        shutil.copy("photos/00.png", name)
    shutil.copy(data / "red_test.mp4", "b.mp4")
    Path("photos/captions.csv").write_text("image,caption,split\n00.png,a red seven,train\n")
    if heavy:
        shutil.move(tmp_path / "adapter", "adapter")
        shutil.rmtree("exported")  # The examples make their own.
    for page, blocks in examples(SECOND).items():
        if heavy and not any(map(HEAVY.search, blocks)):
            continue
        with subtests.test(page):
            names = {}
            for block in blocks:
                is_run = not SKETCH.search(block) and (heavy or not HEAVY.search(block))
                exec(block if is_run else "\n".join(re.findall(r"^from uniperceiver.*", block, re.M)), names)
