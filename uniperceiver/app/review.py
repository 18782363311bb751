"""The review page's files and calls. Each call takes and gives a JSON object."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from uniperceiver.app.guard import MEGABYTE, Routes, guarded_server
from uniperceiver.errors import InputError, reason_of
from uniperceiver.fields.schema import blank_of
from uniperceiver.inputs.pages import pages_of
from uniperceiver.inputs.stills import thumbnail_url
from uniperceiver.printing import printable
from uniperceiver.review.job import KEYS, Job
from uniperceiver.review.session import AlreadyLabelled, Review

_FILES = {"/": "review.html", "/review.css": "review.css", "/review.js": "review.js"}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_ROUTES = Routes(tuple(_FILES), {"/call": MEGABYTE}, "default-src 'self'; img-src data:")
_SIDE = 3000
"""Of a page as it is shown. That keeps an A4 scan's small print."""

logger = logging.getLogger(__name__)


@contextmanager
def build_server(host: str, review: Review) -> Iterator[uvicorn.Server]:
    """A server that is ready to run on a socket at `host`. Until it is left, the model reads ahead."""

    def file(request: Request) -> Response:
        name = _FILES[request.scope["path"]]
        return Response((files(__package__) / name).read_bytes(), media_type=_TYPES[name.partition(".")[2]])

    async def call(request: Request) -> Response:
        try:
            status, reply = 200, await run_in_threadpool(_answer, review, await request.json())
        except (InputError, OSError) as error:
            status, reply = 409 if isinstance(error, AlreadyLabelled) else 400, {"error": printable(str(error))}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            status, reply = 400, {"error": f"The call was not understood ({reason_of(error)}). Reload the page."}
        return Response(json.dumps(reply), status, media_type="application/json")

    def work() -> None:
        while not done.is_set():
            try:
                pause = 0.0 if review.work() else 0.25
            except (InputError, OSError) as error:  # The labels may be mended, or the disk cleared, meanwhile.
                review.problem, pause = str(error), 2
            done.wait(pause)

    app = Starlette(routes=[*(Route(path, file) for path in _FILES), Route("/call", call, methods=["POST"])])
    done, worker = threading.Event(), threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        yield guarded_server(app, _ROUTES, host, "see the pictures, change the labels and start training")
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
    found = review.queue.suggestions.get(name)
    return {
        "name": name,
        "title": printable(name),
        "pages": len(pages_of(review.file(name))),
        "suggestion": found and found._asdict(),
        "undone": undone,
    }
