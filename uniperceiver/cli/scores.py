"""`uniperceiver eval` and `score`."""

import argparse
import logging
from collections import Counter

from uniperceiver.cli.check_data import source_of
from uniperceiver.cli.output import emit
from uniperceiver.data import Source, read_records
from uniperceiver.data.formats.published import read_caption_results
from uniperceiver.errors import InputError
from uniperceiver.files import write_json
from uniperceiver.metrics.captions import caption_scores
from uniperceiver.metrics.coco_toolkit import toolkit_scores
from uniperceiver.metrics.report import format_metrics

logger = logging.getLogger(__name__)


def eval(options: argparse.Namespace) -> None:
    if options.extra_metrics and options.task != "caption":
        raise InputError("--extra-metrics applies to --task caption only.")
    if options.schema and options.task != "fields":
        raise InputError("--schema applies to --task fields only.")
    if options.predictions and options.task in ("retrieval", "masked_words"):
        raise InputError(f"--task {options.task} makes no --predictions to save.")
    from uniperceiver.cli.common import load_predictor, load_task_types  # `score` does without PyTorch.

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
    emit(options.json, result.metrics, format_metrics(result.metrics))
    if options.predictions:
        write_json(options.predictions, result.predictions)


def score(options: argparse.Namespace) -> None:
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
    metrics["n"] = len(captions)
    emit(options.json, metrics, format_metrics(metrics))
