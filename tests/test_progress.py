"""Long work never goes quiet."""

from itertools import count

import projects

from uniperceiver import Predictor, progress


def ticking(monkeypatch, caplog):
    caplog.set_level("INFO")
    now = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    return now


def test_without_a_terminal_a_line_comes_every_half_minute(monkeypatch, caplog):
    now = ticking(monkeypatch, caplog)
    for items in (range(7), iter(range(4))):
        for _ in progress.track(items, "Work"):
            now[0] += 10
    assert caplog.messages == ["Work: 3 of 7, with 00:40 left.", "Work: 6 of 7, with 00:10 left.", "Work: 3 so far."]


def test_work_that_is_continued_is_timed_by_its_own_pace(monkeypatch, caplog):
    now = ticking(monkeypatch, caplog)
    with progress.ProgressBar("Work", 100, done=90) as bar:
        now[0] = 60
        bar.update(2)
    assert caplog.messages == ["Work: 92 of 100, with 04:00 left."]


def test_training_and_evaluation_report(data, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "monotonic", count(0, 30).__next__)
    projects.run(data, tmp_path, ["retrieval"], "SOLVER.MAX_ITER 2 SOLVER.LOG_PERIOD 100")
    assert "Training: 1 of 2" in caplog.text
    caplog.clear()
    caplog.set_level("INFO")
    Predictor.from_pretrained(tmp_path / "run", batch_size=1).evaluate("retrieval", data / "captions.jsonl")
    assert "Evaluating retrieval: 2 of 3" in caplog.text
