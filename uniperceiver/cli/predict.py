"""`uniperceiver caption`, `classify`, `match`, `answer`, `extract`, `run`, `classify-text` and `fill`."""

import argparse
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from textwrap import indent
from typing import Any

import torch

from uniperceiver.cli.common import load_predictor
from uniperceiver.cli.output import emit
from uniperceiver.cli.rows import RowFile
from uniperceiver.errors import InputError, UnreadableInputs
from uniperceiver.fields.schema import properties_of, read_schema
from uniperceiver.fields.values import leaves
from uniperceiver.inference.predictor import Predictor
from uniperceiver.inference.sorting import remembering_tasks
from uniperceiver.inputs.media_files import find_media
from uniperceiver.inputs.pages import pages_of
from uniperceiver.loading.locating import find_folder
from uniperceiver.progress import ProgressBar
from uniperceiver.search.index import fingerprint

_REQUEST = ("trained_task", "prompt", "question", "answers", "labels", "template", "texts", "tasks")
_KEYS = {"caption": "caption", "vqa": "answer", "fields": "fields", "classification": "scores", "retrieval": "scores"}
"""By kind of task, what holds its result in a row."""
_DOUBTS = {"familiar": "unlike the training pictures", "fits": "no label fits"}
_REMARKS = ("finish_reason", "absolute", *_DOUBTS)

Row = dict[str, Any]
Predict = Callable[..., Sequence[Any]]
"""From files, and perhaps `task=`, to their results."""

logger = logging.getLogger(__name__)


def decoding_options(options: argparse.Namespace) -> dict[str, Any]:
    """As `Predictor` names them."""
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


def _as_task(options: argparse.Namespace, predictor: Predictor, kind: str, predict: Predict) -> int:
    """Predict with the task that `--as` names, or with the one that it picks for each file."""

    def fields(name: str | None) -> list[str]:
        return list(properties_of(predictor.fields_task(getattr(options, "schema", None), name).schema))

    name, key = options.trained_task, _KEYS[kind]
    if name != "auto" or any(card.name == name for card in predictor.model.config.tasks):
        rows = partial(_rows, partial(predict, task=name), partial(_row, kind))
        return _for_files(options, key, rows, {key: fields(name)} if kind == "fields" else {}, whole=kind == "fields")
    # The command's options are for tasks of its own kind, and the others do as they were taught.
    ways: dict[str, Predict] = {"caption": predictor.caption, "classification": predictor.classify}
    ways |= {"fields": predictor.extract, kind: predict}
    columns: dict[str, list[str]] = {key: []} if kind in ("caption", "vqa") else {}
    for card in (card for card in remembering_tasks(predictor.model) if card.kind in ways):
        key, labels = _KEYS[card.kind], _labels(options) if card.kind == kind else None
        names = fields(card.name) if key == "fields" else labels or card.labels if key == "scores" else ()
        columns[key] = list(dict.fromkeys([*columns.get(key, ()), *names]))
    return _for_files(options, "task", partial(_sorted_rows, predictor, kind, ways), columns, whole=True)


def _sorted_rows(predictor: Predictor, kind: str, ways: Mapping[str, Predict], files: list[Any]) -> list[Row]:
    """Each file goes to the task that finds it most familiar. One that is not among the `ways` gives no result."""
    picks = _rows(partial(predictor.pick_tasks, kind=kind), lambda pick: pick._asdict(), files)
    kinds = {pick["task"]: pick["kind"] for pick in picks if pick.get("kind") in ways}
    results = {}
    for task, its_kind in kinds.items():
        own = [file for file, pick in zip(files, picks, strict=True) if pick.get("task") == task]
        results[task] = iter(_rows(partial(ways[its_kind], task=task), partial(_row, its_kind), own))
    rows = []
    for pick in picks:
        row = next(results[pick["task"]]) if pick.get("task") in results else pick if "error" in pick else {}
        rows.append(row if "error" in row else {"task": pick["task"]} | row | {"familiar": pick["familiar"]})
    return rows


def run(options: argparse.Namespace) -> int:
    if options.out is not None and options.out.suffix.lower() == ".csv":
        raise InputError("The rows of `run` are nested, so --out needs a .jsonl file.")
    predictor, asked = load_predictor(options), {"question": options.question, "texts": options.texts}
    kinds = {name: card.kind for name, card in predictor.cards(options.tasks, **asked).items()}

    def nested(results: Mapping[str, Any]) -> Row:
        return {"tasks": {name: _row(kind, results[name]) for name, kind in kinds.items()}}

    limits = {"max_tokens": options.max_tokens, "resolution": options.resolution}
    predict = partial(predictor.run, tasks=options.tasks, **asked, **limits)
    return _for_files(options, "tasks", partial(_rows, predict, nested), {}, whole="fields" in kinds.values())


