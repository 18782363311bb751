import json

import projects
import pytest

from uniperceiver import UniPerceiver
from uniperceiver.cli.main import main
from uniperceiver.segments import Route


def warnings(caplog, text):
    found = [record.getMessage() for record in caplog.records if text in record.getMessage()]
    caplog.clear()
    return found


def test_a_run_logs_the_gates_decisions_without_their_noise(data, tmp_path, caplog):
    projects.run(data, tmp_path, ["classification"], "MOE.NUM_EXPERTS 4 MOE.NOISE 1")
    last, model = projects.logged(tmp_path)[-1], UniPerceiver.from_pretrained(tmp_path / "run/model")
    decision = model.encoder.gates["0"]["mlp"](Route.of("classification", "image", reads=("image",)))
    stem = "gate/classification/image/0/mlp/"
    logged = {int(name.removeprefix(stem)): value for name, value in last.items() if name.startswith(stem)}
    assert logged == pytest.approx(dict(zip(decision.experts, decision.weights.tolist(), strict=True)), abs=1e-4)
    assert last["separation/0/mlp"] == last["separation/0/attention"] == 1
    assert not warnings(caplog, "collapsed")


def test_training_and_inspect_name_collapsed_gates_and_a_task_at_chance(data, tmp_path, caplog, capsys):
    lines = [{"file": str(file), "label": f"class {at % 2}"} for at, file in enumerate(data.glob("classes/*/*.png"))]
    lines[4:] = [line | {"label": label, "split": "test"} for line in lines[4:] for label in ("class 0", "class 1")]
    (tmp_path / "coins.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    coins = f"TASKS.classification.DATA {tmp_path}/coins.jsonl SOLVER.BASE_LR 1e-9 MOE.NUM_EXPERTS 2"
    projects.run(data, tmp_path / "dense", ["classification"], f"{coins} MOE.ROUTER none SOLVER.MAX_ITER 1")
    assert len(warnings(caplog, "classification is no better than chance")) == 1
    projects.run(data, tmp_path, ["classification"], f"{coins} MODEL.WEIGHTS {tmp_path}/dense/run/model MOE.BASE false")
    assert len(warnings(caplog, "2 of 2 gates have collapsed")) == 1
    capsys.readouterr()
    assert main(["inspect", str(tmp_path / "run"), "--samples", "0"]) == 0
    for said in (capsys.readouterr().err, (tmp_path / "run/report.html").read_text()):
        assert "2 of 2 gates have collapsed" in said and "no better than chance" in said
    assert "How far the routes differ" in (tmp_path / "run/report.html").read_text()
