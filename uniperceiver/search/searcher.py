"""Answering queries from an index, by an exact comparison with every vector."""

import logging
import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.inference.predictor import Predictor
from uniperceiver.inputs.images import ImageInput
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.locating import find_folder
from uniperceiver.search.folders import is_inside
from uniperceiver.search.index import DEFAULT_NAME, Index, Origin, common_task

logger = logging.getLogger(__name__)


class _Match(NamedTuple):
    file: Path
    score: float
    """The cosine with the query."""


class Hit(_Match):
    """It unpacks as `file, score`."""

    page: int | None = None
    """From 1, in a file that has several."""


class Hits(list[Hit]):
    missing = 0
    """How many matches were passed over, since their files are no longer in the folder."""


class Searcher:
    """An index and the model that made it, loaded once for any number of queries. Get one from `open`."""

    def __init__(self, predictor: Predictor, index: Index, folder: Path) -> None:
        self.predictor, self.folder, self._index = predictor, folder, index
        self._task, others = index.origin.task, set[str]()
        if self._task is None:  # An index of an earlier release may hold the vectors of two tasks.
            self._task, others = common_task(predictor.model.config, index.names)
        if others:
            logger.warning("Leaving out %d files that other experts embedded. Run `uniperceiver index`.", len(others))
        self._owners, self._starts = torch.repeat_interleave(index.pages), index.pages.cumsum(0) - index.pages
        self._others = torch.tensor([name in others for name in index.names])[self._owners]

    @classmethod
    def open(
        cls,
        index: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        device: str | None = None,
        dtype: str | None = None,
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

    def by_text(self, text: str, top: int = 10) -> Hits:
        """The files and pages that best fit a description, best first."""
        if not text.strip():
            raise InputError("The text to search for is empty.")
        if unknown := _unknown_words(self.predictor.processor.tokenizer, text):
            logger.warning(
                "This model saw %s rarely or never in training, so results may be poor.", ", ".join(map(repr, unknown))
            )
        return self._best(self.predictor.embed(texts=text, media=None if self._task else "image", task=self._task), top)

    def by_example(self, example: ImageInput, top: int = 10) -> Hits:
        """What is most like an image, a clip or any page of a file, best first. An indexed example finds itself too."""
        return self._best(self.predictor.embed(pages_of(example), task=self._task), top)

    def _best(self, queries: Tensor, top: int) -> Hits:
        """By each vector's cosine with the nearest of `queries` [q, F]."""
        if top < 1:
            raise InputError(f"The number of results is {top}, but must be at least 1.")
        hits, scores = Hits(), (queries.float() @ self._index.vectors.T).amax(dim=0)
        order = scores.argsort(descending=True, stable=True)
        for row in order[~self._others[order]].tolist():
            owner = int(self._owners[row])
            file = self.folder / self._index.names[owner]
            # The folder may have changed since it was indexed, and the index may be someone else's work.
            if os.path.isfile(file) and is_inside(file, self.folder):
                hits.append(Hit(file, scores[row].item()))
                hits[-1].page = row - int(self._starts[owner]) + 1 if self._index.pages[owner] > 1 else None
            else:
                hits.missing += 1
            if len(hits) == top:
                break
        if hits.missing:
            logger.warning(
                "Matches that are no longer in the folder: %d. Run `uniperceiver index` again.", hits.missing
            )
        return hits


def _find_model(origin: Origin, file: Path, given: str | os.PathLike[str] | None) -> Path:
    for folder in origin.model.candidates(file) if given is None else [find_folder(given)]:
        if origin.has_files_of(folder) if given is None else origin.is_model(folder):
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


def _unknown_words(tokenizer: TextTokenizer, text: str) -> list[str]:
    """A tokenizer that was trained with its model has a token for each word that was at all common in training.

    That says nothing of a pretrained tokenizer, nor of scripts without spaces, whose "words" are whole phrases.
    """
    if [tokenizer.backend.id_to_token(at) for at in range(3)] != ["<|pad|>", "<|end|>", "<|mask|>"]:
        return []
    words = [tokenizer.decode(tokens).strip() for tokens in tokenizer.encode_words(text) if len(tokens) > 1]
    return [word for word in dict.fromkeys(words) if word.isalpha() and unicodedata.east_asian_width(word[0]) != "W"]
