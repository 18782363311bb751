import re

import projects
import pytest

from uniperceiver.errors import InputError
from uniperceiver.loading import storage
from uniperceiver.run.train import build

TASKS = ["classification"]


def kind(data, folder, overrides):
    experts = build(projects.configure(data, folder, TASKS, overrides))[0].model.config.experts
    return experts.base, experts.noise


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", (True, 0)),
        ("MOE.NOISE 0.5", (True, 0.5)),
        ("MOE.BASE false", (False, 1)),
        ("MOE.GATE_ACTIVATION true", (False, 1)),
    ],
)
def test_new_experts_have_a_base_and_no_noise(data, tmp_path, overrides, expected):
    assert kind(data, tmp_path, overrides) == expected


def test_a_table_gate_takes_no_activation(data, tmp_path):
    with pytest.raises(InputError, match="belongs to the paper's gate"):
        kind(data, tmp_path, "MOE.BASE true MOE.GATE_ACTIVATION true")


@pytest.mark.parametrize(("start", "expected"), [("MOE.ROUTER none", (True, 0)), ("MOE.BASE false", (False, 1))])
def test_a_starting_model_keeps_its_experts_and_a_dense_one_gets_the_default(data, tmp_path, start, expected):
    projects.run(data, tmp_path / "start", TASKS, f"{start} SOLVER.MAX_ITER 1")
    assert kind(data, tmp_path, ["MODEL.WEIGHTS", str(tmp_path / "start/run/model")]) == expected


def test_a_run_from_before_the_key_resumes_with_whole_experts_from_the_users_own_config(data, tmp_path):
    projects.run(data, tmp_path, TASKS, "MOE.BASE false MOE.NOISE 1 SOLVER.MAX_ITER 1")
    stored = tmp_path / "run/config.yaml"
    stored.write_text(re.sub(r"  BASE: false\n", "", stored.read_text()))
    for steps in (2, 3):
        projects.run(data, tmp_path, TASKS, f"SOLVER.MAX_ITER {steps}", resume=True)
    experts = storage.read_config(tmp_path / "run/model").experts
    assert (experts.base, experts.noise, projects.logged(tmp_path)[-1]["step"]) == (False, 1, 3)
