"""A server on loopback, and the real OpenAI client for it."""

import base64
import threading
import time
from contextlib import contextmanager

import openai

from uniperceiver.listening import address_of, listen
from uniperceiver.serve.api import build_server
from uniperceiver.serve.limits import Limits
from uniperceiver.serve.service import Service


@contextmanager
def serving(predictor, key=None, **limits):
    service = Service(predictor, Limits(**limits))
    with listen("127.0.0.1", 0) as listener, build_server(service, key, local=True) as server:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_for(address_of(listener), key) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


def client_for(address, key=None):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key or "none", max_retries=0, timeout=60, http_client=direct)


def data_address(file):
    content = file if isinstance(file, bytes) else file.read_bytes()
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def about(file, text=None):
    """One message. A text in place of the file is sent as its address."""
    picture = {"type": "image_url", "image_url": {"url": file if isinstance(file, str) else data_address(file)}}
    return [{"role": "user", "content": [picture, *([{"type": "text", "text": text}] if text else [])]}]


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)
