"""`uniperceiver index` and `search`."""

import argparse
import dataclasses

from uniperceiver.cli.output import emit
from uniperceiver.errors import InputError
from uniperceiver.search import Searcher, update_index


def index(options: argparse.Namespace) -> int:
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


def search(options: argparse.Namespace) -> None:
    if bool(options.text) == (options.like is not None):
        raise InputError("Give either a text to look for, or --like FILE.")
    searcher = Searcher.open(options.index, model=options.model, device=options.device, dtype=options.dtype)
    if options.text:
        hits = searcher.by_text(" ".join(options.text), options.top)
    else:
        hits = searcher.by_example(options.like, options.top)
    for hit in hits:
        place = str(hit.file).replace("\n", "\\n") + (f", page {hit.page}" if hit.page else "")
        row = {"file": str(hit.file), **({"page": hit.page} if hit.page else {}), "score": hit.score}
        emit(options.json, row, f"{hit.score:6.3f}  {place}")
