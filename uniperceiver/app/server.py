"""Serving the page."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import gradio as gr
import uvicorn
from fastapi import FastAPI

from uniperceiver.app.guard import MEGABYTE, Routes, guarded_server
from uniperceiver.app.markup import STYLE
from uniperceiver.app.page import build_page
from uniperceiver.inference.predictor import Predictor
from uniperceiver.search import Searcher

_FORM_BYTES = 4096
"""Room for the name and headers around an uploaded file."""
_UPLOAD, _CALL = "/gradio_api/upload", "/gradio_api/queue/join"
_PAGES = ("/", "/config", "/theme.css", "/favicon.ico", "/assets/*", "/static/*", "/svelte/*")
_STATE = ("/gradio_api/info", "/gradio_api/app_id", "/gradio_api/queue/data", "/gradio_api/heartbeat/*")
# The browser may load nothing from anywhere else. Gradio's own scripts need the two exceptions.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"


@contextmanager
def build_server(
    host: str, predictor: Predictor, searcher: Searcher | None, *, name: str, max_upload_mb: int
) -> Iterator[uvicorn.Server]:
    """A server that is ready to run on a socket at `host`. What it was sent is deleted on leaving."""
    # Gradio's own limit is not used: it allows any number of files, and its message shows their names as markup.
    limits = {_UPLOAD: max_upload_mb * MEGABYTE + _FORM_BYTES, _CALL: MEGABYTE}
    routes = Routes(_PAGES + _STATE, limits, _POLICY, plain=(_CALL,))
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
        yield guarded_server(app, routes, host, "use the model and see indexed pictures")