def _rows(predict: Predict, as_row: Callable[[Any], Row], files: list[Any]) -> list[Row]:
    """For each file, its result or why it has none."""
    try:
        results = predict(files)
    except UnreadableInputs as error:
        results = error.results
    return [{"error": str(each)} if isinstance(each, InputError) else as_row(each) for each in results]


def _row(kind: str, result: Any) -> Row:
    row = {"fields": result.fields, "confidence": result.confidence} if kind == "fields" else {_KEYS[kind]: result}
    return row | {name: value for name in _REMARKS if (value := getattr(result, name, None)) is not None}


def _for_files(
    options: argparse.Namespace, key: str, rows: Predict, columns: Mapping[str, list[str]], *, whole: bool
) -> int:
    """Give a row for each page as it comes, or with `whole` for each file. `key` and `columns` are as in `RowFile`.

    A bad one is reported and passed over, and the status is then 1. Under torchrun, the ranks take the files in turn.
    """
    out = options.out and RowFile(options.out, key, _request(options), columns)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    files = islice(find_media(options.files), rank, None, ranks)
    pages = (page for file in files for page in ([file] if whole else pages_of(file)))
    waiting = (page for page in pages if not (out and out.has(_place(page))))
    failed = out.earlier_errors if out else 0
    with ProgressBar("Files") as bar:
        while chunk := list(islice(waiting, options.batch_size)):
            for page, row in zip(chunk, rows(chunk), strict=True):
                if "error" in row:
                    logger.error("%s", row["error"])
                    failed += 1
                if out:
                    out.add(_place(page) | row)
                elif "error" not in row:
                    emit(options.json, _place(page) | row, _as_text(str(page), row, None if _labels(options) else 5))
            bar.update(len(chunk))
    if out:
        out.flush()
        logger.info("Added %d rows to %s.", bar.done, options.out)
    return 1 if failed else 0


def _request(options: argparse.Namespace) -> dict[str, Any]:
    """What decides the results. The model and the schema count by their content, which may change under one name."""
    request = {name: getattr(options, name, None) for name in _REQUEST}
    schema = getattr(options, "schema", None)
    return request | {"model": fingerprint(find_folder(options.model)), "schema": schema and read_schema(schema)}


def _labels(options: argparse.Namespace) -> list[str] | None:
    return getattr(options, "labels", None) or getattr(options, "texts", None)


def _place(page: Any) -> dict[str, Any]:
    return {"file": str(page.source), "page": page.number} if hasattr(page, "number") else {"file": str(page)}


def _as_text(name: str, row: Row, most_scores: int | None) -> str:
    if "tasks" in row:
        texts = (_as_text(task, own, most_scores) for task, own in row["tasks"].items())
        return "\n".join([name, *(indent(text, "  ") for text in texts)])
    if "task" in row:
        name += " (unlike the training pictures of every task)" * (not row["familiar"]) + f" [{row['task']}]"
    else:
        name += "".join(f" ({doubt})" for flag, doubt in _DOUBTS.items() if row.get(flag) is False)
    if "scores" in row:
        return _ranked(name, row["scores"], most_scores)
    if "fields" not in row:
        return ": ".join([name, *(row[key] for key in ("caption", "answer") if key in row)])
    values = {at: json.dumps(value, ensure_ascii=False) for at, value in leaves(row["fields"]).items()}
    return "\n".join([name, *(f"  {row['confidence'][at]:4.2f}  {at[1:]}: {value}" for at, value in values.items())])


def _ranked(heading: str, scores: Mapping[str, float], most: int | None = None) -> str:
    best = sorted(scores.items(), key=lambda item: -item[1])[:most]
    return "\n".join([heading, *(f"  {score:6.3f}  {name}" for name, score in best)])


def classify_text(options: argparse.Namespace) -> None:
    inputs = [text if options.pair is None else (text, options.pair) for text in options.texts]
    results = load_predictor(options).classify_text(
        inputs, options.labels, template=options.template, task=options.trained_task
    )
    for text, scores in zip(options.texts, results, strict=True):
        emit(options.json, {"text": text, "scores": scores}, _ranked(text, scores))


def fill(options: argparse.Namespace) -> None:
    predictor = load_predictor(options)
    for text in options.texts:
        masks = predictor.fill(text, top_k=options.top_k, task=options.trained_task)
        lines = [_ranked(f" mask {number}", scores) for number, scores in enumerate(masks, start=1)]
        emit(options.json, {"text": text, "masks": masks}, "\n".join([text, *lines]))
