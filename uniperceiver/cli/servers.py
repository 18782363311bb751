"""`uniperceiver app`, `review` and `serve`. Each imports its server once it knows that the extra is there."""

import argparse
import json
import logging
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from uniperceiver.cli.common import load_predictor
from uniperceiver.cli.parser import KEY_VARIABLE, SERVER_LIMITS
from uniperceiver.errors import InputError, import_extra
from uniperceiver.fields.schema import read_schema
from uniperceiver.inference.predictor import Predictor
from uniperceiver.inputs.media_files import find_media
from uniperceiver.listening import address_of, is_loopback, listen
from uniperceiver.review.job import Job
from uniperceiver.search import Searcher

_OPEN = "Open {} in a browser. Ctrl-C stops it."


def app(options: argparse.Namespace) -> None:
    for module in ("starlette", "uvicorn"):
        import_extra(module, "app", "The app")
    from uniperceiver.app.trial import Trial

    with listen(options.host, options.port) as listener:
        if options.index is None:
            searcher = None
            predictor = Predictor.from_pretrained(options.model, device=options.device, dtype=options.dtype)
        else:
            searcher = Searcher.open(options.index, model=options.model, device=options.device, dtype=options.dtype)
            predictor = searcher.predictor
        server = Trial(predictor, searcher, options.model, options.max_upload).server(listener.getsockname()[0])
        _run(listener, nullcontext(server), _OPEN.format(address_of(listener)))


def review(options: argparse.Namespace) -> None:
    folder, out = options.folder.expanduser(), options.out.expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds the pictures.")
    if out.suffix.lower() != ".jsonl":
        raise InputError(f"{out} cannot hold the labels: name a file that ends in .jsonl.")
    files = list(find_media([folder.resolve()]))
    for module in ("starlette", "uvicorn"):
        import_extra(module, "app", "The review page")
    from uniperceiver.app.review import build_server
    from uniperceiver.review.session import Review

    keys = [*(["MODEL.DEVICE", options.device] if options.device else []), *options.train]
    session = Review(options.model, files, out, task=options.trained_task, keys=keys)
    with listen(options.host, options.port) as listener, session.opened(_job(options)):
        logging.getLogger("uniperceiver.tasks.replies").setLevel(logging.ERROR)  # The page names each cut reply.
        _run(listener, build_server(listener.getsockname()[0], session), _OPEN.format(address_of(listener)))


def _job(options: argparse.Namespace) -> Job | None:
    if options.schema:
        return Job("fields", json.dumps(read_schema(options.schema)))
    if options.fields or options.labels:
        return Job.typed("fields" if options.fields else "classification", options.fields or options.labels)
    if options.question is not None:
        return Job.typed("vqa", [options.question])
    return Job("caption") if options.captions else None


def serve(options: argparse.Namespace) -> None:
    key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key
    if key is not None and not (key.isascii() and key.split() == [key]):
        raise InputError("The API key must be one or more ASCII characters, with no spaces.")
    if key is None and not is_loopback(options.host):
        raise InputError(f"Other machines could reach {options.host}, so it needs a key: {KEY_VARIABLE} or --api-key.")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve", "Serving")
    from uniperceiver.serve.api import build_server
    from uniperceiver.serve.limits import Limits
    from uniperceiver.serve.service import Service

    given = {name: value for name in SERVER_LIMITS if (value := getattr(options, f"max_{name}")) is not None}
    with listen(options.host, options.port) as listener:
        with ThreadPoolExecutor(1) as pool:  # PyTorch's threads end with this one. Idle, they slow the engine's.
            predictor = pool.submit(load_predictor, options).result()
        service = Service(predictor, Limits(**given), options.trained_task, options.resolution)
        greeting = f"Serving {', '.join(service.names)} at {address_of(listener)}/v1"
        _run(listener, build_server(service, key, local=is_loopback(options.host)), greeting)


def _run(listener: socket.socket, built: AbstractContextManager[Any], greeting: str) -> None:
    """Until Ctrl-C or SIGTERM. uvicorn finishes what it has accepted, and then raises the signal again."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), built as server:
        logging.getLogger(__name__).info("%s", greeting)
        server.run([listener])
