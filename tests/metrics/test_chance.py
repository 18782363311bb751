import pytest
import torch

from uniperceiver.metrics.classification import class_recalls
from uniperceiver.metrics.report import chance_warnings
from uniperceiver.metrics.retrieval import recall_at_k

LABELS = [0] * 180 + [1] * 10 + [2] * 10


def warned(metrics, count):
    return list(chance_warnings({"pets": {**metrics, "n": count}}))


def test_always_naming_the_commonest_class_is_chance_however_high_its_accuracy():
    (warning,) = warned(class_recalls([0] * 200, LABELS, "abc"), 200)
    assert "pets is no better than chance: balanced_accuracy is 33.3, and guessing gives 33.3" in warning
    assert not warned(class_recalls([0] * 190 + [2] * 10, LABELS, "abc"), 200)


@pytest.mark.parametrize(("signal", "warnings"), [(0, 1), (0.5, 0)])
def test_retrieval_of_unrelated_features_is_chance(signal, warnings):
    images, noise = torch.randn(2, 200, 16, generator=torch.Generator().manual_seed(0))
    assert len(warned(recall_at_k(images, signal * images + noise, torch.arange(200)), 200)) == warnings


def test_scores_that_show_nothing_get_no_warning():
    assert not warned(class_recalls([0] * 4, [0, 0, 1, 1], "ab"), 4)
    assert not warned(class_recalls([0] * 50, [0] * 50, "ab"), 50)
    assert not warned({"CIDEr": 0.0}, 1000)
