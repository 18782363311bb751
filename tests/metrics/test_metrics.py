import random
import subprocess
import sys

import pytest
import torch

from uniperceiver.errors import InputError
from uniperceiver.metrics.classification import class_recalls, label_scores, top_k_accuracy
from uniperceiver.metrics.report import format_metrics
from uniperceiver.metrics.retrieval import recall_at_k
from uniperceiver.metrics.vqa import normalize_answer, vqa_accuracy


def test_recall_with_several_captions_per_image():
    scores = torch.tensor([[0.1, 0.9, 0.8, 0.2, 0.0], [0.5, 0.3, 0.4, 0.7, 0.6]])
    recall = recall_at_k(torch.eye(2), scores.T, torch.tensor([0, 0, 1, 1, 1]))
    assert recall == {f"{way}_R@{k}": 100 for way in ("i2t", "t2i") for k in (1, 5, 10)} | {"t2i_R@1": 60}


def test_a_perfect_model_scores_100_when_ten_images_share_a_caption():
    features, texts = torch.eye(3).repeat_interleave(10, dim=0), [text for text in "abc" for _ in range(10)]
    assert set(recall_at_k(features, features, torch.arange(30), texts=texts).values()) == {100}
    assert recall_at_k(features, features, torch.arange(30))["t2i_R@1"] == 10


@pytest.mark.parametrize("wordings", [None, 15])
@pytest.mark.parametrize("at_once", [1, 150, 1 << 20])
@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_recall_equals_a_stable_sort(chunk, at_once, wordings, monkeypatch):
    monkeypatch.setattr("uniperceiver.metrics.retrieval._SCORES_AT_ONCE_ON_CPU", at_once)
    generator = torch.Generator().manual_seed(0)
    # Small whole numbers make many exact ties.
    images, texts = (torch.randint(-1, 2, (n, 4), generator=generator).float() for n in (20, 50))
    owners = torch.randint(20, (50,), generator=generator)
    scores, owned = images @ texts.T, torch.arange(20)[:, None] == owners
    assert not owned.any(1).all()
    words = None
    if wordings:
        ids = torch.randint(wordings, (50,), generator=generator)
        owned, words = owned.float() @ (ids[:, None] == ids).float() > 0, list(map(str, ids.tolist()))
    expected = {}
    for way, table, right in [("i2t", scores, owned), ("t2i", scores.T, owned.T)]:
        ordered = right.gather(1, table.argsort(dim=1, descending=True, stable=True))
        expected |= {f"{way}_R@{k}": 100 * ordered[:, :k].any(1).double().mean().item() for k in (1, 3, 10, 99)}
    assert recall_at_k(images, texts, owners, (1, 3, 10, 99), chunk, texts=words) == pytest.approx(expected)


def test_collapsed_and_broken_features_earn_nothing():
    images, texts, owners = torch.full((100, 4), 0.5), torch.full((500, 4), 0.5), torch.arange(500) // 5
    assert recall_at_k(images, texts, owners, (1, 10)) == {"i2t_R@1": 1, "i2t_R@10": 2, "t2i_R@1": 1, "t2i_R@10": 10}
    for bad in (torch.nan, torch.inf):
        assert set(recall_at_k(images * bad, texts, owners).values()) == {0}
    images = torch.eye(4)
    images[0] = torch.nan
    assert set(recall_at_k(images, torch.eye(4), torch.arange(4)).values()) == {75}


