"""Bringing an index up to date with its folder."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uniperceiver.errors import InputError, UnreadableInputs
from uniperceiver.inference.predictor import Predictor
from uniperceiver.inputs.pages import pages_of
from uniperceiver.loading.locating import find_folder
from uniperceiver.loading.storage import Reference
from uniperceiver.progress import track
from uniperceiver.search.folders import identify, list_media, stamp_of
from uniperceiver.search.index import DEFAULT_NAME, Entry, Index, Origin, Place, common_task, fingerprint

SAVE_SECONDS = 60
"""A run that is killed loses at most this much work, and the batch in hand."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    """What an update did, in numbers of files."""

    index: Path
    files: int
    """Now in the index."""
    embedded: int
    reused: int
    """Renamed, copied or touched: their content was known."""
    unchanged: int
    removed: int
    """Names that are no longer in the folder."""
    unreadable: int
    """Files and subfolders that were reported and passed over."""


def update_index(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    rebuild: bool = False,
    task: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int = 16,
) -> Changes:
    """Embed the images and clips in `folder` that its index lacks. The index is `out`, or a hidden file in the folder.

    An index that another model or task made is replaced only with `rebuild`. Without `task`, it keeps the one it has.
    """
    root = Path(folder).expanduser()
    file = root / DEFAULT_NAME if out is None else Path(out).expanduser()
    names, closed = list_media(root)
    if not names:  # Perhaps a drive that is not mounted, whose index must stay.
        raise InputError(f"{root} holds no images or videos (.jpg, .png, .mp4 and so on): check the folder.")
    if file.is_dir():
        raise InputError(f"{file} is a folder, but an index is one file. Name one, such as {file / 'photos.index'}.")
    model_folder = find_folder(model)
    made_by = fingerprint(model_folder)
    # Read even for a rebuild, so that nothing but an index is ever overwritten.
    earlier = Index.read(file) if file.exists() else None
    entries: dict[str, Entry] = {}
    if earlier is not None and not rebuild:
        _require_same(earlier.origin, model_folder, task, file)
        entries, task = earlier.entries(), earlier.origin.task
    predictor = Predictor.from_pretrained(model_folder, device=device, dtype=dtype, batch_size=batch_size)
    if not entries:  # An unknown task, or a choice between several, is refused before anything is written.
        predictor.model.config.card("retrieval", name=task)
    if task is None:
        task, others = common_task(predictor.model.config, list(entries) or names)
        entries = {name: entry for name, entry in entries.items() if name not in others}
    source = Reference.of(model_folder)
    origin = Origin(Place.of(root, file), Place.of(model_folder, file), made_by, task, source.name if source else None)
    waiting = [name for name in names if name not in entries or entries[name].stamp != stamp_of(root / name)]

    def save() -> None:
        try:
            Index.of(origin, entries).write(file)
        except OSError as error:
            raise InputError(f"The index {file} cannot be written ({error}). Keep it elsewhere: --out FILE.") from error

    counts: Counter[str] = Counter()
    if waiting:
        # A folded or exported model may lack the weights for search, and must not cost the index that it would replace.
        predictor.match(np.zeros((8, 8, 3), np.uint8), ["a"], task=task)
        save()  # A read-only folder is better found out now than after the work.
    saved = time.monotonic()
    try:
        outcomes = _refresh(predictor, task, root, waiting, entries)
        for outcome in track(outcomes, "Indexing", len(waiting)):
            counts[outcome] += 1
            if time.monotonic() - saved >= SAVE_SECONDS:
                save()
                saved = time.monotonic()
    except BaseException:
        save()
        logger.info("The work so far is saved. Run the same command to carry on.")
        raise
    # Vanished names go last: until here, one of them could still turn up under a new name.
    gone = [name for name in entries.keys() - names if not name.startswith(tuple(closed))]
    for name in gone:
        del entries[name]
    if waiting or gone or earlier is None or earlier.origin != origin:
        save()
    unchanged, unreadable = len(names) - len(waiting), counts["unreadable"] + len(closed)
    return Changes(file, len(entries), counts["embedded"], counts["reused"], unchanged, len(gone), unreadable)


def _require_same(origin: Origin, model_folder: Path, task: str | None, file: Path) -> None:
    if not origin.is_model(model_folder):
        maker = f"by another model, which was at {origin.model.path}"
    elif task not in (None, origin.task):
        maker = f"with --as {origin.task}" if origin.task else "without --as"
    else:
        return
    raise InputError(f"{file} was made {maker}. Add --rebuild to replace it, or --out FILE to keep both.")


def _refresh(
    predictor: Predictor, task: str | None, root: Path, names: Sequence[str], entries: dict[str, Entry]
) -> Iterator[str]:
    """Renew `entries` for these names, and yield what became of each: `embedded`, `reused` or `unreadable`."""
    known = {entry.digest: entry.vectors for entry in entries.values()}

    def give_up(name: str, error: InputError) -> str:
        logger.error("%s", error)
        entries.pop(name, None)
        return "unreadable"

    for start in range(0, len(names), predictor.batch_size):
        new = {}
        for name in names[start : start + predictor.batch_size]:
            try:
                stamp, digest = identify(root / name)
            except InputError as error:
                yield give_up(name, error)
                continue
            if digest in known:
                entries[name] = Entry(stamp, digest, known[digest])
                yield "reused"
            else:
                new[name] = stamp, digest
        results = _embed(predictor, [root / name for name in new], task)
        for (name, (stamp, digest)), vectors in zip(new.items(), results, strict=True):
            if isinstance(vectors, InputError):
                yield give_up(name, vectors)
            else:
                entries[name], known[digest] = Entry(stamp, digest, vectors), vectors
                yield "embedded"


def _embed(predictor: Predictor, files: list[Path], task: str | None) -> Iterator[np.ndarray | InputError]:
    """For each file, its vectors [pages, F], or the error of the first page that cannot be read."""
    by_file = [pages_of(file) for file in files]
    try:
        rows = iter(predictor.embed([page for pages in by_file for page in pages], task=task))
    except UnreadableInputs as error:
        rows = iter(error.results)
    for file, pages in zip(files, by_file, strict=True):
        own = [next(rows) for _ in pages]
        errors = [row for row in own if isinstance(row, InputError)]
        if not errors and not all(row.isfinite().all() for row in own):
            raise InputError(f"The model's features for {file} are not finite. Use --dtype float32, or another model.")
        yield errors[0] if errors else np.stack([row.float().numpy() for row in own])
