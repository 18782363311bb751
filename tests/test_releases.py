"""What each release stored still opens, and what it offered is still accepted.

`releases/` in the shared data has a folder per released commit, and its README says what each holds.
"""

import argparse
import inspect
import json
import pkgutil
import re
import shutil
import subprocess
from contextlib import chdir
from functools import reduce
from pathlib import Path

import pytest
import yaml
from torch.testing import assert_close

from uniperceiver import Predictor
from uniperceiver.cli.main import _COMMANDS, main
from uniperceiver.config import load_config

ROOT = Path(__file__).parents[1]
# An example that trains, exports or names a model on the hub.
HEAVY = re.compile(r'\b(train|export)\(|"(?!runs/|photos/|exported/)[\w.-]+/[\w.-]+"')


@pytest.fixture
def releases(shared, tmp_path):
    """Writable copies, each named after its commit."""
    found = [each.parent for each in sorted(shared.glob("releases/*/expected.json"))]
    if not found:
        pytest.skip(f"needs what the releases stored, in {shared / 'releases'}")
    shutil.copytree(shared / "releases", tmp_path / "releases")
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)
    return [tmp_path / "releases" / each.name for each in found]


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text(encoding="utf-8"))


def test_models_and_exports_predict_as_they_did(releases, subtests):
    for release in releases:
        expected = stored(release, "expected")
        files = [release / file for file in expected["files"]]
        for name, results in expected["models"].items():
            with subtests.test(f"{release.name}/{name}"):
                if (release / name / "export.json").exists():
                    pytest.importorskip("onnxruntime")
                predictor = Predictor.from_pretrained(release / name, device="cpu")
                close = {"atol": 2e-2 if "int8" in name else 1e-4, "rtol": 0}
                assert_close(predictor.match(files, expected["texts"]), results["match"], **close)
                assert_close(predictor.classify(files), results["classify"], **close)
                captions = predictor.caption(files)
                assert len(captions) == len(files) if "int8" in name else captions == results["caption"]


def test_the_index_gives_the_same_hits(releases, capsys):
    for release in releases:
        expected = stored(release, "expected")["search seven"]
        with chdir(release):
            assert main(["search", "photos", "seven", "--top", str(len(expected)), "--json"]) == 0
        hits = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert [Path(hit["file"]) for hit in hits] == [Path(hit["file"]) for hit in expected]
        assert [hit["score"] for hit in hits] == pytest.approx([hit["score"] for hit in expected], abs=1e-4)


def test_the_stopped_run_resumes_to_its_model(releases):
    for release in releases:
        with chdir(release):
            command = "train --config-file stopped_run/config.yaml --resume OUTPUT_DIR stopped_run"
            assert main(command.split()) == 0
        found, expected = (
            Predictor.from_pretrained(release / name, device="cpu").model.state_dict()
            for name in ("stopped_run/model", "attribute")
        )
        assert_close(found, expected, atol=1e-3, rtol=0)


def signature_faults(name, released):
    """How a call that was written for the `released` parameters would now go wrong. `*` marks keyword-only ones."""
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return ["it is gone"]
    if not released and not inspect.isroutine(target):  # A constant, an alias or an exception.
        return []
    now = {each.name: each for each in inspect.signature(target).parameters.values() if each.name != "self"}
    now = {key: each for key, each in now.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    ordered = [key for key, each in now.items() if each.kind is not each.KEYWORD_ONLY]
    positional, names = [key for key in released if key[0] != "*"], [key.lstrip("*") for key in released]
    faults = [f"{key} is gone" for key in names if key not in now]
    faults += [f"{key} is new and required" for key in now if key not in names and now[key].default is now[key].empty]
    if ordered[: len(positional)] != positional:
        faults.append(f"it takes {ordered} by position, where it took {positional}")
    return faults


def test_the_check_of_signatures_sees_each_kind_of_change():
    name = "uniperceiver.search:Searcher.by_text"  # (text, top=10)
    assert not signature_faults(name, ["text", "top"]) and not signature_faults(name, ["text", "*top"])
    for released in (["top", "text"], ["text", "top", "*gone"], ["*top"]):
        assert signature_faults(name, released)
    assert signature_faults(name + "s", [])


def test_names_and_their_parameters(releases):
    faults = [
        f"{name} of {release.name}: {fault}"
        for release in releases
        for name, parameters in stored(release, "surface")["names"].items()
        for fault in signature_faults(name, parameters)
    ]
    assert not faults, "\n".join(faults)


def test_commands_and_their_flags(releases):
    parsers = {name: argparse.ArgumentParser() for name, *_ in _COMMANDS}
    for name, _, add_arguments, _ in _COMMANDS:
        add_arguments(parsers[name])
    for release in releases:
        for name, flags in stored(release, "surface")["flags"].items():
            assert not set(flags) - set(parsers[name]._option_string_actions), f"{name} of {release.name}"


def test_config_keys(releases):
    """The resolved config of a run sets every key, and a key that is not known is refused."""
    for release in releases:
        resolved = release / "stopped_run/config.yaml"
        values = yaml.safe_load(resolved.read_text(encoding="utf-8"))
        for key in stored(release, "surface")["keys"]:
            *sections, last = key.split(".")
            assert last in reduce(dict.get, sections, values), key
        assert load_config(resolved).TASKS.keys() == values["TASKS"].keys()


def examples(commit):
    """The Python blocks of each page of that commit's manual."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=True).stdout

    try:
        pages = git("ls-tree", "--name-only", commit, "docs/").splitlines()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history holds {commit}")
    texts = {page: git("show", f"{commit}:{page}") for page in pages if page.endswith(".md")}
    return {page: re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) for page, text in texts.items()}


@pytest.mark.parametrize("heavy", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["quick", "heavy"])
def test_the_examples_of_each_manual_still_run(releases, data, subtests, heavy):
    """The release's own tiny model stands in for the demo run."""
    for release in releases:
        shutil.copytree(release / "attribute", release / "runs/demo/model")
        shutil.copytree(release / "photos", release / "runs/demo/data/test", ignore=shutil.ignore_patterns(".*"))
        for name in ("a.jpg", "new.jpg", "photo.jpg"):
            shutil.copy(release / "photos/00.png", release / name)
        shutil.copy(data / "red_test.mp4", release / "b.mp4")
        (release / "photos/captions.csv").write_text("image,caption,split\n00.png,a red seven,train\n")
        if heavy:  # The examples make their own.
            shutil.rmtree(release / "exported")
        for page, blocks in examples(release.name).items():
            light = [block for block in blocks if not HEAVY.search(block)]
            chosen = (blocks if light != blocks else []) if heavy else light
            if chosen:
                with subtests.test(f"{release.name}:{page}"), chdir(release):
                    names = {}
                    for block in chosen:
                        exec(block, names)
