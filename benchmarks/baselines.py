#!/usr/bin/env python3
"""For each task of a config, what a model that ignores its input scores on the held-out data."""

import argparse
import json
import math
from collections import Counter

from uniperceiver.config import load_config
from uniperceiver.metrics.captions import caption_scores
from uniperceiver.metrics.vqa import vqa_accuracy
from uniperceiver.run.train import build
from uniperceiver.tasks.base import TaskData


def commonest(values: list[str]) -> str:
    return Counter(values).most_common(1)[0][0]


def baseline(entry: TaskData) -> dict[str, object]:
    kind, train, test = entry.task.card.kind, entry.train, entry.test
    if kind == "retrieval":
        return {"method": "chance", **{f"t2i_R@{k}": 100 * min(k / len(test), 1) for k in (1, 5, 10)}}
    if kind == "caption":
        # Of the commonest training captions, the one that suits the training files best.
        options = [text for text, _ in Counter(text for each in train for text in each.captions).most_common(20)]
        references = [each.captions for each in train[:500]]
        best = max(options, key=lambda text: caption_scores([text] * len(references), references)["CIDEr"])
        return {"method": f"always {best!r}", **caption_scores([best] * len(test), [each.captions for each in test])}
    if kind == "vqa":
        answer = commonest([text for each in train for text in each.answers])
        return {
            "method": f"always {answer!r}",
            "accuracy": vqa_accuracy([answer] * len(test), [x.answers for x in test]),
        }
    if kind == "masked_words":
        tokenizer = entry.task.tokenizer
        seen, asked = (
            [t for each in part for text in each.texts for t in tokenizer.encode(text)] for part in (train, test)
        )
        counts = Counter(seen)
        loss = -sum(math.log((counts[token] + 1) / (len(seen) + len(tokenizer))) for token in asked) / len(asked)
        accuracy = 100 * asked.count(counts.most_common(1)[0][0]) / len(asked)
        return {"method": "token frequencies", "perplexity": math.exp(loss), "accuracy": accuracy}
    label = commonest([str(each.label) for each in train])
    return {"method": f"always {label!r}", "accuracy": 100 * sum(each.label == label for each in test) / len(test)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    for entry in build(load_config(options.config, options.overrides))[2]:
        print(json.dumps({"task": entry.name, **baseline(entry)}))
