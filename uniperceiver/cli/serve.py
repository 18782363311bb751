"""`uniperceiver serve`."""

import argparse
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from uniperceiver.cli.common import add_device_argument, add_dtype_argument, add_model_argument
from uniperceiver.errors import InputError, import_extra
from uniperceiver.listening import address_of, is_loopback, listen

_KEY = "UNIPERCEIVER_API_KEY"
_LIMITS = {
    "body": "megabytes in a request; 20 by default",
    "pixels": "megapixels in a picture or page; 50 by default",
    "pages": "pictures and pages in a request; 16 by default",
    "tokens": "tokens in a reply; 2048 by default",
    "requests": "requests that wait or run; 64 by default",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--host", default="127.0.0.1", help="by default 127.0.0.1. Any but loopback needs a key")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="8000 by default; 0 takes a free one")
    parser.add_argument("--api-key", metavar="K", help=f"what clients must send; by default ${_KEY}")
    parser.add_argument("--as", dest="trained_task", metavar="NAME", help="serve this task alone")
    parser.add_argument("--resolution", type=int, metavar="N", help="for chat requests that give none")
    parser.add_argument("--batch-size", type=int, default=16, metavar="N", help="replies at once; 16 by default")
    for name, meaning in _LIMITS.items():
        parser.add_argument(f"--max-{name}", type=int, metavar="N", help=meaning)
    add_device_argument(parser)
    add_dtype_argument(parser)


def run(options: argparse.Namespace) -> int:
    key = os.environ.get(_KEY) if options.api_key is None else options.api_key
    if key is not None and not (key.isascii() and key.split() == [key]):
        raise InputError("The API key must be one or more ASCII characters, with no spaces.")
    if key is None and not is_loopback(options.host):
        raise InputError(
            f"Other machines could reach {options.host}, so it needs a key. Set {_KEY}, or give --api-key."
        )
    given = {name: value for name in _LIMITS if (value := getattr(options, f"max_{name}")) is not None}
    for name in (name for name, value in given.items() if value < 1):
        raise InputError(f"--max-{name} is {given[name]}, but must be at least 1.")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve", "Serving")
    from uniperceiver.inference.predictor import Predictor
    from uniperceiver.serve.api import build_server
    from uniperceiver.serve.limits import Limits
    from uniperceiver.serve.service import Service

    with listen(options.host, options.port) as listener:
        load = partial(
            Predictor.from_pretrained, device=options.device, dtype=options.dtype, batch_size=options.batch_size
        )
        with ThreadPoolExecutor(1) as pool:  # PyTorch's threads end with this one. Idle, they slow the engine's.
            predictor = pool.submit(load, options.model).result()
        service = Service(predictor, Limits(**given), options.trained_task, options.resolution)
        # uvicorn finishes what it has accepted, and then raises the signal again.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt), build_server(service, key, local=is_loopback(options.host)) as server:
            logging.getLogger(__name__).info("Serving %s at %s/v1", ", ".join(service.names), address_of(listener))
            server.run([listener])
    return 0
