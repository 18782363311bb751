"""`adapt/classes` against standardised logistic regression on the same model's embeddings, with few pictures a class.

python benchmarks/classes.py steel_defects/train steel_defects/test
python benchmarks/classes.py steel_defects/train steel_defects/test --shots 10 --time

Both folders hold a folder for each class. A line is printed for each number of pictures, with means over the draws.
The baseline gets whichever `C` scores best on the test pictures.
"""

import argparse
import gc
import json
import logging
import os
import random
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from uniperceiver import Predictor
from uniperceiver.config import load_config, train
from uniperceiver.data import Record, Source, read_records

SIGLIP, BINS = "google/siglip-base-patch16-224", 15


def draw(records: list[Record], shots: int, seed: int) -> list[Record]:
    labels, choice = sorted({str(each.label) for each in records}), random.Random(seed)
    return [each for label in labels for each in choice.sample([x for x in records if x.label == label], shots)]


def ours(some: list[Record], test: list[Record], folder: Path, *, cache: bool) -> dict[str, float]:
    shutil.rmtree(folder, ignore_errors=True)
    train(load_config("adapt/classes", {"OUTPUT_DIR": str(folder)}), data=some)
    rows = Predictor.from_pretrained(folder, cache=cache).classify([each.files[0] for each in test])
    right = np.array([max(row, key=row.__getitem__) == each.label for row, each in zip(rows, test, strict=True)])
    sure = np.array([max(row.values()) for row in rows])
    gaps = np.bincount(np.minimum(sure * BINS, BINS - 1).astype(int), sure - right)
    return {"ours": 100 * right.mean(), "calibration_error": np.abs(gaps).sum() / len(test)}


def baseline(some: list[Record], test: list[Record], *, cache: bool) -> dict[str, float]:
    """In int8 too, which is its fastest."""
    model = Predictor.from_pretrained(SIGLIP, dtype="int8", cache=cache)
    seen, unseen = ((model.embed([x.files[0] for x in each]).numpy(), [x.label for x in each]) for each in (some, test))
    fits = (make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000)) for c in (0.01, 1, 100))
    return {"baseline": 100 * max(each.fit(*seen).score(*unseen) for each in fits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--shots", type=int, nargs="+", default=[2, 10, 50])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--time", action="store_true", help="from loading the model to the last score, with no cache")
    options = parser.parse_args()
    logging.getLogger("uniperceiver").setLevel(logging.ERROR)
    pool, test = (list(read_records(Source(each), "label")) for each in (options.train, options.test))
    with TemporaryDirectory() as scratch:
        for shots in options.shots:
            rows = []
            for seed in range(options.draws):
                if options.time:
                    os.environ["UNIPERCEIVER_CACHE"] = str(Path(scratch, f"cache_{shots}_{seed}"))
                some, began = draw(pool, shots, seed), time.perf_counter()
                row, between = ours(some, test, Path(scratch, "run"), cache=not options.time), time.perf_counter()
                row |= baseline(some, test, cache=not options.time)
                seconds = {"our_seconds": between - began, "baseline_seconds": time.perf_counter() - between}
                gc.collect()
                rows.append(row | seconds if options.time else row)
            means = {key: round(float(np.mean([row[key] for row in rows])), 3) for key in rows[0]}
            print(json.dumps({"shots": shots} | means), flush=True)


if __name__ == "__main__":
    main()
