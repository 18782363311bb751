"""Reading and teaching drawn receipts with SmolVLM-256M, against transformers and PEFT in their fastest precision.

The variable RECEIPTS lowers the number of receipts, for a quicker run.
"""

import json
import os
import random
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from chat import adapted
from forms import draw_receipt
from models import stepper
from PIL import Image
from plain import asked, embedded, load, with_lora
from timing import Contenders
from torch.nn.utils.rnn import pad_sequence

from uniperceiver import Predictor, UniPerceiver
from uniperceiver.config import load_config, train
from uniperceiver.data import Record
from uniperceiver.fields.schema import prompt_for
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.model import Decoding, TaskCard, evaluating
from uniperceiver.segments import Tiles
from uniperceiver.store import MemoryStore
from uniperceiver.tasks import Cache, Fields, concatenate
from uniperceiver.tasks.frozen import Frozen
from uniperceiver.training.precision import autocast, compute_dtype

RESOLUTION, BATCH, EPOCHS, SHORT_REPLY = 1024, 2, 3, 8
RANK = 16
"""That of `adapt/fields`, which has one expert."""
FIELDS = {
    "company": "HARBOUR HARDWARE SUPPLIES SDN BHD",
    "date": "14/03/2018",
    "address": "NO. 27, JALAN PERMAS 9/4, TAMAN PERMAS JAYA, 81750 MASAI, JOHOR.",
    "total": "48.60",
}
# Texts of fixed lengths, so that an untaught model writes about as many tokens as a receipt needs.
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string", "minLength": len(x), "maxLength": len(x)} for key, x in FIELDS.items()},
    "required": list(FIELDS),
}
PROMPT = prompt_for(SCHEMA)


