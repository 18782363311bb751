"""`uniperceiver serve` against llama.cpp's server, with the same SmolVLM-256M, tiles and number of tokens."""

import os
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import servers
import torch
from chat import adapted
from forms import GOODS
from PIL import Image, ImageDraw, ImageFont
from plain import NAME
from timing import Contenders

from uniperceiver import UniPerceiver
from uniperceiver.families.repository import Repository
from uniperceiver.model import Decoding

RECEIPTS, CLIENTS, TOKENS = int(os.environ.get("RECEIPTS", 16)), 8, 80
WIDTHS = (440, 480, 620)
"""At a height of 1,100 pixels these give 3, 3 and 5 views, much as SROIE's receipts do."""


def contenders(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """Both sides have 8-bit weights. Every call has new receipts, so that neither server's cache helps."""
    from uniperceiver.export.llama_cpp import write_gguf

    start, processor = adapted()
    decoding, prompt = Decoding(max_tokens=TOKENS, min_tokens=TOKENS), "Extract as JSON: company, date, address, total"
    card = replace(start.config.tasks[0], resolution=1024, enlarge=True, prompt=prompt, decoding=decoding)
    for part in (UniPerceiver(replace(start.config, tasks=(card,)), start.state_dict()), processor):
        part.save_pretrained(scratch / "model")
    write_gguf(scratch, Repository(NAME), {}, card, processor, int8=True)  # Merging the experts changes no shape.
    peer, ours = servers.llama_cpp(scratch, CLIENTS, 512), servers.ours(scratch / "model", "int8", "--device", "cpu")
    return {"ours": _load(ours, card.name, {}), "peer": _load(peer, card.name, {"ignore_eos": True})}


def _load(client: Any, task: str, options: dict[str, Any]) -> Callable[[], object]:
    numbers = count()

    def ask(number: int) -> None:
        messages = servers.about(_receipt(number))
        reply = client.chat.completions.create(
            model=task, messages=messages, max_tokens=TOKENS, temperature=0, extra_body=options
        )
        assert reply.usage.completion_tokens == TOKENS

    def run() -> object:
        with ThreadPoolExecutor(CLIENTS) as pool:
            return list(pool.map(ask, [next(numbers) for _ in range(RECEIPTS)]))

    return run


def _receipt(number: int) -> Image.Image:
    draw, page = random.Random(number), Image.new("L", (WIDTHS[number % len(WIDTHS)], 1100), 245)
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(22)
    for top in range(20, 1070, 30):
        pen.text((15, top), f"{draw.randrange(10**8):08d} {draw.choice(GOODS).upper()}", 0, font)
        pen.text((page.width - 15, top), f"{draw.randint(1, 9)} x {draw.random() * 99:.2f}", 0, font, anchor="ra")
    return page
