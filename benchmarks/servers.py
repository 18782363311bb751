"""Starting our server and llama.cpp's on loopback, and asking either about a picture."""

import atexit
import base64
import io
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import torch
from PIL import Image


def ours(model: Path, dtype: str, *options: str) -> openai.OpenAI:
    return _started([sys.executable, "-m", "uniperceiver", "serve", str(model), "--dtype", dtype, *options])


def llama_cpp(folder: Path, slots: int, context: int) -> openai.OpenAI:
    """For the output of `export --format gguf`. Each of the `slots` has `context` tokens."""
    if not shutil.which("llama-server"):
        sys.exit("This needs llama.cpp's llama-server on PATH. See docs/serving.md.")
    files = ["-m", str(folder / "model.gguf"), "--mmproj", str(folder / "mmproj.gguf")]
    sizes = f"-np {slots} -c {slots * context} -t {torch.get_num_threads()} -fa on --cache-ram 0"
    return _started(["llama-server", *files, *sizes.split()])


def _started(command: list[str]) -> openai.OpenAI:
    """It runs until this process ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=direct)
    with tempfile.TemporaryFile("w+") as log:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen([*command, *address], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        atexit.register(process.kill)
        while process.poll() is None:
            try:
                client.get("/health", cast_to=object) if command[0] == "llama-server" else client.models.list()
                return client
            except openai.APIError:
                time.sleep(0.2)
        log.seek(0)
        sys.exit(f"{command[0]} ended:\n{log.read()[-2000:]}")


def about(image: Image.Image) -> list:
    """A message with only the picture, to which each server adds the task's prompt."""
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
