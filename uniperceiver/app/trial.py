"""The calls of the page on which to try a model. Each brings its own file, so the server keeps none."""

import os
import shutil
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import uvicorn

from uniperceiver.app.server import page_server
from uniperceiver.errors import InputError
from uniperceiver.fields.confidence import DOUBTFUL
from uniperceiver.fields.schema import schema_of_texts
from uniperceiver.fields.values import as_text, leaves
from uniperceiver.inference.abilities import caveat, require_chat
from uniperceiver.inference.predictor import Predictor
from uniperceiver.inference.results import doubts
from uniperceiver.inputs.media_files import is_video
from uniperceiver.inputs.pages import Page, pages_of
from uniperceiver.inputs.stills import thumbnail_url
from uniperceiver.model import BASE
from uniperceiver.printing import printable
from uniperceiver.review.job import typed_names
from uniperceiver.search.searcher import Hits, Searcher

_RESULTS = 12
_KINDS = {
    "Caption": "caption",
    "Classify": "classification",
    "Ask": "vqa",
    "Chat": "vqa",
    "Fields": "fields",
    "Search": "retrieval",
}

Reply = dict[str, Any]


class Trial:
    """`name` is the model's, for the page's heading."""

    def __init__(self, predictor: Predictor, searcher: Searcher | None, name: str, max_upload_mb: int) -> None:
        self.predictor, self.searcher, self.name, self.max_upload_mb = predictor, searcher, name, max_upload_mb
        self.config, self._model_lock = predictor.model.config, threading.Lock()

    def server(self, host: str) -> uvicorn.Server:
        powers = "use the model and see indexed pictures"
        self._server = page_server("trial", self.answer, host, powers, self.max_upload_mb)
        return self._server

    def answer(self, asked: dict[str, Any], content: IO[bytes]) -> Reply:
        if asked["action"] == "state":
            tabs = {title: self._tab(title) for title in _KINDS}
            return {"name": printable(self.name), "megabytes": self.max_upload_mb, "tabs": tabs}
        with TemporaryDirectory(prefix="uniperceiver-upload-") as folder:
            # The client chooses the name, and never the place.
            file = Path(folder, Path(asked["file"]).name) if asked.get("file") else None
            try:
                if file is not None:
                    with file.open("xb") as copy:
                        shutil.copyfileobj(content, copy)
                if asked["action"] == "preview" and file is not None:
                    pages = len(pages_of(file))
                    return _figure(file, None, 1100, file.name + f", page 1 of {pages}" * (pages > 1))
                with self._model_lock:
                    if self._server.should_exit:  # Or Ctrl-C would wait for every call in the queue.
                        raise InputError("The app is stopping.")
                    return self._predict(asked["action"], file, asked["text"], asked["task"] or None, asked["turns"])
            except (InputError, OSError) as error:  # The file's place on the server means nothing to the user.
                raise InputError(str(error).replace(folder + os.sep, "")) from error

    def _tab(self, title: str) -> Reply:
        """Why it is off, or else what its form needs. The page opens on the tab with the highest `rank`."""
        config, kind = self.config, _KINDS[title]
        try:
            if title in ("Chat", "Fields"):
                require_chat(config)
            note = caveat(config, kind)
        except InputError as refusal:
            return {"refusal": str(refusal)}
        if title == "Search" and self.searcher is None:
            return {"refusal": "To search a folder, run `uniperceiver index MODEL FOLDER`, and add `--index FOLDER`."}
        cards = [card for card in config.tasks if card.kind == kind]
        names = dict.fromkeys(card.name for card in config.tasks if card.kind == kind or card.name == BASE)
        return {
            "note": note,
            "rank": max((1 + (card.name != BASE) for card in cards), default=0),
            "tasks": [[x, printable(x) + ": the model as it came, untaught" * (x == BASE)] for x in names],
            "follows": bool(config.chat or any(card.prompt for card in cards)),
            "taught": any(card.labels or card.schema for card in cards),
        }

    def _predict(self, action: str, file: Path | None, text: str, task: str | None, turns: list[str]) -> Reply:
        predictor, searcher = self.predictor, self.searcher
        if action == "chat":
            return self._chat(file, [*turns, text], task)
        if action == "find" and searcher is not None:
            return _hits(searcher.by_text(text, _RESULTS), searcher.folder)
        if file is None:
            raise InputError("Drop in a photo or a clip first.")
        match action:
            case "like" if searcher is not None:
                return _hits(searcher.by_example(file, _RESULTS), searcher.folder)
            case "caption":
                return _sentence(predictor.caption(file, prompt=text.strip() or None, task=task)[0])
            case "answer":
                if not text.strip():
                    raise InputError("Type a question first.")
                return _sentence(predictor.answer(file, text, task=task)[0])
            case "classify":
                return self._classify(file, typed_names(text.splitlines()), task)
            case "extract":
                return self._extract(file, typed_names(text.splitlines()), task)
        raise InputError("This app cannot do that. Reload the page.")

    def _chat(self, file: Path | None, turns: list[str], task: str | None) -> Reply:
        messages: list[dict[str, Any]] = [
            {"role": "assistant" if at % 2 else "user", "content": [{"type": "text", "text": each}]}
            for at, each in enumerate(turns)
        ]
        messages[0]["content"][:0] = [{"type": "image", "image": file}] if file else []
        turns = [*turns, self.predictor.chat(messages, task=task)]
        return {"turns": turns, "shown": list(map(printable, turns)), "notes": doubts(turns[-1])}

    def _classify(self, file: Path, labels: tuple[str, ...], task: str | None) -> Reply:
        if not labels and not self.config.card("classification", name=task).labels:
            raise InputError("This model stores no class names, so type some labels.")
        if len(labels) == 1:
            raise InputError(
                "That is one label, which would score 100% for any picture. Type two or more, each on a line of its "
                "own. Commas do not separate them."
            )
        (scores,) = self.predictor.classify(file, labels or None, task=task)
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return {"scores": [[printable(label), scores[label]] for label in ranked], "notes": doubts(scores)}

    def _extract(self, file: Path, names: tuple[str, ...], task: str | None) -> Reply:
        if not names and not any(card.schema and task in (None, card.name) for card in self.config.tasks):
            raise InputError("This model has been taught no fields, so type their names.")
        (found,) = self.predictor.extract(file, schema_of_texts(names) if names else None, task=task)
        rows = [
            [printable(at[1:]), printable(as_text(x)), found.confidence[at]] for at, x in leaves(found.fields).items()
        ]
        return {"rows": rows, "doubtful": DOUBTFUL, "notes": doubts(found)}


def _sentence(text: str) -> Reply:
    return {"text": printable(text), "notes": doubts(text)}


def _hits(found: Hits, folder: Path) -> Reply:
    figures, notes = [], [f"In {printable(str(folder.resolve()))}"]
    for hit in found:
        caption = f"{hit.score:.3f} {hit.file.relative_to(folder).as_posix()}" + " (clip)" * is_video(hit.file)
        try:
            figures.append(_figure(hit.file, hit.page, 320, caption + f", page {hit.page}" * bool(hit.page)))
        except InputError:
            figures.append({"alt": "This file can no longer be read.", "caption": printable(caption)})
    if found.missing:
        notes.append(f"Matches that are no longer in the folder: {found.missing:,}. Run `uniperceiver index` again.")
    return {"figures": figures, "notes": notes}


def _figure(file: Path, page: int | None, side: int, caption: str) -> Reply:
    """With a small copy of the picture, and never the file itself."""
    url = thumbnail_url(Page(file, page) if page else file, side)
    return {"url": url, "alt": printable(file.name), "caption": printable(caption)}