def extract(receipts: int, device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """From files to fields. The peer has no adapter, and writes as many tokens as we do on average."""
    files, ours = _receipts(receipts, scratch), _predictor(_model("fields", ["fields"]), device, dtype)
    task = ours.fields_task(None, None)
    with evaluating(ours.model):
        some = [task.visuals.views(file) for file in files[:3]]
        replies = task.replies(ours.model, some, [Conversation.about(None, PROMPT)] * len(some))
    (peer, processor), tokens = _peer(device, dtype), sum(len(each.tokens) for each in replies) // len(replies)
    views = _inputs(processor, files[:1]).pixel_values.shape[1]
    assert views == some[0].places.shape[1], "The two sides do not see the same tiles."  # type: ignore[union-attr]
    _generate(peer, processor, files[:1], 2)

    def run() -> object:
        ours.store.clear()  # type: ignore[union-attr]
        return ours.extract(files)

    return {"ours": run, "peer": lambda: _generate(peer, processor, files, tokens)}


def many_tasks(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """Five taught tasks with short replies on 8 receipts. `one` is our time for the first task alone."""
    from peft import LoraConfig

    names, files = [f"task{number}" for number in range(5)], _receipts(8, scratch)
    ours, (base, processor) = _predictor(_model("caption", names), device, dtype), _peer(device, dtype)
    peer = with_lora(base, RANK)
    for name in names:
        peer.add_adapter(name, LoraConfig(r=RANK, target_modules=peer.peft_config["default"].target_modules))

    def run(tasks: list[str], some: list[Path] = files) -> object:
        ours.store.clear()  # type: ignore[union-attr]
        return ours.run(some, tasks)

    @torch.no_grad()
    def theirs(some: list[Path] = files) -> None:
        inputs = _inputs(processor, some).to(device, base.dtype)
        vectors = embedded(base, inputs.input_ids, _features(base, inputs))  # The tower runs once for all adapters.
        for name in names:
            peer.set_adapter(name)
            limits = {"min_new_tokens": SHORT_REPLY, "max_new_tokens": SHORT_REPLY}
            peer.generate(inputs_embeds=vectors, attention_mask=inputs.attention_mask, **limits)

    run(names, files[:1]), theirs(files[:1])  # type: ignore[func-returns-value]
    return {"ours": lambda: run(names), "one": lambda: run(names[:1]), "peer": theirs}


def adapt_fields(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """An epoch on 50 receipts, after the first. Both are given the image tower's output."""
    (model, processor), files, precision = _model("fields", ["fields"]), _receipts(50, scratch), _fastest(device, dtype)
    for name, role in model.roles.items():
        model.get_parameter(name).requires_grad_(role.expert is not None or role.place == "gates")
    task, width = Fields(model.config.tasks[0], model.config, processor), model.config.shape("text").width
    places = [task.visuals.views(file).places for file in files]  # type: ignore[union-attr]
    tiles = [Tiles(torch.randn(*each.shape[:2], model.config.tile_tokens, width), each) for each in places]
    step, cache = (
        stepper(model.to(device), task, precision),
        Cache(Frozen(model, MemoryStore(1e9), ["prefix"], precision)),
    )
    pairs = [tiles[at : at + BATCH] for at in range(0, len(tiles), BATCH)]
    batches = [task.batch([Record("", fields=FIELDS)] * len(some), concatenate(some)) for some in pairs]
    step(list(map(cache.apply, batches))[0])

    base, theirs = _peer(device, dtype)
    rows = [(_inputs(theirs, [file]).input_ids[0], each.values[0]) for file, each in zip(files, tiles, strict=True)]
    peer = _Loop(base, theirs)
    peer.epoch(rows[:BATCH])
    return {"ours": lambda: [step(cache.apply(batch)) for batch in batches], "peer": lambda: peer.epoch(rows)}


def teach(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """From loading the model to a saved result: 60 receipts, 3 epochs, a cold cache, and no validation."""
    files, runs = _receipts(60, scratch), count()
    rows = (json.dumps({"image": file.name, "fields": FIELDS}) for file in files)
    (scratch / "rows.jsonl").write_text("\n".join(rows), encoding="utf-8")

    def ours() -> None:
        os.environ["UNIPERCEIVER_CACHE"] = str(folder := scratch / f"run{next(runs)}")
        keys = f"SOLVER.EPOCHS {EPOCHS} TASKS.fields.RESOLUTION {RESOLUTION} TASKS.fields.VAL_FRACTION 0"
        keys += " SOLVER.PATIENCE 0"
        places = ["DATA", scratch / "rows.jsonl", "OUTPUT_DIR", folder / "run", "MODEL.DEVICE", device]
        train(load_config("adapt/fields", [*keys.split(), *map(str, places)]))

    def theirs() -> None:
        base, processor = _peer(device, dtype)
        with torch.no_grad():
            inputs = (_inputs(processor, [file]).to(device, base.dtype) for file in files)
            rows = [(each.input_ids[0], _features(base, each)) for each in inputs]
        loop = _Loop(base, processor)
        for _ in range(EPOCHS):
            loop.epoch(random.sample(rows, len(rows)))
        loop.model.save_pretrained(scratch / "adapter")

    return {"ours": ours, "peer": theirs}


class _Loop:
    """Trains a LoRA on rows of prompt ids and image features, with logits for the replies only."""

    def __init__(self, base: Any, processor: Any) -> None:
        self.base, self.model = base, with_lora(base, RANK).train()
        self.learning = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.learning, 1e-5, fused=True)
        self.reply = torch.tensor(processor.tokenizer.encode(f" {json.dumps(FIELDS)}<end_of_utterance>"))

    def epoch(self, rows: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        device, reply = self.base.device, self.reply.to(self.base.device)
        for at in range(0, len(rows), BATCH):
            prompts, features = zip(*rows[at : at + BATCH], strict=True)
            whole = [torch.cat([each.to(device), reply]) for each in prompts]
            ids = pad_sequence(whole, batch_first=True, padding_value=-1, padding_side="left")
            vectors, mask = embedded(self.base, ids.clamp(min=0), torch.cat(features)), ids >= 0
            with autocast(device, self.base.dtype):
                kept = {"use_cache": False, "logits_to_keep": len(reply) + 1}
                logits = self.model(inputs_embeds=vectors, attention_mask=mask, **kept).logits[:, :-1]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), reply.repeat(len(ids))).backward()
            torch.nn.utils.clip_grad_norm_(self.learning, 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()


def _receipts(most: int, folder: Path) -> list[Path]:
    files = [folder / f"{number}.jpg" for number in range(min(most, int(os.environ.get("RECEIPTS", most))))]
    for number, file in enumerate(files):
        draw_receipt(number).save(file)
    return files


def _model(kind: str, names: list[str]) -> tuple[UniPerceiver, Any]:
    decoding = (
        Decoding(max_tokens=256) if kind == "fields" else Decoding(max_tokens=SHORT_REPLY, min_tokens=SHORT_REPLY)
    )
    card = TaskCard(
        "", kind, max_length=1024, prompt=PROMPT, resolution=RESOLUTION, enlarge=True, decoding=decoding, dtype="int8"
    )
    cards = [replace(card, name=name, schema=json.dumps(SCHEMA) * (kind == "fields")) for name in names]
    return adapted(cards, experts=1, rank=RANK, text_only=True)


def _predictor(parts: tuple[UniPerceiver, Any], device: torch.device, dtype: torch.dtype) -> Predictor:
    return Predictor(parts[0].to(device, dtype), parts[1])


def _fastest(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    return compute_dtype("auto", device) if device.type == "cpu" else dtype


def _peer(device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    model, processor = load(_fastest(device, dtype), RESOLUTION)
    processor.tokenizer.padding_side = "left"
    return model.to(device), processor


def _inputs(processor: Any, files: list[Path]) -> Any:
    return asked(processor, [Image.open(file) for file in files], PROMPT)


def _features(model: Any, inputs: Any) -> torch.Tensor:
    """[tiles, 64, D]. A receipt at a time, since a CPU is slower on all at once."""
    rows = zip(inputs.pixel_values.split(1), inputs.pixel_attention_mask.split(1), strict=True)
    parts = [model.get_image_features(*row).pooler_output for row in rows]
    return torch.cat([each.reshape(-1, 64, each.shape[-1]) for part in parts for each in part])


@torch.no_grad()
def _generate(model: Any, processor: Any, files: list[Path], tokens: int) -> list[str]:
    inputs = _inputs(processor, files).to(model.device, model.dtype)
    vectors, limits = embedded(model, inputs.input_ids, _features(model, inputs)), {"min_new_tokens": tokens}
    written = model.generate(
        inputs_embeds=vectors, attention_mask=inputs.attention_mask, max_new_tokens=tokens, **limits
    )
    return processor.batch_decode(written)
