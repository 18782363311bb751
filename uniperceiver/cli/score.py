"""`uniperceiver score`."""

import argparse
import logging
from pathlib import Path

from uniperceiver.cli.output import emit_metrics
from uniperceiver.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--references", type=Path, required=True, metavar="FILE", help="COCO captions, or any captions file"
    )
    parser.add_argument("--predictions", type=Path, required=True, metavar="FILE", help="COCO results")
    parser.add_argument("--extra-metrics", nargs="+", default=[], choices=["METEOR", "SPICE"], help="they need Java")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    from uniperceiver.data.read import read_caption_results, read_records
    from uniperceiver.data.records import Source
    from uniperceiver.metrics.captions import caption_scores
    from uniperceiver.metrics.coco_toolkit import toolkit_scores

    known = {str(record.key): record.captions for record in read_records(Source(options.references), "captions")}
    predicted = {str(key): caption for key, caption in read_caption_results(options.predictions).items()}
    if unknown := [key for key in predicted if key not in known]:
        raise InputError(
            f"{options.predictions}: image_id {unknown[0]} is not in {options.references} ({len(unknown)} of "
            f"{len(predicted)} are not). Are they of the same split?"
        )
    if len(predicted) < len(known):
        logger.warning(
            "Scoring the %d images that have a prediction, of %d with references.", len(predicted), len(known)
        )
    captions, references = list(predicted.values()), [known[key] for key in predicted]
    metrics = caption_scores(captions, references)
    if options.extra_metrics:
        metrics |= toolkit_scores(captions, references, options.extra_metrics)
    emit_metrics(options.json, {**metrics, "n": len(captions)})
    return 0
