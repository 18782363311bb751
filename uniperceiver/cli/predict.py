"""`uniperceiver caption`, `classify`, `match` and `answer`."""

import argparse
import logging
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from uniperceiver.cli.common import add_predictor_arguments, load_predictor
from uniperceiver.cli.output import emit, ranked
from uniperceiver.errors import InputError, UnreadableInputs
from uniperceiver.inputs.media_files import find_media
from uniperceiver.progress import ProgressBar

logger = logging.getLogger(__name__)


def _add_files(parser: argparse.ArgumentParser) -> None:
    add_predictor_arguments(parser)
    parser.add_argument("files", nargs="+", metavar="FILE", help="images, videos or folders of them")


def add_caption_arguments(parser: argparse.ArgumentParser) -> None:
    _add_files(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="the instruction, for a model that follows them")
    parser.add_argument("--beams", type=int, metavar="N", help="1 is greedy; by default as stored with the model")
    parser.add_argument("--length-penalty", type=float, metavar="X", help="higher favours longer captions")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest caption")
    parser.add_argument("--no-repeat-ngram", type=int, metavar="N", help="write no run of N tokens twice")
    parser.add_argument("--repetition-penalty", type=float, metavar="X", help="above 1, discourage repeated tokens")
    sampling = parser.add_argument_group("sampling", "Any of the first three turns it on.")
    sampling.add_argument("--temperature", type=float, metavar="X")
    sampling.add_argument("--top-k", type=int, metavar="N")
    sampling.add_argument("--top-p", type=float, metavar="X")
    sampling.add_argument("--seed", type=int, metavar="N")


def add_classify_arguments(parser: argparse.ArgumentParser) -> None:
    _add_files(parser)
    parser.add_argument(
        "--labels", nargs="+", metavar="TEXT", help="by default the classes that the model was trained on"
    )
    parser.add_argument("--template", help="text around each label, such as 'a photo of {}'")


def add_match_arguments(parser: argparse.ArgumentParser) -> None:
    _add_files(parser)
    parser.add_argument("--texts", nargs="+", required=True, metavar="TEXT")


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    _add_files(parser)
    parser.add_argument("--question", required=True)
    parser.add_argument(
        "--answers", nargs="+", metavar="TEXT", help="choose among these, rather than the trained ones or its own words"
    )


def caption(options: argparse.Namespace) -> int:
    import torch

    predictor = load_predictor(options)
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if options.seed is None else options.seed % 2**64)
    return _for_files(
        options,
        "caption",
        lambda files: predictor.caption(
            files,
            prompt=options.prompt,
            no_repeat_ngram=options.no_repeat_ngram,
            repetition_penalty=options.repetition_penalty,
            beams=options.beams,
            length_penalty=options.length_penalty,
            max_tokens=options.max_tokens,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            generator=generator,
            task=options.trained_task,
        ),
    )


def classify(options: argparse.Namespace) -> int:
    predictor, task = load_predictor(options), options.trained_task
    return _for_files(
        options, "scores", lambda files: predictor.classify(files, options.labels, template=options.template, task=task)
    )


def match(options: argparse.Namespace) -> int:
    predictor = load_predictor(options)
    return _for_files(options, "scores", lambda files: predictor.match(files, options.texts, task=options.trained_task))


def answer(options: argparse.Namespace) -> int:
    predictor, task = load_predictor(options), options.trained_task
    return _for_files(
        options, "answer", lambda files: predictor.answer(files, options.question, options.answers, task=task)
    )


def _for_files(options: argparse.Namespace, key: str, predict: Callable[[list[Path]], Sequence[Any]]) -> int:
    """Print a result for each file as it comes. A bad file is reported and passed over, and the status is then 1."""
    files, failed = find_media(options.files), 0
    shown = None if getattr(options, "labels", None) or hasattr(options, "texts") else 5
    with ProgressBar("Files") as bar:
        # Several batches go into a call, which encodes the labels anew.
        while chunk := list(islice(files, 4 * options.batch_size)):
            try:
                results = predict(chunk)
            except UnreadableInputs as error:
                results = error.results
            for file, result in zip(chunk, results, strict=True):
                if isinstance(result, InputError):
                    logger.error("%s", result)
                    failed += 1
                else:
                    text = ranked(str(file), result, shown) if key == "scores" else f"{file}: {result}"
                    emit(options.json, {"file": str(file), key: result}, text)
            bar.update(len(chunk))
    return 1 if failed else 0
