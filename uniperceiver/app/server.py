"""Serving a page: its own files, and its calls. A call is a line of JSON, which a file's bytes may follow."""

import json
import logging
from collections.abc import Callable
from importlib.resources import files
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from uniperceiver.errors import InputError, reason_of
from uniperceiver.listening import MEGABYTE, Refusal, check_request, is_loopback
from uniperceiver.printing import printable

Answer = Callable[[dict[str, Any], IO[bytes]], dict[str, Any]]
"""From a call and the bytes that follow it to the reply."""

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
_TOO_LARGE = "The request is too large."


def page_server(page: str, answer: Answer, host: str, powers: str, upload_mb: int = 0) -> uvicorn.Server:
    """For `page`.html and its script, on a socket at `host`. `powers` says what a visitor can do."""
    if not (local := is_loopback(host)):
        logging.getLogger(__name__).warning("There is no login: whoever can reach this port can %s.", powers)
    served = {"/": f"{page}.html"} | {f"/{name}": name for name in (f"{page}.js", "page.js", "page.css")}

    async def call(request: Request) -> dict[str, Any]:
        with SpooledTemporaryFile(MEGABYTE) as body:
            async for chunk in request.stream():
                body.write(chunk)
            length = body.tell()
            body.seek(0)
            if len(line := body.readline(MEGABYTE + 1)) > MEGABYTE or length - len(line) > upload_mb * MEGABYTE:
                raise Refusal(413, _TOO_LARGE)
            return await run_in_threadpool(answer, json.loads(line), body)

    async def respond(request: Request) -> Response:
        try:
            check_request(request.headers, (upload_mb + 1) * MEGABYTE, _TOO_LARGE, local=local)
            if name := served.get(request.scope["path"]):
                return Response((files(__package__) / name).read_bytes(), 200, _HEADERS, _TYPES[name.split(".")[1]])
            if (request.method, request.scope["path"]) != ("POST", "/call"):
                raise Refusal(404, "Not found.")
            status, reply = 200, await call(request)
        except (InputError, OSError, ClientDisconnect) as error:
            status, reply = getattr(error, "status", 400), {"error": printable(str(error))}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            status, reply = 400, {"error": f"The call was not understood ({reason_of(error)}). Reload the page."}
        return Response(json.dumps(reply), status, _HEADERS, "application/json")

    app = Starlette(routes=[Route("/{path:path}", respond, methods=["GET", "POST"])])
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2))
