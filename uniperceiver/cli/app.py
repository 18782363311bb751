"""`uniperceiver app`."""

import argparse
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from uniperceiver.cli.common import add_device_argument, add_dtype_argument, add_model_argument
from uniperceiver.errors import InputError, import_extra
from uniperceiver.listening import address_of, listen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--index", help="a folder that this model has indexed, or the file given to `index --out`")
    add_address_arguments(parser, 7860)
    parser.add_argument("--max-upload", type=int, default=100, metavar="MB", help="for each file; 100 by default")
    add_device_argument(parser)
    add_dtype_argument(parser)


def run(options: argparse.Namespace) -> int:
    if options.max_upload < 1:
        raise InputError(f"--max-upload is {options.max_upload}, but must be at least 1.")
    import_extra("gradio", "app", "The app")
    from uniperceiver.app.server import build_server
    from uniperceiver.inference.predictor import Predictor
    from uniperceiver.search import Searcher

    with listen(options.host, options.port) as listener:
        if options.index is None:
            searcher = None
            predictor = Predictor.from_pretrained(options.model, device=options.device, dtype=options.dtype)
        else:
            searcher = Searcher.open(options.index, model=options.model, device=options.device, dtype=options.dtype)
            predictor = searcher.predictor
        build = partial(build_server, predictor=predictor, searcher=searcher, name=options.model)
        return serve_page(listener, partial(build, max_upload_mb=options.max_upload))


def add_address_arguments(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="by default 127.0.0.1, which only this machine can reach")
    parser.add_argument("--port", type=int, default=port, metavar="N", help=f"{port} by default; 0 takes a free one")


def serve_page(listener: socket.socket, build: Callable[[str], AbstractContextManager[Any]]) -> int:
    """Run the server that `build` makes for a host, until Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ending as Ctrl-C does leaves nothing behind.
    with suppress(KeyboardInterrupt), build(listener.getsockname()[0]) as server:
        logging.getLogger(__name__).info("Open %s in a browser. Ctrl-C stops it.", address_of(listener))
        server.run([listener])
    return 0
