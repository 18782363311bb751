"""Lets through only the requests that a page itself makes.

Left alone, Gradio serves files from its caches, fetches addresses on a client's behalf, and answers to any host name.
"""

import json
import logging
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from uniperceiver.listening import is_loopback, why_foreign

MEGABYTE = 1 << 20

logger = logging.getLogger(__name__)


class Routes(NamedTuple):
    get: tuple[str, ...]
    """Patterns of paths."""
    post: Mapping[str, int]
    """By path, the most bytes of a body."""
    policy: str
    """What the browser may load, as a Content-Security-Policy."""
    plain: tuple[str, ...] = ()
    """The paths whose bodies may name no file."""


def guarded_server(app: ASGIApp, routes: Routes, host: str, powers: str) -> uvicorn.Server:
    """For a socket at `host`. `powers` says what a visitor can do."""
    if not is_loopback(host):
        logger.warning("There is no login: whoever can reach this port can %s.", powers)
    guarded = Guard(app, routes, local=is_loopback(host))
    return uvicorn.Server(uvicorn.Config(guarded, log_level="warning", ws="none", timeout_graceful_shutdown=2))


class Guard:
    """ASGI middleware. With `local`, a request must also be addressed to this machine by a loopback name."""

    def __init__(self, app: ASGIApp, routes: Routes, local: bool) -> None:
        self.app, self.routes, self.local = app, routes, local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        refusal, taken = self._refusal(request), []
        if refusal is None and scope["path"] in self.routes.plain:
            try:
                taken.append(await request.body())
            except ClientDisconnect:
                return None
            if not _is_plain(taken[0]):
                refusal = 403, "Only uploaded files can be used."
        if refusal is not None:
            return await PlainTextResponse(refusal[1], refusal[0])(scope, receive, send)

        async def replay() -> Message:
            return {"type": "http.request", "body": taken.pop()} if taken else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = f"{self.routes.policy}; frame-ancestors 'none'"
                MutableHeaders(scope=message).append("Content-Security-Policy", policy)
            await send(message)

        return await self.app(scope, replay, send_with_policy)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        path, headers = request.scope["path"], request.headers
        if reason := why_foreign(headers, local=self.local):
            return 403, reason
        if request.method in ("GET", "HEAD") and any(fnmatchcase(path, each) for each in self.routes.get):
            return None
        if request.method != "POST" or path not in self.routes.post:
            return 404, "Not found."
        if not headers.get("content-length", "").isdecimal() or "transfer-encoding" in headers:
            return 411, "The request must state its length."
        return (413, "The request is too large.") if int(headers["content-length"]) > self.routes.post[path] else None


def _is_plain(body: bytes) -> bool:
    """Whether a call is JSON with no `path` in it. Gradio takes any object that has one for a file, and fetches it."""
    keys: set[str] = set()
    try:
        json.loads(body, object_hook=keys.update)
    except (ValueError, RecursionError):
        return False
    return "path" not in keys
