"""The base MoE against timm's ViT-B/16 and transformers' BLIP, and against itself with captions packed."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from original_shape import CONFIG, base_model, processor
from timing import Contenders

from uniperceiver import UniPerceiver
from uniperceiver.model import TaskCard, captions
from uniperceiver.parallel import parallelize
from uniperceiver.segments import Batch, Segment
from uniperceiver.tasks import Caption, Retrieval, Task
from uniperceiver.tasks.base import TaskData
from uniperceiver.tasks.candidates import word_batch
from uniperceiver.training.precision import Precision, autocast
from uniperceiver.training.solver import Solver, SolverConfig
from uniperceiver.training.step import train_step


def encode(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    pixels, ours = torch.randn(8, 3, 224, 224).to(device, dtype), base_model(device, dtype)
    peer = timm.create_model("vit_base_patch16_224", num_classes=0).to(device, dtype).eval()
    return {
        "ours": torch.no_grad()(lambda: ours.get_image_features(pixels)),
        "peer": torch.no_grad()(lambda: peer(pixels)),
    }


def generate(images: int, beams: int, device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    from transformers import BlipConfig, BlipForConditionalGeneration

    pixels, ours = torch.randn(images, 3, 224, 224).to(device, dtype), base_model(device, dtype)
    config = BlipConfig(
        vision_config={"image_size": 224, "initializer_range": 0.02}, text_config={"num_attention_heads": 12}
    )
    peer = BlipForConditionalGeneration(config).to(device, dtype).eval()
    return {
        "ours": lambda: ours.generate(pixels, num_beams=beams, min_new_tokens=20, max_new_tokens=20),
        "peer": lambda: peer.generate(pixels, num_beams=beams, min_new_tokens=20, max_new_tokens=20),
    }


def train(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """In half precision both keep fp32 weights and use autocast."""
    pixels, task = torch.randn(8, 3, 224, 224), Retrieval(TaskCard("retrieval", "retrieval"), CONFIG, processor())
    image, text = task.routes()
    texts = Segment(torch.randint(CONFIG.text.vocab_size, (8, 16)), text, real=torch.ones(8, 16, dtype=torch.bool))
    batch = Batch((Segment(pixels, image),), texts, torch.arange(16).view(8, 2), paired=True)
    peer, labels = timm.create_model("vit_base_patch16_224").to(device).train(), torch.arange(8, device=device)
    optimizer = torch.optim.AdamW(peer.parameters(), 1e-5, fused=True)

    def theirs() -> None:
        with autocast(device, dtype):
            loss = F.cross_entropy(peer(pixels.to(device)), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step = stepper(base_model(device), task, dtype)
    return {"ours": lambda: step(batch), "peer": theirs}


def packing(device: torch.device, dtype: torch.dtype, scratch: Path) -> Contenders:
    """A training step on 40 captions of 13 tokens: five behind each of 8 images, against one behind each of 40.

    The model has the captions and word table that new models get by default.
    """
    config = replace(CONFIG, captions="next_token", vocabulary="tied")
    step = stepper(UniPerceiver(config).to(device), Caption(TaskCard("c", "caption"), config, processor()), dtype)

    def batch(images: int) -> Batch:
        ids = torch.randint(config.text.vocab_size, (images, 40 // images, 13)).tolist()
        words, labels = captions.teacher_forced(config, "c", ids)
        image = Segment(torch.randn(images, 3, 224, 224), captions.image_route("c"))
        return word_batch(config, "c", (image, *words), labels, 0)

    packed, single = batch(8), batch(40)
    return {"ours": lambda: step(packed), "peer": lambda: step(single)}


def stepper(model: UniPerceiver, task: Task, dtype: torch.dtype) -> Callable[[Batch], object]:
    """The trainer's own step, on a batch that is already loaded."""
    precisions: dict[torch.dtype, Precision] = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
    config = SolverConfig(base_lr=1e-5, precision=precisions[dtype])
    sharded, name, steps = parallelize(model.train()), task.card.name, count(1)
    solver, tasks = Solver(sharded, config), {name: TaskData(task)}
    return lambda batch: train_step(sharded, solver, tasks, {name: batch}, next(steps))
