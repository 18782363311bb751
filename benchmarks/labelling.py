"""How much typing `uniperceiver review` saves, with true labels standing in for the person.

python benchmarks/labelling.py receipts/train.jsonl receipts/test.jsonl runs/labelling

Each round labels some documents, trains, and scores on the test set. The person makes every value exactly its label.
A line is printed for each round, with these counts so far:

    characters   of the labels: what typing them from nothing takes
    hinted       keys with no model, but with the page's offers of earlier values
    typed        keys with the model's suggestions and those offers
    retyped      characters of the labels that the model did not suggest exactly, for a person who never edits

A key is a character, the deletion of a stretch of text, or taking an offer. Moving the cursor is not counted.
The same command goes on with a run that was stopped.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any

from uniperceiver.data import Source, read_records
from uniperceiver.fields.schema import infer_schema
from uniperceiver.fields.values import leaves
from uniperceiver.review.job import Job
from uniperceiver.review.session import Review


def edits(shown: str, label: str) -> int:
    """Typing over a selection deletes it."""
    changes = SequenceMatcher(None, shown, label, autojunk=False).get_opcodes()
    return min(sum(max(end - start, 1) for kind, _, _, start, end in changes if kind != "equal"), max(len(label), 1))


def keys(shown: str, label: str, hint: Callable[[str], str | None]) -> int:
    """The least of editing, of taking the offer and editing that, and of typing anew until the label is offered."""
    least = edits(shown, label)
    if least > 1 and (offer := hint(shown)):
        least = min(least, 1 + edits(offer, label))
    return next((count + 1 for count in range(1, least - 1) if hint(label[:count]) == label), least)


def count_keys(review: Review, suggested: Any, truth: Any) -> Counter[str]:
    counts, shown, labels = Counter[str](), leaves(suggested), leaves(truth)
    for pointer in shown | labels:
        found, label = ("" if (x := each.get(pointer)) in (None, [], {}) else str(x) for each in (shown, labels))
        hint = partial(review.hint, pointer)
        counts.update(characters=len(label), hinted=keys("", label, hint), typed=keys(found, label, hint))
        counts.update(retyped=len(label) * (found != label))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path, help="the documents to label, with their true fields")
    parser.add_argument("test", type=Path)
    parser.add_argument("folder", type=Path, help="for the labels and the runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, default=50, help="documents in a round")
    parser.add_argument("--train", nargs="+", default=[], metavar="KEY VALUE")
    options = parser.parse_args()

    records = read_records(Source(options.pool), "fields")
    truths = {each.file: each.fields for each in records if each.file}
    job = Job("fields", json.dumps(infer_schema([(each.origin, each.fields) for each in records])))
    # The test set is scored by the run, which has its pictures encoded. Validation alone picks the model.
    overrides = ["TASKS.fields.TEST_DATA", str(options.test.resolve()), "EVAL.BEFORE", "false", *options.train]
    out, tally = options.folder / "labels.jsonl", options.folder / "keys.json"
    review = Review(options.model, truths, out, keys=overrides)
    with review.opened(job):
        spent: dict[str, dict[str, int]] = json.loads(tally.read_bytes()) if tally.exists() else {}
        for number in range(1, options.rounds + 1):
            while len(rows := review.labels.rows) < number * options.size:
                name = str(review.take(""))
                while name not in review.suggestions and review.work():
                    pass
                suggested, truth = review.suggestions[name].value, truths[review.file(name)]
                spent[name] = count_keys(review, suggested, truth)
                tally.write_text(json.dumps(spent))
                review.accept(name, truth, suggested, review.status()["model"])
            if len(review.stored.rounds) < number:
                review.train()
                while review.training and review.training.process.poll() is None:
                    time.sleep(1)
                review.work()
                if review.problem:
                    raise SystemExit(review.problem)
            total = sum((Counter(spent[name]) for name in list(rows)[: number * options.size]), Counter[str]())
            result = {"round": number, "labels": number * options.size, **total}
            result |= {"typed_share": round(total["typed"] / total["characters"], 3)}
            print(json.dumps(result | {"test_accuracy": review.stored.rounds[number - 1].after}), flush=True)


if __name__ == "__main__":
    main()
