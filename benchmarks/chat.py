"""SmolVLM-256M with low-rank experts, against the same model in transformers and PEFT. It is downloaded."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from models import stepper
from PIL import Image
from plain import NAME, asked, embedded, load, with_lora
from timing import Contenders

from uniperceiver import Predictor, UniPerceiver, UniPerceiverProcessor
from uniperceiver.data import Record
from uniperceiver.inputs.views import as_tiles
from uniperceiver.model import Decoding, ExpertConfig
from uniperceiver.tasks import Caption

TOKENS = 20
CAPTION = "A brown dog runs through the tall grass with a stick ."


def vlm(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """From a file to 20 tokens of text."""
    model, processor = adapted()
    return _against_transformers(Predictor(model.to(device, dtype), processor), device, dtype, scratch)


def vlm_int8(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    from uniperceiver.export import export

    for part in adapted():
        part.save_pretrained(scratch / "adapted")
    export(scratch / "adapted", scratch / "int8", int8=True)
    return _against_transformers(Predictor.from_pretrained(scratch / "int8"), device, dtype, scratch)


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
    prompt = asked(theirs, Image.new("RGB", (64, 64)), task.card.prompt).input_ids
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


def adapted() -> tuple[UniPerceiver, UniPerceiverProcessor]:
    """With the experts of `adapt/captions`, moved off zero as training would."""
    start = UniPerceiver.from_pretrained(NAME)
    layers, stages = tuple(range(start.config.depth)), (("caption",),)
    experts = ExpertConfig("task", 2, layers=layers, noise=0.0, rank=4, towers=("text",), stages=stages)
    card = replace(
        start.config.card("caption"), name="caption", decoding=Decoding(max_tokens=TOKENS, min_tokens=TOKENS)
    )
    model = UniPerceiver(replace(start.config, experts=experts, tasks=(card,)), start.state_dict()).eval()
    for name, role in model.roles.items():
        if role.attribute == "b":
            torch.nn.init.normal_(model.get_parameter(name), std=0.01)
    return model, UniPerceiverProcessor.from_pretrained(NAME)


def _against_transformers(ours: Predictor, device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    (peer, processor), file, prompt = load(dtype), scratch / "photo.jpg", ours.model.config.tasks[0].prompt
    peer.to(device)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)).resize((640, 480)).save(file)

    def theirs() -> str:
        inputs = asked(processor, Image.open(file), prompt).to(device, dtype)
        return processor.decode(peer.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS)[0, -TOKENS:])

    return {"ours": lambda: ours.caption(file), "peer": theirs}
