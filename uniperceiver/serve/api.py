"""The routes, and their replies in the shapes of the `openai` package."""

import asyncio
import base64
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from uniperceiver import __version__
from uniperceiver.errors import InputError
from uniperceiver.listening import Refusal
from uniperceiver.serve.completion import Piece
from uniperceiver.serve.engine import Engine
from uniperceiver.serve.guard import Guard, Metrics, error_response
from uniperceiver.serve.page import reference_page
from uniperceiver.serve.protocol import ChatRequest, ClassifyRequest, EmbeddingRequest
from uniperceiver.serve.service import Service

_READ_AHEAD = 2
"""Requests whose pictures are decoded before the model has read them. The others wait as the bytes that they sent."""


@contextmanager
def build_server(service: Service, key: str | None, *, local: bool) -> Iterator[uvicorn.Server]:
    """A server that is ready to run on a socket. With `local`, that is a loopback one."""
    predictor, metrics = service.predictor, Metrics()
    with Engine(predictor.model, predictor.batch_size) as engine, ThreadPoolExecutor(_READ_AHEAD) as readers:
        metrics.running.set_function(lambda: len(engine.running))
        app = Guard(_build_app(Routes(service, engine, readers, metrics)), service.limits, metrics, key, local)
        yield uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none", lifespan="off"))


class Routes:
    """The docstrings are those of the OpenAPI page."""

    def __init__(self, service: Service, engine: Engine, readers: ThreadPoolExecutor, metrics: Metrics) -> None:
        self._service, self._engine, self._readers, self._metrics = service, engine, readers, metrics
        self._reading, self._created = asyncio.Semaphore(_READ_AHEAD), int(time.time())

    async def chat(self, body: ChatRequest, request: Request) -> Response:
        """A task's reply to a conversation. A picture that comes alone gets the task's own prompt and schema."""
        if self._service.generates(body):
            async with self._reading:
                completion = await asyncio.wrap_future(self._readers.submit(self._service.completion, body))
                pieces = await completion.start(self._engine, request.state.ended)
        else:
            pieces = _alone(await self._engine.call(self._service.choice, body))
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.model}
        if body.stream:
            events = self._events(body, head | {"object": "chat.completion.chunk"}, pieces)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, media_type="text/event-stream", headers=headers)
        whole = [piece async for piece in pieces]
        message = {"role": "assistant", "content": "".join(piece.text for piece in whole), "refusal": None}
        logprobs = [entry for piece in whole for entry in piece.logprobs]
        choice = _choice(body, logprobs, whole[-1].finish_reason) | {"message": message}
        rest = {"object": "chat.completion", "choices": [choice], "usage": self._usage(body.model, whole[-1])}
        return JSONResponse(head | rest | whole[-1].extras)

    async def embeddings(self, body: EmbeddingRequest) -> Response:
        """A unit vector for each text or picture."""
        vectors, tokens = await self._engine.call(self._service.embeddings, body)
        arrays = (each.float().numpy().astype("<f4") for each in vectors)
        is_base64 = body.encoding_format == "base64"
        encoded = [base64.b64encode(each.tobytes()).decode() if is_base64 else each.tolist() for each in arrays]
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "model": body.model, "data": data, "usage": usage})

    async def classify(self, body: ClassifyRequest) -> Response:
        """For each input, the likeliest `label` and the `scores` of all."""
        rows = await self._engine.call(self._service.classes, body)
        data = [{"index": index} | row for index, row in enumerate(rows)]
        return JSONResponse({"object": "list", "model": body.model, "data": data})

    async def models(self) -> dict[str, Any]:
        """The tasks."""
        return {"object": "list", "data": [await self.model(name) for name in self._service.names]}

    async def model(self, name: str) -> dict[str, Any]:
        """One task."""
        self._service.checked(name)
        return {"id": name, "object": "model", "created": self._created, "owned_by": "uniperceiver"}

    async def health(self) -> dict[str, str]:
        """Whether the model can answer. It needs no key."""
        if not self._engine.is_alive():
            raise Refusal(500, "The model's thread has stopped.")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        """Counts and times, for Prometheus."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _events(
        self, body: ChatRequest, head: dict[str, Any], pieces: AsyncIterator[Piece]
    ) -> AsyncIterator[str]:
        wants_usage = body.stream_options.include_usage
        head = head | ({"usage": None} if wants_usage else {})
        yield _event(head | {"choices": [_choice(body, [], None) | {"delta": {"role": "assistant", "content": ""}}]})
        try:
            async for piece in pieces:
                choice = _choice(body, piece.logprobs, piece.finish_reason) | {"delta": {"content": piece.text}}
                yield _event(head | {"choices": [choice]} | piece.extras)
        except Exception as error:  # The status has been sent, so the client looks for an error among the events.
            yield f"data: {bytes(error_response(error).body).decode()}\n\n"
            return
        usage = self._usage(body.model, piece)
        if wants_usage:
            yield _event(head | {"choices": [], "usage": usage})
        yield "data: [DONE]\n\n"

    def _usage(self, task: str, last: Piece) -> dict[str, int]:
        counts = {"prompt": last.prompt_tokens, "completion": last.tokens}
        for kind, count in counts.items():
            self._metrics.tokens.labels(task, kind).inc(count)
        return {f"{kind}_tokens": count for kind, count in counts.items()} | {"total_tokens": sum(counts.values())}


def _build_app(routes: Routes) -> FastAPI:
    # FastAPI's own pages load scripts from other sites, and its telemetry would log what clients send.
    app = FastAPI(title="uniperceiver", version=__version__, docs_url=None, redoc_url=None, telemetry={"logs": False})
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/embeddings")(routes.embeddings)
    app.post("/v1/classify")(routes.classify)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/docs", include_in_schema=False)(lambda: HTMLResponse(reference_page(app.openapi())))
    for kind in (InputError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)
    return app


async def _handle(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail)
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        name = "" if first["type"] == "json_invalid" else ".".join(map(str, first["loc"][1:]))
        reason = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        message = f"{name}: {reason}." if name else "Send a JSON object, as Content-Type application/json."
        code = "unsupported_parameter" if first["type"] == "extra_forbidden" else None
        error = Refusal(400, message, param=name or None, code=code)
    return error_response(error)


async def _alone(piece: Piece) -> AsyncIterator[Piece]:
    yield piece


def _choice(body: ChatRequest, logprobs: list[dict[str, Any]], finish_reason: str | None) -> dict[str, Any]:
    return {"index": 0, "logprobs": {"content": logprobs} if body.logprobs else None, "finish_reason": finish_reason}


def _event(chunk: dict[str, Any]) -> str:
    return f"data: {json.dumps(chunk)}\n\n"
