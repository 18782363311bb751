"""Answering queries from an index, by an exact comparison with every vector."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.inference.predictor import Predictor
from uniperceiver.inputs.images import ImageInput
from uniperceiver.inputs.media_files import is_video
from uniperceiver.loading.locating import find_folder
from uniperceiver.moe.matmul import linear
from uniperceiver.search.folders import is_inside
from uniperceiver.search.index import DEFAULT_NAME, Index, Origin, fingerprint
from uniperceiver.search.words import unknown_words

logger = logging.getLogger(__name__)


class Hit(NamedTuple):
    file: Path
    score: float
    """The cosine with the query."""


class Searcher:
    """An index and the model that made it, loaded once for any number of queries. Get one from `open`."""

    def __init__(self, predictor: Predictor, index: Index, folder: Path) -> None:
        self.predictor, self.folder, self._index = predictor, folder, index
        config, task = predictor.model.config, index.origin.task
        for_images, for_clips = (config.cards("retrieval", media, task)[0] for media in ("image", "video"))
        # Where clips have a task of their own, a text must be encoded by that task to be compared with them.
        self._clip_task = for_clips.name if for_clips.name != for_images.name else None
        self._clips = torch.tensor([self._clip_task is not None and is_video(name) for name in index.names])

    @classmethod
    def open(
        cls,
        index: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        device: str | None = None,
        dtype: str = "float32",
    ) -> "Searcher":
        """`index` is an indexed folder or an index file. `model` is needed only if the one that made it has moved."""
        path = Path(index).expanduser()
        file = path / DEFAULT_NAME if path.is_dir() else path
        if not file.is_file():
            problem = "has no index" if path.is_dir() else "is neither an indexed folder nor an index"
            raise InputError(f"{path} {problem}. Make one with: uniperceiver index MODEL FOLDER")
        stored = Index.read(file)
        if not stored.names:
            raise InputError(f"{file} holds no files yet. Run `uniperceiver index` again.")
        folders = [file.parent] if file.name == DEFAULT_NAME else stored.origin.folder.candidates(file)
        if not folders:
            raise InputError(
                f"The folder of {file} is no longer at {stored.origin.folder.path}. "
                f"Give its new place: uniperceiver index MODEL FOLDER --out {file}"
            )
        predictor = Predictor.from_pretrained(_find_model(stored.origin, file, model), device=device, dtype=dtype)
        return cls(predictor, stored, folders[0])

    def __len__(self) -> int:
        return len(self._index.names)

    def by_text(self, text: str, top: int = 10) -> list[Hit]:
        """The files that best fit a description, best first."""
        if not text.strip():
            raise InputError("The text to search for is empty.")
        if unknown := unknown_words(self.predictor.processor.tokenizer, text):
            logger.warning(
                "This model saw %s rarely or never in training, so results may be poor.", ", ".join(map(repr, unknown))
            )
        scores = self._cosines(self.predictor.embed(texts=text, media="image", task=self._index.origin.task))
        if self._clips.any():
            scores = self._cosines(self.predictor.embed(texts=text, task=self._clip_task)).where(self._clips, scores)
        return self._best(scores, top)

    def by_example(self, example: ImageInput, top: int = 10) -> list[Hit]:
        """The files that are most like an image or a clip, best first. An indexed example finds itself too."""
        return self._best(self._cosines(self.predictor.embed([example], task=self._index.origin.task)), top)

    def _cosines(self, query: Tensor) -> Tensor:
        """[n] for a query [1, F]."""
        with torch.no_grad():
            return linear(query.float(), self._index.vectors)[0]

    def _best(self, scores: Tensor, top: int) -> list[Hit]:
        if top < 1:
            raise InputError(f"The number of results is {top}, but must be at least 1.")
        hits: list[Hit] = []
        missing = 0
        for row in _ranked(scores, top):
            file = self.folder / self._index.names[row]
            # The folder may have changed since it was indexed, and the index may be someone else's work.
            if os.path.isfile(file) and is_inside(file, self.folder):
                hits.append(Hit(file, scores[row].item()))
            else:
                missing += 1
            if len(hits) == top:
                break
        if missing:
            logger.warning("Matches that are no longer in the folder: %d. Run `uniperceiver index` again.", missing)
        return hits


def _ranked(scores: Tensor, first: int) -> Iterator[int]:
    """All rows, best first and ties in order. Those after the `first` are sorted only if they are asked for."""
    leading = scores >= scores.topk(min(first, len(scores))).values[-1:]
    for chosen in (leading, ~leading):
        rows = chosen.nonzero()[:, 0]
        yield from rows[scores[rows].argsort(descending=True, stable=True)].tolist()


def _find_model(origin: Origin, file: Path, given: str | os.PathLike[str] | None) -> Path:
    for folder in origin.model.candidates(file) if given is None else [find_folder(given)]:
        if fingerprint(folder) == origin.fingerprint:
            return folder
    if given is None and origin.source is not None:
        return _find_model(origin, file, origin.source)
    rebuild = "index the folder again with --rebuild"
    if given is not None:
        raise InputError(
            f"{file} was not made by {given}, but by the model that was at {origin.model.path}. Use that, or {rebuild}."
        )
    raise InputError(
        f"The model that made {file} was at {origin.model.path}, and has moved or changed. "
        f"Give its new place with --model, or {rebuild}."
    )
