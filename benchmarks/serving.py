"""`uniperceiver serve` against llama.cpp's server, with the same SmolVLM-256M, tiles and number of tokens."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import servers
import torch
from chat import adapted
from forms import draw_receipt
from plain import NAME
from timing import Contenders

from uniperceiver import UniPerceiver
from uniperceiver.hub import Repository
from uniperceiver.model import Decoding

TOKENS = 80
_CONTEXT = 512


def contenders(receipts: int, clients: int, device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """All sides have 8-bit weights. Ollama, which has a llama.cpp of its own, takes part if it is on PATH."""
    from uniperceiver.export.llama_cpp import write_gguf

    start, processor = adapted()
    decoding, prompt = Decoding(max_tokens=TOKENS, min_tokens=TOKENS), "Extract as JSON: company, date, address, total"
    card = replace(start.config.tasks[0], resolution=1024, enlarge=True, prompt=prompt, decoding=decoding)
    for part in (UniPerceiver(replace(start.config, tasks=(card,)), start.state_dict()), processor):
        part.save_pretrained(scratch / "model")
    # Merging the experts would change no shape. Ollama cannot be told to write on, so the end token loses its weights.
    base = Repository(NAME)
    head, end = base.tensors()["lm_head.weight"].float(), start.config.text.end_id
    endless = {"lm_head": (-head[end][None], (torch.arange(len(head)) == end).float()[:, None])}
    write_gguf(scratch, base, endless, card, processor, int8=True)
    started = {
        "peer": servers.llama_cpp(scratch, clients, _CONTEXT),
        "ours": servers.ours(scratch / "model", "--dtype", "int8", "--device", "cpu"),
    }
    if shutil.which("ollama"):
        started["ollama"] = servers.ollama(scratch, clients, _CONTEXT, card.name)
    prompt_tokens: dict[int, int] = {}
    return {name: _load(each, card.name, receipts, clients, prompt_tokens) for name, each in started.items()}


def _load(server: Any, task: str, receipts: int, clients: int, prompt_tokens: dict[int, int]) -> Callable[[], object]:
    """Every call has new receipts, so that no cache helps."""
    numbers = count()

    def ask(number: int) -> None:
        usage = servers.ask(server, task, draw_receipt(number), TOKENS).usage
        expected = prompt_tokens.setdefault(number, usage.prompt_tokens), TOKENS
        assert (usage.prompt_tokens, usage.completion_tokens) == expected, "The servers did not do the same work."

    def run() -> object:
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(ask, [next(numbers) for _ in range(receipts)]))

    ask(next(numbers))
    return run
