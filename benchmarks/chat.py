"""SmolVLM-256M with low-rank experts, against the same model in transformers and PEFT. It is downloaded."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import plain
import torch
from models import stepper
from PIL import Image
from plain import NAME, asked, embedded, load, with_lora
from timing import Contenders
from transformers import AutoImageProcessor, AutoModel

from uniperceiver import Predictor, UniPerceiver, UniPerceiverProcessor
from uniperceiver.data import Record
from uniperceiver.inputs.views import as_tiles
from uniperceiver.model import Decoding, ExpertConfig, TaskCard
from uniperceiver.tasks import Caption
from uniperceiver.training.precision import compute_dtype

SIGLIP, TOKENS = "google/siglip-base-patch16-224", 20
CAPTION = "A brown dog runs through the tall grass with a stick ."


def vlm(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """From a file to 20 tokens of text."""
    model, processor = adapted()
    return _against_transformers(Predictor(model.to(device, dtype), processor), device, dtype, scratch)


def vlm_int8(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    for part in adapted():
        part.save_pretrained(scratch / "adapted")
    return _against_transformers(Predictor.from_pretrained(scratch / "adapted", dtype="int8"), device, dtype, scratch)


def embed(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """From 64 photos' files to their vectors by SigLIP base: ours in int8 on a CPU, the peer at its fastest."""
    files, is_cpu = [_photo(scratch, number) for number in range(64)], device.type == "cpu"
    ours = Predictor.from_pretrained(SIGLIP, device=device, dtype="int8" if is_cpu else dtype)
    peer = AutoModel.from_pretrained(SIGLIP, dtype=compute_dtype("auto", device) if is_cpu else dtype).to(device)
    processor = AutoImageProcessor.from_pretrained(SIGLIP)

    @torch.no_grad()
    def theirs(files: list[Path] = files) -> None:
        for at in range(0, len(files), ours.batch_size):
            inputs = processor([Image.open(file) for file in files[at : at + ours.batch_size]], return_tensors="pt")
            peer.get_image_features(**inputs.to(device, peer.dtype))

    ours.embed(files[:2]), theirs(files[:2])  # type: ignore[func-returns-value]
    return {"ours": lambda: ours.embed(files), "peer": theirs}


def first_answer(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """Whole commands, from start to exit. Ours is in int8, and the script in its fastest precision."""
    commands = {"ours": ["-m", "uniperceiver", "caption", NAME, "--dtype", "int8"], "peer": [plain.__file__]}
    photo, quiet = _photo(scratch, 0), partial(subprocess.run, check=True, capture_output=True, timeout=600)
    return {name: partial(quiet, [sys.executable, *command, photo]) for name, command in commands.items()}


def adapt(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """A training step on 8 photos with one caption each, at an active rank of 8. Both are given the image features."""
    model, processor = adapted()
    for name, role in model.roles.items():
        model.get_parameter(name).requires_grad_(role.expert is not None or role.place == "gates")
    task, features = Caption(model.config.tasks[0], model.config, processor), torch.randn(8, 64, model.config.width)
    batch = task.batch([Record("", captions=(CAPTION,))] * 8, as_tiles(features[:, None]))
    step = stepper(model.to(device), task, dtype)

    source, theirs = load()
    peer = with_lora(source.to(device)).train()
    optimizer = torch.optim.AdamW([each for each in peer.parameters() if each.requires_grad], 1e-5, fused=True)
    prompt = asked(theirs, [Image.new("RGB", (64, 64))], task.card.prompt).input_ids
    reply = torch.tensor([theirs.tokenizer.encode(f" {CAPTION}<end_of_utterance>")])
    ids = torch.cat([prompt, reply], dim=1).repeat(8, 1).to(device)
    labels = ids.index_fill(1, torch.arange(prompt.shape[1], device=device), -100)

    def peer_step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = peer(inputs_embeds=embedded(source, ids, features), labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"ours": lambda: step(batch), "peer": peer_step}


def adapted(
    cards: Sequence[TaskCard] = (), experts: int = 2, rank: int = 4, text_only: bool = False
) -> tuple[UniPerceiver, UniPerceiverProcessor]:
    """With a stage for each card, moved off zero as training would. By default with the experts of `adapt/captions`."""
    start, decoding = UniPerceiver.from_pretrained(NAME), Decoding(max_tokens=TOKENS, min_tokens=TOKENS)
    cards = cards or [replace(start.config.card("caption"), name="caption", decoding=decoding)]
    names, layers = tuple(card.name for card in cards), tuple(range(start.config.depth))
    own = ExpertConfig("task", experts, experts, layers, noise=0.0, rank=rank, towers=("text",))
    own = replace(own, stages=tuple(zip(names)), apart=tuple(range(1, len(names))), text_only=names * text_only)
    model = UniPerceiver(replace(start.config, experts=own, tasks=tuple(cards)), start.state_dict()).eval()
    for name, role in model.roles.items():
        if role.attribute == "b":
            torch.nn.init.normal_(model.get_parameter(name), std=0.01)
    return model, UniPerceiverProcessor.from_pretrained(NAME)


def _against_transformers(ours: Predictor, device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    (peer, processor), file, prompt = load(dtype), _photo(scratch, 0), ours.model.config.tasks[0].prompt
    peer.to(device)

    def theirs() -> str:
        inputs = asked(processor, [Image.open(file)], prompt).to(device, dtype)
        return processor.decode(peer.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS)[0, -TOKENS:])

    return {"ours": lambda: (ours.store.clear(), ours.caption(file)), "peer": theirs}  # type: ignore[union-attr, func-returns-value]


def _photo(folder: Path, number: int) -> Path:
    pixels = np.random.default_rng(number).integers(0, 256, (60, 80, 3), np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(file := folder / f"{number}.jpg")
    return file
