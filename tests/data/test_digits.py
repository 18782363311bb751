import json

import numpy as np
import pytest
from PIL import Image

from uniperceiver.data import digits


def test_warped_digits_are_distinct_variants_of_the_training_rows_alone(tmp_path, monkeypatch):
    table = pytest.importorskip("sklearn.datasets").load_digits()
    monkeypatch.setitem(digits.SPLITS, "train", (range(3), 0))
    for name in ("first", "again"):
        digits.write_warped_digits(tmp_path / name)
    lines = [json.loads(line) for line in (tmp_path / "first/digits.jsonl").read_text().splitlines()]
    expected = [("train", digits.NAMES[label]) for label in table.target[:3]] * 16
    assert [(line["split"], line["label"]) for line in lines] == expected
    first, again = (np.stack([Image.open(tmp_path / n / line["file"]) for line in lines]) for n in ("first", "again"))
    assert np.array_equal(first, again) and len(np.unique(first, axis=0)) == len(lines)
    inked_cells = first.reshape(-1, 2, 16, 2, 16, 3).any(axis=(2, 4, 5)).sum(axis=(1, 2))
    assert (inked_cells == 1).all()
