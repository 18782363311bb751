import json
from statistics import fmean, stdev

import projects
import pytest
import torch

from uniperceiver.cli import main
from uniperceiver.data.sampling import Pool, plans
from uniperceiver.report.interference import Interference, estimate, measure_interference
from uniperceiver.report.interference_page import as_json, cautions, summary, write_interference
from uniperceiver.run.train import build
from uniperceiver.training.loader import load_steps

TASKS = ["caption", "retrieval", "text_classification"]


def of(gradients):
    """From [N, T, P]."""
    return estimate(lambda: ({0: rows} for rows in gradients))[0]


def naive_ratios(g, i, j):
    def d(i, j, a):
        return fmean(float((g[b][j] / g[b][j].norm()) @ g[a][i]) for b in range(len(g)) if b != a)

    return [d(i, j, a) / d(i, i, a) for a in range(len(g))]


def test_equal_opposite_and_orthogonal_gradients():
    constant = torch.tensor([[3.0, 4.0], [0.3, 0.4], [-6.0, -8.0], [4.0, -3.0]]).expand(5, -1, -1)
    assert of(constant).values[0].tolist() == pytest.approx([1, 1, -1, 0], abs=1e-6)
    assert of(constant).errors.max() < 1e-6


def test_it_follows_the_definition():
    gradients = torch.randn(6, 3, 20, generator=torch.Generator().manual_seed(0)).double() + 1
    found = of(gradients)
    for i in range(3):
        for j in range(3):
            ratios = naive_ratios(gradients, i, j)
            assert found.values[i, j] == pytest.approx(fmean(ratios))
            assert found.errors[i, j] == pytest.approx(stdev(ratios) / 6**0.5)


def test_a_task_with_no_gradient_has_no_value(tmp_path):
    found = of(torch.tensor([[1.0, 0.0], [0.0, 0.0], [-1.0, 0.0]]).expand(3, -1, -1))
    result = Interference(("a", "<b>", "c"), 3, {4: found})
    assert as_json(result)["layers"][0]["interference"] == [[1, None, -1], [None] * 3, [-1, None, 1]]
    assert summary(result) == [("4", "-1.00", "2 of 2", "-1.00, of c on a")]
    assert not cautions(result, trained=True)
    write_interference(tmp_path / "i.html", result, "weights")
    page = (tmp_path / "i.html").read_text()
    assert page.count("No gradient") == 5 and "&lt;b&gt;" in page and "<b>" not in page


def test_a_value_within_its_noise_is_not_called_opposed():
    gradients = torch.tensor([[[1.0, y], [0.0, 1.0]] for y in (0.5, -0.5, 0.4, -0.45)])
    assert of(gradients).values[0, 1] < 0
    result = Interference(("a", "b"), 4, {0: of(gradients)})
    assert summary(result)[0][2] == "0 of 2"
    turning = torch.tensor([[[1.0, y], [y, 1.0]] for y in (0.5, -0.5, 0.4, -0.45)])
    assert "Only 0 of 2 values" in cautions(Interference(("a", "b"), 4, {0: of(turning)}), trained=True)[0]


def test_a_models_layers_match_plain_backward_passes(data, tmp_path):
    config = projects.configure(data, tmp_path, TASKS, "MODEL.DROPOUT 0.3 MODEL.FREEZE [blocks.0.]")
    sharded, _, tasks = build(config)
    model = sharded.model
    result = measure_interference(model.train(), tasks, batches=3, seed=1, microbatches=2)
    assert list(result.layers) == [1] and result.tasks == tuple(TASKS)

    def gradient(entry, batch):
        loss = entry.task.loss(model, model(batch.inputs, batch.targets), batch)
        parts = torch.autograd.grad(loss, list(model.encoder.blocks[1].parameters()), materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    steps = load_steps(tasks, plans([Pool(entry.name, len(entry.train), 8, 1) for entry in tasks], 0, 1, 0, 3), 1, 0)
    gradients = [[gradient(entry, loaded.batches[entry.name]) for entry in tasks] for loaded in steps]
    expected = [[fmean(naive_ratios(gradients, i, j)) for j in range(3)] for i in range(3)]
    torch.testing.assert_close(result.layers[1].values.float(), torch.tensor(expected), rtol=1e-2, atol=1e-3)


def test_the_command_on_a_config_and_on_its_run(data, tmp_path, capsys):
    def measured(*arguments):
        assert main(["interference", *map(str, arguments), "--batches", "2", "--json"]) == 0
        out, err = capsys.readouterr()
        assert json.loads(out) == json.loads((tmp_path / "run/interference.json").read_text())
        return json.loads(out), err

    config = projects.write_config(data, tmp_path, TASKS)
    initial, notices = measured("--config-file", config)
    assert "initial weights" in notices and [each["layer"] for each in initial["layers"]] == [0, 1]
    assert (tmp_path / "run/interference.html").read_text().count("<figure") == 2
    projects.run(data, tmp_path, TASKS)
    stored = tmp_path / "run/config.yaml"  # As if several ranks had trained it.
    stored.write_text(stored.read_text().replace("  SHARD: 1\n", "  SHARD: 2\n"))
    trained, notices = measured(tmp_path / "run")
    assert str(tmp_path) not in (tmp_path / "run/interference.html").read_text()
    assert "initial weights" not in notices and trained != initial
    assert trained == measured("--config-file", config, "MODEL.WEIGHTS", tmp_path / "run/model")[0]
    assert measured(tmp_path / "run", "TASKS.caption.WEIGHT", "0")[0]["tasks"] == TASKS[1:]
    assert main(["interference", str(tmp_path / "run"), "--out", str(tmp_path / "run/eval.html")]) == 1
    assert "would replace" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name a run folder"),
        ("nowhere", "is not a run"),
        ("--config-file {} --batches 1", "at least 2"),
        ("--config-file {} --out {}", "ends in .html"),
        ("--config-file {} TASKS.caption.WEIGHT 0", "at least two tasks"),
        ("--config-file {} MODEL.FREEZE [blocks]", "Every block is frozen"),
    ],
)
def test_mistakes_are_named(data, tmp_path, capsys, arguments, message):
    config = projects.write_config(data, tmp_path, TASKS[:2])
    assert main(["interference", *(word.format(config) for word in arguments.split())]) == 1
    assert message in capsys.readouterr().err
