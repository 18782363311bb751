"""`uniperceiver classify-text` and `fill`."""

import argparse

from uniperceiver.cli.common import add_predictor_arguments, load_predictor
from uniperceiver.cli.output import emit, ranked


def add_classify_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_arguments(parser)
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--pair", metavar="TEXT", help="the second sentence, for a task on pairs")
    parser.add_argument("--labels", nargs="+", metavar="WORD", help="by default the trained classes")
    parser.add_argument("--template", help="a prompt such as '{a} it is {mask} .'")


def add_fill_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_arguments(parser)
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--top-k", type=int, default=5, metavar="N")


def classify(options: argparse.Namespace) -> int:
    inputs = [text if options.pair is None else (text, options.pair) for text in options.texts]
    results = load_predictor(options).classify_text(
        inputs, options.labels, template=options.template, task=options.trained_task
    )
    for text, scores in zip(options.texts, results, strict=True):
        emit(options.json, {"text": text, "scores": scores}, ranked(text, scores))
    return 0


def fill(options: argparse.Namespace) -> int:
    predictor = load_predictor(options)
    for text in options.texts:
        masks = predictor.fill(text, top_k=options.top_k, task=options.trained_task)
        lines = [ranked(f" mask {number}", scores) for number, scores in enumerate(masks, start=1)]
        emit(options.json, {"text": text, "masks": masks}, "\n".join([text, *lines]))
    return 0
