"""A classifier that starts from a fit to the frozen features."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from outside_models import cosines, logit_factor
from PIL import Image
from test_adapt import load
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, export_task, fold
from uniperceiver.cli import main
from uniperceiver.config import load_config, train
from uniperceiver.tasks import probe
from uniperceiver.tasks.probe import fit_probe, fit_weights, likely_wrong

COLOURS = ["blue", "green", "red"]
CENTRES = torch.randn(4, 48, generator=torch.Generator().manual_seed(0))
MEANINGLESS = 10 * F.normalize(torch.randn(4, 48, generator=torch.Generator().manual_seed(1)), dim=1)


def sample(sizes, seed, noise=1.0):
    """As real features do, they share a large mean."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    points = 3 + CENTRES[labels] + noise * torch.randn(len(labels), 48, generator=torch.Generator().manual_seed(seed))
    return F.normalize(points, dim=1), labels


def test_each_held_out_prediction_is_that_of_a_plain_regression_on_the_other_folds(monkeypatch):
    monkeypatch.setattr(probe, "fit_weights", lambda *_: ([2.0, 0.5], 0.0))
    x, labels = sample([3, 3, 3, 3], 0)
    found, x, folds = fit_probe(x, labels, MEANINGLESS, range(12)), x.double(), torch.arange(12) % 3

    def vectors(rows):
        penalty = 0.1 * x.var(dim=0, correction=0).sum() * torch.eye(48)
        ridge = torch.linalg.inv(x[rows].T @ x[rows] + penalty) @ x[rows].T @ F.one_hot(labels[rows]).double()
        return 2 * ridge.T + 0.5 * MEANINGLESS

    assert_close(found.vectors, vectors(folds >= 0).float())
    assert_close(found.held_out, torch.stack([vectors(folds != folds[row]) @ x[row] for row in range(12)]).float())


def test_copies_of_a_picture_never_vouch_for_one_another():
    x, labels = sample([10] * 4, 0, noise=100)
    found = fit_probe(x.repeat(3, 1), labels.repeat(3), MEANINGLESS, [*range(40)] * 3)
    assert (found.held_out.argmax(dim=1) == labels.repeat(3)).float().mean() < 0.5


@pytest.mark.parametrize("sizes", [[1] * 4, [2] * 4, [400, 3, 3, 1], [1500] * 4])
def test_any_sizes_of_classes_are_learned_without_names(sizes):
    (x, labels), (new, truth) = sample(sizes, 0, noise=0.4), sample([50] * 4, 1, noise=0.4)
    found = (new @ fit_probe(x, labels, MEANINGLESS, range(len(x))).vectors.T).argmax(dim=1)
    assert min((found[truth == label] == label).float().mean() for label in range(4)) >= 0.9


def test_good_names_make_up_for_few_pictures():
    (x, labels), (new, truth) = sample([2] * 4, 0, noise=2), sample([100] * 4, 1, noise=2)
    good = 100 * F.normalize(3 + CENTRES, dim=1)
    right = [
        ((new @ fit_probe(x, labels, names, range(8)).vectors.T).argmax(dim=1) == truth).float().mean()
        for names in (MEANINGLESS, good)
    ]
    assert right[1] > right[0] + 0.1


def test_confidence_matches_accuracy_where_classes_overlap():
    (x, labels), (new, truth) = sample([100] * 4, 0, noise=3), sample([500] * 4, 1, noise=3)
    confidence, found = (new @ fit_probe(x, labels, MEANINGLESS, range(400)).vectors.T).softmax(dim=1).max(dim=1)
    accuracy = (found == truth).float().mean()
    assert accuracy < 0.9 and abs(confidence.mean() - accuracy) < 0.04


def test_a_temperature_is_recovered():
    draw = torch.Generator().manual_seed(0)
    logits = torch.randn(4000, 5, generator=draw)
    labels = torch.multinomial((3 * logits).softmax(dim=1), 1, generator=draw)[:, 0]
    assert fit_weights([logits], labels, [1.0])[0] == [pytest.approx(3, rel=0.05)]


def test_flipped_labels_are_listed_and_a_class_of_one_is_not():
    x, labels = sample([40, 40, 40, 1], 0, noise=0.7)
    labels[[3, 50, 90]] = torch.tensor([1, 2, 0])
    assert sorted(likely_wrong(fit_probe(x, labels, MEANINGLESS, range(121)), labels)) == [3, 50, 90]


def teach(start, data, folder, overrides="", **options):
    keys = f"MODEL.WEIGHTS {start} DATA {data} OUTPUT_DIR {folder} SOLVER.PRECISION fp32"
    keys += f" TASKS.classification.DTYPE float32 {overrides}"
    return train(load_config("adapt/classes", keys.split()), **options)["classification"]


@pytest.fixture(scope="module")
def fitted(outside, data, tmp_path_factory):
    """A run with the defaults, on data with one wrong label and one unreadable file."""
    root = tmp_path_factory.mktemp("fitted")
    shutil.copytree(data / "classes", root / "classes")
    (root / "classes/red/3.png").rename(root / "classes/blue/stray.png")
    (root / "classes/red/bad.png").write_text("no picture")
    teach(outside["siglip"], root / "classes", root / "run")
    return root / "run"


def pictures(data):
    return [data / f"classes/{colour}/7.png" for colour in COLOURS]


def table(rows):
    return torch.tensor([list(row.values()) for row in rows])


