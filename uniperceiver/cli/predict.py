"""`uniperceiver caption`, `classify`, `match`, `answer`, `extract`, `run`, `classify-text` and `fill`."""

import argparse
import json
import logging
import os
from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

from uniperceiver.cli.auto import Predict, Sorted, methods, outcomes, sort_and_read
from uniperceiver.cli.common import add_predictor_arguments, load_predictor
from uniperceiver.cli.output import emit, ranked
from uniperceiver.errors import InputError
from uniperceiver.fields.values import leaves
from uniperceiver.inputs.media_files import find_media
from uniperceiver.progress import ProgressBar

if TYPE_CHECKING:
    from uniperceiver.inference.predictor import Predictor

_REQUEST = ("trained_task", "prompt", "question", "answers", "labels", "template", "texts", "schema", "tasks")
_KEYS = {"caption": "caption", "vqa": "answer", "fields": "fields", "classification": "scores", "retrieval": "scores"}
_DOUBTS = {"familiar": "unlike the training pictures", "fits": "no label fits"}
_REMARKS = ("finish_reason", "absolute", *_DOUBTS)

Key = str | dict[str, str]
"""What holds the result in a row, or that of each of several tasks. `task` where that is picked for each file."""

logger = logging.getLogger(__name__)


def _add_files(parser: argparse.ArgumentParser) -> None:
    add_predictor_arguments(parser)
    parser.add_argument("files", nargs="+", metavar="FILE", help="images, videos or folders of them")
    parser.add_argument("--out", type=Path, metavar="FILE", help="a .jsonl or .csv to add to, for the files it lacks")


def add_caption_arguments(parser: argparse.ArgumentParser) -> None:
    _add_files(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="the instruction, for a model that follows them")
    add_decoding_arguments(parser)


def _add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--resolution", type=int, metavar="N", help="a picture's longest side before it is tiled")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest reply")


def add_extract_arguments(parser: argparse.ArgumentParser) -> None:
    _add_files(parser)
    parser.add_argument("--schema", type=Path, metavar="FILE", help="a JSON Schema; by default the one that was taught")
    _add_limits(parser)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    _add_files(parser)
    parser.add_argument("--tasks", nargs="+", required=True, metavar="NAME")
    parser.add_argument("--question", help="for the tasks that answer one")
    parser.add_argument("--texts", nargs="+", metavar="TEXT", help="for the tasks that match texts")
    _add_limits(parser)


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    _add_limits(parser)
    parser.add_argument("--beams", type=int, metavar="N", help="1 is greedy; by default as stored with the model")
    parser.add_argument("--length-penalty", type=float, metavar="X", help="higher favours longer replies")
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
    predictor = load_predictor(options)
    predict = partial(predictor.caption, prompt=options.prompt, **decoding_options(options))
    return _as_task(options, predictor, "caption", predict)


def classify(options: argparse.Namespace) -> int:
    predictor = load_predictor(options)
    predict = partial(predictor.classify, labels=options.labels, template=options.template)
    return _as_task(options, predictor, "classification", predict)


def match(options: argparse.Namespace) -> int:
    predictor = load_predictor(options)
    return _as_task(options, predictor, "retrieval", partial(predictor.match, texts=options.texts))


def answer(options: argparse.Namespace) -> int:
    predictor, asked = load_predictor(options), {"question": options.question, "answers": options.answers}
    return _as_task(options, predictor, "vqa", partial(predictor.answer, **asked, **decoding_options(options)))


def extract(options: argparse.Namespace) -> int:
    predictor, limits = load_predictor(options), {"max_tokens": options.max_tokens, "resolution": options.resolution}
    return _as_task(options, predictor, "fields", partial(predictor.extract, schema=options.schema, **limits))


def _as_task(options: argparse.Namespace, predictor: "Predictor", kind: str, predict: Predict) -> int:
    """Predict with the task that `--as` names, or with the one that it picks for each file."""
    from uniperceiver.fields.schema import properties_of
    from uniperceiver.inference.sorting import remembering_tasks

    def fields(name: str | None) -> list[str]:
        return list(properties_of(predictor.fields_task(getattr(options, "schema", None), name).schema))

    name = options.trained_task
    if name != "auto" or any(card.name == name for card in predictor.model.config.tasks):
        columns = {"fields": fields(name)} if kind == "fields" else {}
        return _for_files(options, _KEYS[kind], partial(predict, task=name), columns)
    columns, ways = {_KEYS[kind]: []} if kind in ("caption", "vqa") else {}, methods(predictor, kind, predict)
    given = getattr(options, "labels", None) or getattr(options, "texts", None)
    for card in (card for card in remembering_tasks(predictor.model) if card.kind in ways):
        key, labels = _KEYS[card.kind], given if given and card.kind == kind else card.labels
        names = fields(card.name) if key == "fields" else labels if key == "scores" else ()
        columns[key] = list(dict.fromkeys([*columns.get(key, ()), *names]))
    return _for_files(options, "task", partial(sort_and_read, predictor, kind, predict), columns)


