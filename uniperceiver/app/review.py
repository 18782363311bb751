"""The calls of the review page."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from uniperceiver.app.server import page_server
from uniperceiver.errors import InputError
from uniperceiver.fields.schema import blank_of
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.stills import thumbnail_url
from uniperceiver.printing import printable
from uniperceiver.review.job import KEYS, Job
from uniperceiver.review.session import Review

_SIDE = 3000
"""Of a page as it is shown. That keeps an A4 scan's small print."""


@contextmanager
def build_server(host: str, review: Review) -> Iterator[uvicorn.Server]:
    """A server that is ready to run on a socket at `host`. Until it is left, the model reads ahead."""

    def work() -> None:
        while not done.is_set():
            try:
                pause = 0.0 if review.work() else 0.25
            except (InputError, OSError) as error:  # The labels may be mended, or the disk cleared, meanwhile.
                review.problem, pause = str(error), 2
            done.wait(pause)

    powers = "see the pictures, change the labels and start training"
    done, worker = threading.Event(), threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        yield page_server("review", lambda asked, _: _answer(review, asked), host, powers)
    finally:
        done.set()
        worker.join()


def _answer(review: Review, asked: dict[str, Any]) -> dict[str, Any]:
    action, tab, name = asked["action"], str(asked["tab"]), asked.get("name")
    if action == "page":
        return {"url": thumbnail_url(pages_of(review.file(asked["name"]))[asked["page"]], _SIDE)}
    with review.lock:
        undone = None
        match action:
            case "hint":
                return {"hint": review.hint(asked["pointer"], asked["text"])}
            case "leave":
                review.release(tab)
                return {}
            case "begin":
                review.begin(Job.typed(asked["kind"], asked["text"].splitlines()))
            case "accept":
                review.accept(asked["name"], asked["value"], asked["suggested"], asked["by"], again=asked["again"])
                name = None
            case "skip":
                review.skip(asked["name"])
                name = None
            case "undo":
                name, undone = review.undo(asked["which"])
            case "unskip":
                review.unskip_all()
            case "train":
                review.train()
            case "stop":
                review.stop()
        if review.suggester is None:
            return {"job": None}
        return {"job": _job(review), "picture": _picture(review, tab, name, undone), "status": review.status()}


def _job(review: Review) -> dict[str, Any]:
    job, schema = review.job, json.loads(review.job.schema or "{}")
    blank = blank_of(schema, schema) if schema else None
    return {"key": KEYS[job.kind], "question": job.question, "classes": review.classes(), "blank": blank}


def _picture(review: Review, tab: str, name: str | None, undone: list[Any] | None) -> dict[str, Any] | None:
    """A tab keeps the picture that it shows, whatever happens in another."""
    if name not in review.files or name in review.unreadable:
        name = review.take(tab)
    if name is None:
        return None
    review.hold(tab, name)
    found = review.suggestions.get(name)
    return {
        "name": name,
        "title": printable(name),
        "pages": len(pages_of(review.file(name))),
        "suggestion": found and found._asdict(),
        "undone": undone,
    }
