"""Lets through to Gradio only the requests that the page itself makes.

Left alone, Gradio serves files from its caches, fetches addresses on a client's behalf, and answers to any host name.
"""

import json

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from uniperceiver.listening import why_foreign

_MEGABYTE = 1 << 20
_FORM_BYTES = 4096
"""Room for the name and headers around an uploaded file."""
_UPLOAD, _CALL = "/gradio_api/upload", "/gradio_api/queue/join"
_PAGES = ("/", "/config", "/theme.css", "/favicon.ico", "/gradio_api/info", "/gradio_api/app_id")
_STREAMS = ("/gradio_api/queue/data", "/gradio_api/upload_progress")
_PREFIXES = ("/assets/", "/static/", "/svelte/", "/gradio_api/heartbeat/")
# The browser may load nothing from anywhere else. Gradio's own scripts need the two exceptions.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"


class Guard:
    """ASGI middleware. With `local`, a request must also be addressed to this machine by a loopback name."""

    def __init__(self, app: ASGIApp, max_upload_mb: int, local: bool) -> None:
        self.app, self.max_upload_mb, self.local = app, max_upload_mb, local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        refusal, taken = self._refusal(request), []
        if refusal is None and scope["path"] == _CALL:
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
                MutableHeaders(scope=message).append("Content-Security-Policy", _POLICY)
            await send(message)

        return await self.app(scope, replay, send_with_policy)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        path, headers = request.scope["path"], request.headers
        if reason := why_foreign(headers, local=self.local):
            return 403, reason
        if request.method in ("GET", "HEAD") and (path in _PAGES + _STREAMS or path.startswith(_PREFIXES)):
            return None
        if request.method != "POST" or path not in (_UPLOAD, _CALL):
            return 404, "Not found."
        if not headers.get("content-length", "").isdecimal() or "transfer-encoding" in headers:
            return 411, "The request must state its length."
        length = int(headers["content-length"])
        # Gradio's own limit is not used: it allows any number of files, and its message shows their names as markup.
        if path == _UPLOAD and length > self.max_upload_mb * _MEGABYTE + _FORM_BYTES:
            return 413, f"The file is over {self.max_upload_mb} MB. Use a smaller one, or raise --max-upload."
        return (413, "The text is too long.") if path == _CALL and length > _MEGABYTE else None


def _is_plain(body: bytes) -> bool:
    """Whether a call is JSON with no `path` in it. Gradio takes any object that has one for a file, and fetches it."""
    keys: set[str] = set()
    try:
        json.loads(body, object_hook=keys.update)
    except (ValueError, RecursionError):
        return False
    return "path" not in keys
