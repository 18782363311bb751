"""Starting our server, llama.cpp's and Ollama on loopback, and asking any of them about a picture."""

import atexit
import base64
import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import openai
import torch
from PIL import Image

_LIMITED = ["timeout", "-k", "10", "7200"]
"""So that a server ends even if this process was killed."""


def ours(model: Path, *options: str) -> openai.OpenAI:
    port = _free_port()
    return _started([sys.executable, "-m", "uniperceiver", "serve", str(model), "--port", port, *options], port, {})


def llama_cpp(folder: Path, slots: int, context: int) -> openai.OpenAI:
    """For the output of `export --format gguf`. Each of the `slots` has `context` tokens."""
    port, files = _free_port(), ["-m", str(folder / "model.gguf"), "--mmproj", str(folder / "mmproj.gguf")]
    sizes = f"-np {slots} -c {slots * context} -t {torch.get_num_threads()} -fa on --cache-ram 0"
    return _started(["llama-server", *files, *sizes.split(), "--host", "127.0.0.1", "--port", port], port, {})


def ollama(folder: Path, slots: int, context: int, name: str) -> openai.OpenAI:
    """As `llama_cpp`, with the model under this name. It writes into the folder, and nowhere else."""
    port = _free_port()
    settings = {"HOST": f"127.0.0.1:{port}", "MODELS": folder / "ollama", "NO_CLOUD": 1, "KEEP_ALIVE": -1}
    settings |= {"NUM_PARALLEL": slots, "CONTEXT_LENGTH": context}
    variables = {f"OLLAMA_{key}": str(value) for key, value in settings.items()} | {"HOME": str(folder)}
    client = _started(["ollama", "serve"], port, variables)
    with open(folder / "Modelfile", "a") as file:
        file.write(f"PARAMETER num_thread {torch.get_num_threads()}\n")
    create = [*_LIMITED, "ollama", "create", name, "-f", str(folder / "Modelfile")]
    with open(folder / "create.log", "w") as log:
        subprocess.run(create, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)
    return client


def _free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def _started(command: list[str], port: str, variables: dict[str, str]) -> openai.OpenAI:
    """It runs until this process ends."""
    if not shutil.which(command[0]):
        sys.exit(f"This needs {command[0]} on PATH.")
    address, direct = f"http://127.0.0.1:{port}", openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0, timeout=3600, http_client=direct)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*_LIMITED, *command], env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        atexit.register(process.terminate)
        while process.poll() is None:
            try:
                client.get("/models", cast_to=object)
                return client
            except openai.APIError:
                time.sleep(0.2)
        log.seek(0)
        sys.exit(f"{command[0]} ended:\n{log.read()[-2000:]}")


def ask(client: openai.OpenAI, task: str, image: Image.Image, most: int, **extra: Any) -> Any:
    """The greedy reply to a picture alone, to which each server adds the task's prompt."""
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    messages: Any = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    return client.chat.completions.create(
        model=task, messages=messages, max_tokens=most, temperature=0, extra_body=extra
    )
