import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from uniperceiver.errors import InputError
from uniperceiver.metrics.coco_toolkit import toolkit_scores

PAIR = ["A dog's ball."], [["A ball!", "The (red) ball"]]
needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="needs Java")


@pytest.fixture
def broken_java(tmp_path, monkeypatch):
    java = tmp_path / "java"
    java.write_text("#!/bin/sh\necho 'no room for the heap' >&2\nexit 1\n")
    java.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def use_spice(broken_java, monkeypatch):
    """Replaces the SPICE scorer, which downloads CoreNLP when it is made."""
    return lambda make: monkeypatch.setitem(sys.modules, "pycocoevalcap.spice.spice", SimpleNamespace(Spice=make))


def test_spice_gets_tokens_and_leaves_stdout_alone(use_spice, capfd):
    def compute_score(truths, guesses):
        assert guesses == {0: ["a dog 's ball"]} and truths == {0: ["a ball", "the -lrb- red -rrb- ball"]}
        print("from Python")
        subprocess.check_call([sys.executable, "-c", "print('from a child')"])
        return 0.25, []

    use_spice(lambda: SimpleNamespace(compute_score=compute_score))
    assert toolkit_scores(*PAIR, ["SPICE"]) == {"SPICE": 25}
    os.write(1, b"afterwards")
    out, err = capfd.readouterr()
    assert out == "afterwards" and "from Python" in err and "from a child" in err


def test_spice_failures_are_explained(use_spice):
    def offline():
        raise OSError("no route")

    use_spice(offline)
    with pytest.raises(InputError, match="could not download.*no route"):
        toolkit_scores(*PAIR, ["SPICE"])
    use_spice(lambda: SimpleNamespace(compute_score=lambda *_: subprocess.check_call(["java"])))
    with pytest.raises(InputError, match="SPICE stopped"):
        toolkit_scores(*PAIR, ["SPICE"])


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_java_that_dies_is_an_error_and_not_a_hang(broken_java):
    pytest.importorskip("pycocoevalcap")
    with pytest.raises(InputError, match="METEOR stopped.*no room for the heap"):
        toolkit_scores(*PAIR, ["METEOR"])


def test_what_is_missing_is_named(use_spice, monkeypatch):
    with pytest.raises(InputError, match="Did you mean METEOR"):
        toolkit_scores(*PAIR, ["meteor"])
    monkeypatch.setitem(sys.modules, "pycocoevalcap.meteor.meteor", None)
    with pytest.raises(InputError, match="`coco` extra"):
        toolkit_scores(*PAIR, ["METEOR"])
    use_spice(None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="SPICE needs Java"):
        toolkit_scores(*PAIR, ["SPICE"])
    assert toolkit_scores(*PAIR, []) == {}


@needs_java
@pytest.mark.slow
def test_published_meteor(shared, capfd):
    pytest.importorskip("pycocoevalcap")
    references, results, expected = (
        json.loads((shared / "data/coco_caption_metrics" / f"{name}.json").read_text())
        for name in ("references_tokenized", "results_tokenized", "expected_scores")
    )
    scores = toolkit_scores([texts[0] for texts in results.values()], [references[key] for key in results], ["METEOR"])
    assert scores == pytest.approx({"METEOR": 100 * expected["METEOR"]}, abs=0.01)
    assert capfd.readouterr().out == ""


@needs_java
@pytest.mark.slow
def test_meteor_takes_awkward_text():
    pytest.importorskip("pycocoevalcap")
    predictions = ["", "a café\nby the sea", "a dog", 'a <b c="|||"> dog']
    references = [["a dog"], ["A café by\r\nthe sea."], ["", "."], ['a <b c="|||"> dog']]
    assert 0 < toolkit_scores(predictions, references, ["METEOR"])["METEOR"] < 100
