"""`uniperceiver caption`, `classify`, `match` and `answer`."""

import argparse
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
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
    add_decoding_arguments(parser)


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--resolution",
        type=int,
        metavar="PIXELS",
        help="a picture's longest side before a chat model cuts it into tiles",
    )
    parser.add_argument("--beams", type=int, metavar="N", help="1 is greedy; by default as stored with the model")
    parser.add_argument("--length-penalty", type=float, metavar="X", help="higher favours longer replies")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest reply")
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
    add_decoding_arguments(parser)


def decoding_options(options: argparse.Namespace) -> dict[str, Any]:
    """As `Predictor` names them."""
    import torch

    generator = torch.Generator()
    generator.manual_seed(generator.seed() if options.seed is None else options.seed % 2**64)
    names = ("resolution", "beams", "length_penalty", "max_tokens", "no_repeat_ngram", "repetition_penalty")
    given = {name: getattr(options, name) for name in (*names, "temperature", "top_k", "top_p")}
    return given | {"generator": generator, "task": options.trained_task}


def caption(options: argparse.Namespace) -> int:
    predict = partial(load_predictor(options).caption, prompt=options.prompt, **decoding_options(options))
    return _for_files(options, "caption", predict)


def classify(options: argparse.Namespace) -> int:
    predictor, task = load_predictor(options), options.trained_task
    return _for_files(
        options, "scores", lambda files: predictor.classify(files, options.labels, template=options.template, task=task)
    )


def match(options: argparse.Namespace) -> int:
    predictor = load_predictor(options)
    return _for_files(options, "scores", lambda files: predictor.match(files, options.texts, task=options.trained_task))


def answer(options: argparse.Namespace) -> int:
    predictor, asked = load_predictor(options), {"question": options.question, "answers": options.answers}
    return _for_files(options, "answer", partial(predictor.answer, **asked, **decoding_options(options)))


def _for_files(options: argparse.Namespace, key: str, predict: Callable[[list[Any]], Sequence[Any]]) -> int:
    """Print a result for each page as it comes. A bad one is reported and passed over, and the status is then 1."""
    from uniperceiver.inputs.pages import Page, pages_of

    pages, failed = (page for file in find_media(options.files) for page in pages_of(file)), 0
    shown = None if getattr(options, "labels", None) or hasattr(options, "texts") else 5
    with ProgressBar("Files") as bar:
        while chunk := list(islice(pages, options.batch_size)):
            try:
                results = predict(chunk)
            except UnreadableInputs as error:
                results = error.results
            for page, result in zip(chunk, results, strict=True):
                if isinstance(result, InputError):
                    logger.error("%s", result)
                    failed += 1
                    continue
                row = {"file": str(page.source), "page": page.number} if isinstance(page, Page) else {"file": str(page)}
                ending = {"finish_reason": result.finish_reason} if hasattr(result, "finish_reason") else {}
                text = ranked(str(page), result, shown) if key == "scores" else f"{page!s}: {result}"
                emit(options.json, {**row, key: result, **ending}, text)
            bar.update(len(chunk))
    return 1 if failed else 0