def test_few_pictures_are_all_fitted_and_scored_by_folds(fitted, data):
    scores = json.loads((fitted / "eval.json").read_text())["classification"]
    assert (
        scores["n"] == 24 and scores["top1"] == pytest.approx(100 * 23 / 24) and not (fitted / "checkpoints").exists()
    )
    (row,) = json.loads((fitted / "predictions/classification.likely_wrong.json").read_text())
    assert row["file"].endswith("stray.png") and (row["label"], row["likelier"]) == ("blue", "red")
    predictor = Predictor.from_pretrained(fitted)
    assert table(predictor.classify(pictures(data))).argmax(dim=1).tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="was trained on these data"):
        predictor.evaluate("classification", data / "classes")


def test_given_labels_keep_their_classes_in_any_order_and_beside_new_ones(fitted, data):
    predictor, files = Predictor.from_pretrained(fitted), pictures(data)
    whole = table(predictor.classify(files))
    for labels in (["red", "blue"], ["red", "blue", "a cat"]):
        assert_close(F.normalize(table(predictor.classify(files, labels))[:, :2]), F.normalize(whole[:, [2, 0]]))
    new = ["a cat", "a dog"]
    assert_close(table(predictor.classify(files, new)), table(predictor.classify(files, new, task="base")))


def test_experts_start_from_the_fit_and_a_task_can_gain_a_class(fitted, data, tmp_path):
    shutil.copytree(data / "classes", tmp_path / "classes", ignore=shutil.ignore_patterns("blue"))
    for index in range(6):
        (tmp_path / "classes/amber").mkdir(exist_ok=True)
        Image.new("RGB", (24, 16), (250, 200 + index, 0)).save(tmp_path / f"classes/amber/{index}.png")
    keys = "NAME classification SOLVER.EPOCHS 3 SOLVER.BASE_LR 30 TASKS.classification.VAL_FRACTION 0.3"
    assert teach(fitted, tmp_path / "classes", tmp_path / "run", keys)["top1"] == 100
    assert (tmp_path / "run/checkpoints").exists()
    assert list(Predictor.from_pretrained(tmp_path / "run").classify(pictures(data))[0]) == ["amber", "green", "red"]


def test_an_earlier_fit_does_not_vouch_for_its_own_pictures(fitted, tmp_path):
    teach(fitted, fitted.parent / "classes", tmp_path, "NAME classification")
    name = "predictions/classification.likely_wrong.json"
    (first,), (again,) = (json.loads((run / name).read_text()) for run in (fitted, tmp_path))
    assert again == pytest.approx(first, abs=1e-3)


@pytest.mark.slow
def test_an_onnx_export_keeps_the_fit(fitted, data, tmp_path):
    pytest.importorskip("onnxruntime")
    assert main(["export", str(fitted), "--out", str(tmp_path / "onnx")]) == 0
    ours, exported = (Predictor.from_pretrained(each).classify(pictures(data)) for each in (fitted, tmp_path / "onnx"))
    assert_close(table(exported), table(ours), atol=1e-3, rtol=0)


def test_a_folded_model_keeps_the_fit(fitted, data, tmp_path):
    fold(fitted, tmp_path / "folded")
    ours, folded = (Predictor.from_pretrained(each).classify(pictures(data)) for each in (fitted, tmp_path / "folded"))
    assert_close(table(folded), table(ours))
    assert [each.familiar for each in folded] == [True] * 3


@pytest.mark.parametrize("format", ["transformers", "peft"])
def test_a_plain_export_gives_the_fitted_probabilities(fitted, outside, data, tmp_path, format):
    export_task(fitted, tmp_path, format=format)
    theirs = load(hf.AutoModel, tmp_path, outside["siglip"], format)
    texts = [f"This is a photo of {colour}." for colour in COLOURS]
    logits = cosines(theirs, tmp_path, [Image.open(x) for x in pictures(data)], texts) * theirs.logit_scale.exp()
    expected = table(Predictor.from_pretrained(fitted).classify(pictures(data)))
    assert_close((logit_factor(tmp_path) * logits).softmax(dim=1), expected, atol=2e-3, rtol=0)
    assert table(
        Predictor.from_pretrained(tmp_path).classify(pictures(data), COLOURS, template="This is a photo of {}.")
    ).argmax(dim=1).tolist() == [0, 1, 2]


def test_siglip_says_when_no_label_fits(outside, data, tmp_path, capsys):
    file, source = pictures(data)[0], hf.SiglipModel.from_pretrained(outside["siglip"])
    texts = [f"this is a photo of {colour}." for colour in COLOURS]
    best = (cosines(source, outside["siglip"], [Image.open(file)], texts) * source.logit_scale.exp()).max().item()
    for name, log_odds in {"yes": -8.9, "no": -9.1}.items():
        source.logit_bias.data.fill_(log_odds - best)
        source.save_pretrained(shutil.copytree(outside["siglip"], tmp_path / name))
        assert main(["classify", str(tmp_path / name), str(file), "--labels", *COLOURS]) == 0
        assert ("(no label fits)" in capsys.readouterr().out) == (name == "no")
        assert main(["classify", str(tmp_path / name), str(file), "--labels", *COLOURS, "--json"]) == 0
        absolute = json.loads(capsys.readouterr().out)["absolute"]
        assert list(absolute) == COLOURS
        assert torch.tensor(max(absolute.values())).logit().item() == pytest.approx(log_odds, abs=1e-3)
    assert Predictor.from_pretrained(outside["clip"]).classify(file, COLOURS)[0].fits is None
