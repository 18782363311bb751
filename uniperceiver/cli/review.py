"""`uniperceiver review`."""

import argparse
import json
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from uniperceiver.cli.app import add_address_arguments, serve_page
from uniperceiver.cli.common import add_device_argument, add_model_argument
from uniperceiver.errors import InputError, import_extra
from uniperceiver.inputs.media_files import find_media
from uniperceiver.listening import listen

if TYPE_CHECKING:
    from uniperceiver.review.job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="images, PDFs and videos, at any depth")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.jsonl", help="the labels: new, or to add to")
    about = parser.add_argument_group(
        "what to label", "By default as before, or as the model was taught. Else the page asks."
    )
    job = about.add_mutually_exclusive_group()
    job.add_argument("--fields", nargs="+", metavar="NAME", help="the texts to read from each document")
    job.add_argument("--schema", type=Path, metavar="FILE", help="the same as a JSON Schema, for lists and numbers")
    job.add_argument("--labels", nargs="+", metavar="NAME", help="the classes to choose among")
    job.add_argument("--question", help="to answer about each picture")
    job.add_argument("--captions", action="store_true", help="a caption for each picture")
    parser.add_argument("--as", dest="trained_task", metavar="NAME", help="the task to go on with, or `base` for none")
    parser.add_argument("--ahead", type=int, default=200, metavar="N", help="pictures to read ahead and choose among")
    parser.add_argument("--train", nargs="+", default=[], metavar="KEY VALUE", help="config keys to change in training")
    add_address_arguments(parser, 7861)
    add_device_argument(parser)


def run(options: argparse.Namespace) -> int:
    folder, out = options.folder.expanduser(), options.out.expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds the pictures.")
    if out.suffix.lower() != ".jsonl":
        raise InputError(f"{out} cannot hold the labels: name a file that ends in .jsonl.")
    if options.ahead < 1:
        raise InputError(f"--ahead is {options.ahead}, but must be at least 1.")
    files = list(find_media([folder.resolve()]))
    for module in ("starlette", "uvicorn"):
        import_extra(module, "app", "The review page")
    from uniperceiver.app.review import build_server
    from uniperceiver.review.session import Review

    keys = [*(["MODEL.DEVICE", options.device] if options.device else []), *options.train]
    review = Review(options.model, files, out, task=options.trained_task, keys=keys, ahead=options.ahead)
    with listen(options.host, options.port) as listener, review.opened(_job(options)):
        logging.getLogger("uniperceiver.tasks.replies").setLevel(logging.ERROR)  # The page names each cut reply.
        return serve_page(listener, partial(build_server, review=review))


def _job(options: argparse.Namespace) -> "Job | None":
    from uniperceiver.fields.schema import read_schema
    from uniperceiver.review.job import Job

    if options.schema:
        return Job("fields", json.dumps(read_schema(options.schema)))
    if options.fields or options.labels:
        return Job.typed("fields" if options.fields else "classification", options.fields or options.labels)
    if options.question is not None:
        return Job.typed("vqa", [options.question])
    return Job("caption") if options.captions else None
