"""Serving the page."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import gradio as gr
import uvicorn
from fastapi import FastAPI

from uniperceiver.app.guard import Guard
from uniperceiver.app.markup import STYLE
from uniperceiver.app.page import build_page
from uniperceiver.inference.predictor import Predictor
from uniperceiver.listening import is_loopback
from uniperceiver.search import Searcher

logger = logging.getLogger(__name__)


@contextmanager
def build_server(
    host: str, predictor: Predictor, searcher: Searcher | None, *, name: str, max_upload_mb: int
) -> Iterator[uvicorn.Server]:
    """A server that is ready to run on a socket at `host`. What it was sent is deleted on leaving."""
    if not is_loopback(host):
        logger.warning("There is no login: whoever can reach this port can use the model and see indexed pictures.")
    with tempfile.TemporaryDirectory(prefix="uniperceiver-uploads-") as uploads, patch.dict(os.environ):
        os.environ["GRADIO_TEMP_DIR"] = os.path.realpath(uploads)  # Gradio's own folder is shared, and kept.
        # Mounted rather than launched, so that no GRADIO_* variable can open a tunnel or another port.
        app = gr.mount_gradio_app(
            FastAPI(openapi_url=None),
            build_page(predictor, searcher, name, Path(uploads), max_upload_mb),
            "",
            css=STYLE,
            footer_links=[],
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
            run_history=False,
        )
        guarded = Guard(app, max_upload_mb, local=is_loopback(host))
        yield uvicorn.Server(uvicorn.Config(guarded, log_level="warning", ws="none", timeout_graceful_shutdown=2))
