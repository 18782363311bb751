"""`uniperceiver eval` and `score`."""

import argparse
import logging
from collections import Counter
from pathlib import Path

from uniperceiver.cli.common import (
    add_plugin_argument,
    add_predictor_arguments,
    add_source_arguments,
    load_predictor,
    load_task_types,
    source_of,
)
from uniperceiver.cli.output import emit_metrics
from uniperceiver.errors import InputError

logger = logging.getLogger(__name__)


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_arguments(parser)
    kinds = "caption, retrieval, classification, vqa, fields, masked_words or text_classification"
    parser.add_argument("--task", required=True, help=kinds)
    parser.add_argument("--data", type=Path, required=True, help="an annotation file, a folder of classes, or shards")
    parser.add_argument("--split", help="by default test, else val, else everything")
    add_source_arguments(parser)
    parser.add_argument(
        "--extra-metrics", nargs="+", default=[], choices=["METEOR", "SPICE"], help="for captions; they need Java"
    )
    parser.add_argument("--predictions", type=Path, metavar="FILE", help="save them; as COCO and VQA take results")
    parser.add_argument("--schema", type=Path, metavar="FILE", help="for fields; by default the model's, or the data's")
    add_plugin_argument(parser)


def evaluate(options: argparse.Namespace) -> int:
    from uniperceiver.files import write_json

    if options.extra_metrics and options.task != "caption":
        raise InputError("--extra-metrics applies to --task caption only.")
    if options.schema and options.task != "fields":
        raise InputError("--schema applies to --task fields only.")
    if options.predictions and options.task in ("retrieval", "masked_words"):
        raise InputError(f"--task {options.task} makes no --predictions to save.")
    result = load_predictor(options).evaluate(
        options.task,
        source_of(options),
        task=options.trained_task,
        task_types=load_task_types(options.plugin),
        extra_metrics=options.extra_metrics,
        schema=options.schema,
    )
    if result.summary:
        logger.info("%s", result.summary)
    emit_metrics(options.json, result.metrics)
    if options.predictions:
        write_json(options.predictions, result.predictions)
    return 0


def add_score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--references", type=Path, required=True, metavar="FILE", help="captions, in any format")
    parser.add_argument("--predictions", type=Path, required=True, metavar="FILE", help="COCO results")
    parser.add_argument("--extra-metrics", nargs="+", default=[], choices=["METEOR", "SPICE"], help="they need Java")
    parser.add_argument("--tokenized", action="store_true", help="the references are tokenised: split them at spaces")
    parser.add_argument("--encoding", metavar="E", help="of files that are not Unicode; by default it is detected")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def score(options: argparse.Namespace) -> int:
    from uniperceiver.data import Source, read_records
    from uniperceiver.data.formats.published import read_caption_results
    from uniperceiver.metrics.captions import caption_scores
    from uniperceiver.metrics.coco_toolkit import toolkit_scores

    records = read_records(Source(options.references, encoding=options.encoding), "captions")
    # Where references have no ids, a prediction may name its image by the bare file name, if only one has it.
    names = Counter(record.file.name for record in records if record.file)
    known = {each.file.name: each.captions for each in records if each.file and names[each.file.name] == 1}
    known |= {str(record.key): record.captions for record in records}
    results = read_caption_results(options.predictions, options.encoding)
    predicted = {str(key): caption for key, caption in results.items()}
    if unknown := [key for key in predicted if key not in known]:
        raise InputError(
            f"{options.predictions}: image_id {unknown[0]} is not in {options.references} ({len(unknown)} of "
            f"{len(predicted)} are not). Are they of the same split?"
        )
    if len(predicted) < len(records):
        logger.warning("Scoring only the %d images with a prediction, of %d.", len(predicted), len(records))
    captions, references = list(predicted.values()), [known[key] for key in predicted]
    metrics = caption_scores(captions, references, tokenized=options.tokenized)
    if options.extra_metrics:
        metrics |= toolkit_scores(captions, references, options.extra_metrics)
    emit_metrics(options.json, {**metrics, "n": len(captions)})
    return 0