def test_recall_ignores_autocast():
    angles = torch.arange(10) / 100
    features = torch.stack([angles.cos(), angles.sin()], 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert set(recall_at_k(features, features, torch.arange(10)).values()) == {100}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
def test_recall_of_a_large_set_fits_in_memory():
    code = """
import torch
from uniperceiver.metrics.retrieval import recall_at_k
torch.manual_seed(0)
images = torch.nn.functional.normalize(torch.randn(50_000, 16), dim=1)
owners = torch.arange(250_000) // 5
print(min(recall_at_k(images, images[owners], owners).values()))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    recall, kilobytes = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    print(f"peak memory: {kilobytes / 2**20:.2f} GiB")
    assert recall == 100 and kilobytes < 2 * 2**20


def test_top_k_equals_a_stable_sort():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(4, (200, 12), generator=generator).float()
    labels = torch.randint(-1, 12, (200,), generator=generator)
    right = scores.argsort(dim=1, descending=True, stable=True) == labels[:, None]
    assert top_k_accuracy(scores, labels) == {f"top{k}": right[:, :k].sum().item() / 2 for k in (1, 5)}


def test_top_k_with_three_classes_an_unknown_label_and_nan():
    scores = torch.tensor([[3, 2, 1], [3, 2, 1], [3, 2, 1], [torch.nan, 0, 0], [1, torch.nan, 0]])
    assert top_k_accuracy(scores, torch.tensor([0, 2, -1, 0, 0])) == {"top1": 20, "top5": 40}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("samples", [1, 4, 100])
def test_label_scores_equal_scikit_learns(classes, samples):
    metrics = pytest.importorskip("sklearn.metrics")
    rng = random.Random(classes * samples)
    labels = rng.choices(range(classes), k=samples)
    for predicted in (labels, [0] * samples, [1] * samples, rng.choices(range(classes), k=samples)):
        expected = {
            "accuracy": 100 * metrics.accuracy_score(labels, predicted),
            "F1": 100 * metrics.f1_score(labels, predicted, average="binary" if classes == 2 else "macro"),
            "Matthews": 100 * metrics.matthews_corrcoef(labels, predicted),
        }
        assert label_scores(predicted, labels, classes) == pytest.approx(expected)


def test_always_guessing_the_common_class_gets_a_balanced_accuracy_of_chance():
    scores = class_recalls([0] * 20, [0] * 19 + [2], ["healthy", "unseen", "ill"])
    assert scores == {"balanced_accuracy": 50, "recall/healthy": 100, "recall/ill": 0}
    assert format_metrics(scores | {"n": 20}) == "balanced_accuracy 50.0  n 20  (lowest recall: ill 0.0, healthy 100.0)"


def test_balanced_accuracy_equals_scikit_learns():
    metrics, rng = pytest.importorskip("sklearn.metrics"), random.Random(0)
    labels, predicted = rng.choices(range(4), [20, 5, 2, 1], k=200), rng.choices(range(4), k=200)
    expected = [
        metrics.balanced_accuracy_score(labels, predicted),
        *metrics.recall_score(labels, predicted, average=None),
    ]
    assert list(class_recalls(predicted, labels, "abcd").values()) == pytest.approx([100 * x for x in expected])


def test_vqa_normalises_even_where_all_annotators_agree():
    assert vqa_accuracy(["Yes."], [["yes"] * 10]) == 100


@pytest.mark.parametrize(
    ("prediction", "answers", "right"),
    [
        *(
            (wrong, [answer], 0)
            for wrong, answer in [("7", "-7"), ("2,5", "25"), ("A+", "A-"), ("<3", ">3"), ("", "A")]
        ),
        *(
            (wrong, [answer], 0)
            for wrong, answer in [(".5", "5"), ("A 4", "4"), ("none", "0"), ("10²", "102"), ("", ".")]
        ),
        ('{"sum": -1.5}', ['{"sum": 1.5}'], 0),
        ('{"b":1,"a":"é"}', ['{"a": "\\u00e9", "b": 1}'], 100),
        ("蓝色。", ["蓝色"], 100),
        (" The  Cafe\u0301. ", ["café"], 100),
        ("Two.", ["2"], 100),
        ("\u2212５", ["-5"], 100),
        ("Al Reed", ["Al Reed", "A. Reed"], 100),
        ("3", [str(number) for number in range(10)], 100),
        ("7", ["-7"] * 5, 0),
    ],
)
def test_vqa_on_a_users_own_data_ignores_only_what_has_no_meaning(prediction, answers, right):
    assert vqa_accuracy([prediction], [answers]) == right


def test_vqa_keeps_the_challenges_rules_where_every_question_has_ten_votes():
    distinct = [str(number) for number in range(10)]
    assert vqa_accuracy(["t shirt", "3"], [["t-shirt"] * 10, distinct]) == pytest.approx(65)
    assert vqa_accuracy(["7", "no"], [["-7"] * 10, ["yes"]]) == 0


def test_two_unknown_classes_do_not_agree():
    assert label_scores([1, -1], [1, -1], 2) == {"accuracy": 50, "F1": 100, "Matthews": 50}


@pytest.mark.parametrize(("agreeing", "expected"), [(0, 0), (1, 30), (2, 60), (3, 90), (4, 100), (10, 100)])
def test_vqa_with_ten_annotators(agreeing, expected):
    assert vqa_accuracy(["Two."], [["2"] * agreeing + ["3"] * (10 - agreeing)]) == pytest.approx(expected)


@pytest.mark.parametrize("annotators", [1, 3, 4])
def test_vqa_with_few_annotators_is_the_share_that_agree(annotators):
    for agreeing in range(annotators + 1):
        answers = ["the Table"] * agreeing + ["chair"] * (annotators - agreeing)
        assert vqa_accuracy(["table", "no"], [answers, ["yes"]]) == pytest.approx(50 * agreeing / annotators)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" The\tRed\ncar. ", "red car"),
        ("None", "0"),
        ("ten or eleven", "10 or eleven"),
        ("1,000", "1000"),
        ("2.5 ft.", "2.5 ft"),
        ("t-shirt", "t shirt"),
        ("t-shirt - red", "tshirt red"),
        ("red,blue", "red blue"),
        ("10:30", "10:30"),
        ("dont know", "don't know"),
        ("couldnt've couldn'tve", "couldn't've couldn't've"),
        ("its well, were shed", "its well were shed"),
        ("Café?", "café"),
    ],
)
def test_answer_normalisation(answer, expected):
    assert normalize_answer(answer) == expected


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (recall_at_k, (torch.eye(2), torch.eye(3), torch.arange(3)), r"not \[2, 2\], \[3, 3\]"),
        (recall_at_k, (torch.eye(2), torch.eye(2), torch.tensor([0, 2])), "from 0 to 1"),
        (recall_at_k, (torch.eye(2), torch.eye(2)[:0], torch.arange(0)), "nothing to score"),
        (recall_at_k, (torch.eye(2), torch.eye(2), torch.arange(2), (0,)), "at least 1"),
        (top_k_accuracy, (torch.eye(2), torch.tensor([0, 2])), "Class 2 does not exist"),
        (top_k_accuracy, (torch.eye(2), torch.tensor([0])), r"labels \[N\]"),
        (label_scores, ([], [], 2), "nothing to score"),
        (label_scores, ([0], [0, 1], 2), "1 predictions for 2"),
        (vqa_accuracy, (["yes"], ["yes"]), "must be a list"),
    ],
)
def test_bad_arguments(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)