def run(options: argparse.Namespace) -> int:
    if options.trained_task is not None:
        raise InputError("`run` takes its tasks from --tasks, so leave --as out.")
    if options.out is not None and options.out.suffix.lower() == ".csv":
        raise InputError("The rows of `run` are nested, so --out needs a .jsonl file.")
    predictor, asked = load_predictor(options), {"question": options.question, "texts": options.texts}
    keys = {name: _KEYS[card.kind] for name, card in predictor.cards(options.tasks, **asked).items()}
    limits = {"max_tokens": options.max_tokens, "resolution": options.resolution}
    return _for_files(options, keys, partial(predictor.run, tasks=options.tasks, **asked, **limits), {})


def _for_files(options: argparse.Namespace, key: Key, predict: Predict, columns: Mapping[str, list[str]]) -> int:
    """Give a result for each page as it comes. A bad one is reported and passed over, and the status is then 1.

    `extract` and `--as auto` read the pages of a file together. Under torchrun, the ranks take the files in turn.
    """
    from uniperceiver.cli.rows import RowFile
    from uniperceiver.inputs.pages import pages_of

    request = {name: value for name, value in vars(options).items() if name in _REQUEST}
    request["model"] = os.path.realpath(options.model) if os.path.exists(options.model) else options.model
    out = (
        None
        if options.out is None
        else RowFile(options.out, key if isinstance(key, str) else "tasks", request, columns)
    )
    failed = out.earlier_errors if out else 0
    files = islice(
        find_media(options.files), int(os.environ.get("RANK", 0)), None, int(os.environ.get("WORLD_SIZE", 1))
    )
    is_whole = key == "task" or "fields" in ([key] if isinstance(key, str) else key.values())
    pages = (page for file in files for page in ([file] if is_whole else pages_of(file)))
    waiting = (page for page in pages if not (out and out.has(_place(page))))
    if out:
        logger.info(
            "%s has %d rows already, %d of them errors. Going on with the files that it lacks.",
            *(options.out, len(out), failed),
        )
    with ProgressBar("Files") as bar:
        while chunk := list(islice(waiting, options.batch_size)):
            for page, result in zip(chunk, outcomes(predict, chunk), strict=True):
                row = _place(page) | _outcome(key, result)
                if "error" in row:
                    logger.error("%s", result)
                    failed += 1
                if out is not None:
                    out.add(row)
                elif "error" not in row:
                    emit(options.json, row, _as_text(str(page), key, result, options))
            bar.update(len(chunk))
    if out is not None:
        out.flush()
        logger.info("Added %d rows to %s.", bar.done, options.out)
    return 1 if failed else 0


def _place(page: Any) -> dict[str, Any]:
    return {"file": str(page.source), "page": page.number} if hasattr(page, "number") else {"file": str(page)}


def _outcome(key: Key, result: Any) -> dict[str, Any]:
    if isinstance(result, InputError):
        return {"error": str(result)}
    if isinstance(result, Sorted):
        own = {} if result.result is None else _outcome(_KEYS[result.pick.kind], result.result)
        return {"task": result.pick.task} | own | {"familiar": result.pick.familiar}
    if isinstance(key, dict):
        return {"tasks": {name: _outcome(each, result[name]) for name, each in key.items()}}
    row = {"fields": result.fields, "confidence": result.confidence} if key == "fields" else {key: result}
    return row | {name: value for name in _REMARKS if (value := getattr(result, name, None)) is not None}


def _as_text(name: str, key: Key, result: Any, options: argparse.Namespace) -> str:
    if isinstance(key, dict):
        return "\n".join(
            [name, *(indent(_as_text(task, own, result[task], options), "  ") for task, own in key.items())]
        )
    if isinstance(result, Sorted):
        pick, result = result
        name += f" [{pick.task}]" if pick.familiar else f" (unlike the training pictures of every task) [{pick.task}]"
        if result is None:
            return name
        key = _KEYS[pick.kind]
    else:
        name += "".join(f" ({doubt})" for flag, doubt in _DOUBTS.items() if getattr(result, flag, None) is False)
    if key == "scores":
        return ranked(name, result, None if getattr(options, "labels", None) or getattr(options, "texts", None) else 5)
    if key != "fields":
        return f"{name}: {result}"
    values = {at: json.dumps(value, ensure_ascii=False) for at, value in leaves(result.fields).items()}
    return "\n".join([name, *(f"  {result.confidence[at]:4.2f}  {at[1:]}: {value}" for at, value in values.items())])


def add_classify_text_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_arguments(parser)
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--pair", metavar="TEXT", help="the second sentence, for a task on pairs")
    parser.add_argument("--labels", nargs="+", metavar="WORD", help="by default the trained classes")
    parser.add_argument("--template", help="a prompt such as '{a} it is {mask} .'")


def add_fill_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_arguments(parser)
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--top-k", type=int, default=5, metavar="N")


def classify_text(options: argparse.Namespace) -> int:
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
