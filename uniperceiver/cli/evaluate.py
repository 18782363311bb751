"""`uniperceiver eval`."""

import argparse
import logging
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(options: argparse.Namespace) -> int:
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
        logging.getLogger(__name__).info("%s", result.summary)
    emit_metrics(options.json, result.metrics)
    if options.predictions:
        write_json(options.predictions, result.predictions)
    return 0
