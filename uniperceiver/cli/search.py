"""`uniperceiver index` and `search`."""

import argparse
import dataclasses

from uniperceiver.cli.common import add_device_argument, add_dtype_argument, add_predictor_arguments
from uniperceiver.cli.output import emit
from uniperceiver.errors import InputError


def add_index_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_arguments(parser)
    parser.add_argument("folder", metavar="FOLDER", help="images, PDFs and videos, at any depth")
    parser.add_argument("--out", metavar="FILE", help="where to keep the index; by default a hidden file in FOLDER")
    parser.add_argument("--rebuild", action="store_true", help="embed everything anew, as another model needs")


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("index", metavar="INDEX", help="an indexed folder, or the file given to `index --out`")
    parser.add_argument("text", nargs="*", metavar="TEXT", help="what to look for")
    parser.add_argument("--like", metavar="FILE", help="look for what resembles this image or video instead")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="how many results; 10 by default")
    parser.add_argument("--model", help="the model that made the index, if it has moved")
    add_device_argument(parser)
    add_dtype_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")


def index(options: argparse.Namespace) -> int:
    from uniperceiver.search import update_index

    changes = update_index(
        options.model,
        options.folder,
        out=options.out,
        rebuild=options.rebuild,
        task=options.trained_task,
        device=options.device,
        dtype=options.dtype,
        batch_size=options.batch_size,
    )
    result = dataclasses.asdict(changes) | {"index": str(changes.index)}
    counts = [f"{count:,} {name}" for name, count in result.items() if count and name not in ("index", "files")]
    files = f"{changes.files:,} file{'' if changes.files == 1 else 's'}"
    emit(options.json, result, f"{changes.index} holds {files}: {', '.join(counts)}.")
    return 1 if changes.unreadable else 0


def search(options: argparse.Namespace) -> int:
    if bool(options.text) == (options.like is not None):
        raise InputError("Give either a text to look for, or --like FILE.")
    from uniperceiver.search import Searcher

    searcher = Searcher.open(options.index, model=options.model, device=options.device, dtype=options.dtype)
    if options.text:
        hits = searcher.by_text(" ".join(options.text), options.top)
    else:
        hits = searcher.by_example(options.like, options.top)
    for hit in hits:
        place = str(hit.file).replace("\n", "\\n") + (f", page {hit.page}" if hit.page else "")
        row = {"file": str(hit.file), **({"page": hit.page} if hit.page else {}), "score": hit.score}
        emit(options.json, row, f"{hit.score:6.3f}  {place}")
    return 0
