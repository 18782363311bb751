"""The first thing that a request meets: who may ask, how many at once, and for how long."""

import asyncio
import logging
import secrets
import threading
import time
import traceback
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from uniperceiver.errors import InputError
from uniperceiver.listening import MEGABYTE, Refusal, check_request
from uniperceiver.serve.limits import MAX_CHARACTERS, Limits

_PATIENCE = 60
"""Seconds for a client to send its body, and to take each piece of a reply."""
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

logger = logging.getLogger(__name__)


def error_response(error: Exception) -> JSONResponse:
    """OpenAI's error object."""
    if not isinstance(error, InputError):
        # Its message may quote the request, so only its class and its place are logged.
        place = "".join(traceback.format_tb(error.__traceback__))
        logger.error("A request failed with %s:\n%s", type(error).__name__, place)
        error = Refusal(500, f"The server failed with {type(error).__name__}. Its log says where.")
    refusal = error if isinstance(error, Refusal) else Refusal(400, str(error))
    described = {"message": str(refusal), "param": refusal.param, "code": refusal.code}
    described = {key: text and text[:1000].encode(errors="replace").decode() for key, text in described.items()}
    described["type"] = _TYPES.get(refusal.status, "invalid_request_error")
    return JSONResponse({"error": described}, refusal.status, _HEADERS.get(refusal.status))


class Metrics:
    """What /metrics tells Prometheus."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.seconds = Histogram(
            "uniperceiver_request_seconds", "From arrival to end.", ["route", "status"], registry=own, buckets=_SECONDS
        )
        self.accepted = Gauge("uniperceiver_requests_accepted", "Requests that wait or run.", registry=own)
        self.running = Gauge("uniperceiver_replies_running", "Replies in the batch.", registry=own)
        self.tokens = Counter("uniperceiver_tokens", "Of prompts and of replies.", ["task", "kind"], registry=own)


class Guard:
    """ASGI middleware. It cancels the handler of a client that hangs up, and sets `request.state.ended` in any case."""

    def __init__(self, app: ASGIApp, limits: Limits, metrics: Metrics, key: str | None, local: bool) -> None:
        self.app, self.limits, self.metrics, self.key, self.local = app, limits, metrics, key, local
        self._accepted = 0
        metrics.accepted.set_function(lambda: self._accepted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, status = Request(scope, receive), time.monotonic(), 499  # nginx's number for a hang-up.

        async def send_in_time(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            async with asyncio.timeout(_PATIENCE):
                await send(message)

        with suppress(ClientDisconnect, TimeoutError):
            try:
                self._check(request)
                await self._run(request, send_in_time)
            except Refusal as refusal:
                await error_response(refusal)(scope, receive, send_in_time)
        route = getattr(scope.get("route"), "path", "")  # Never the client's own words.
        self.metrics.seconds.labels(route, status).observe(time.monotonic() - began)

    def _check(self, request: Request) -> None:
        too_long = f"A POST may have {self.limits.body} MB, and other requests no body. See --max-body."
        most = self.limits.body * MEGABYTE * (request.method == "POST")
        check_request(request.headers, most, too_long, local=self.local)
        if self.key is not None and request.scope["path"] != "/health":
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode(), self.key.encode()):
                raise Refusal(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        if request.method == "POST" and self._accepted >= self.limits.requests:
            raise Refusal(429, f"{self._accepted} requests are under way. Try again soon.", code="rate_limit_exceeded")

    async def _run(self, request: Request, send: Send) -> None:
        body: asyncio.Queue[Message] = asyncio.Queue()
        request.state.ended = threading.Event()
        self._accepted += request.method == "POST"
        try:
            async with asyncio.timeout(_PATIENCE):
                content = await request.body()
            # Parsed, a list or an object takes twenty times its bytes.
            if sum(map(content.count, b",[{")) > MAX_CHARACTERS:
                raise Refusal(413, f"The body has over {MAX_CHARACTERS:,} commas and brackets.")
            body.put_nowait({"type": "http.request", "body": content})
            handler = asyncio.ensure_future(self.app(request.scope, body.get, send))
            hang_up = asyncio.ensure_future(request.receive())
            hang_up.add_done_callback(lambda _: handler.cancel())
            await asyncio.wait([handler])
            hang_up.cancel()
            if not handler.cancelled():
                handler.exception()  # The app has answered and logged it. uvicorn would log its message too.
        finally:
            request.state.ended.set()
            self._accepted -= request.method == "POST"
