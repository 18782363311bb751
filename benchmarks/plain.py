"""What a user of transformers and PEFT would write in place of our commands. `waiting.py` times both.

python benchmarks/plain.py photo.jpg    # as `uniperceiver caption`
python benchmarks/plain.py photos.jsonl # as `adapt/captions`, on rows of `file`, `captions` and `split`
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

NAME, PROMPT = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this photo in one short sentence."
EPOCHS, BATCH = 2, 20
"""The recipe's: a step has 4 photos with 5 captions each."""


def load(dtype: torch.dtype = torch.float32, resolution: int = 0) -> tuple[Any, Any]:
    """With a `resolution`, the processor cuts pictures into tiles."""
    model = AutoModelForImageTextToText.from_pretrained(NAME, dtype=dtype)
    options = {"size": {"longest_edge": resolution}} if resolution else {"do_image_splitting": False}
    return model, AutoProcessor.from_pretrained(NAME, **options)


def asked(processor: Any, images: list[Image.Image], prompt: str = PROMPT) -> Any:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=[text] * len(images), images=[[each] for each in images], padding=True, return_tensors="pt")


def with_lora(model: Any, rank: int = 8) -> Any:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=rank, target_modules=r".*text_model.*\.(q|k|v|o|gate|up|down)_proj"))


def embedded(model: Any, ids: Tensor, features: Tensor) -> Tensor:
    """ids [B, L] to [B, L, D], with image features [tiles, 64, D] in their places."""
    vectors = model.get_input_embeddings()(ids)
    vectors[ids == model.config.image_token_id] = features.flatten(0, 1).to(vectors)
    return vectors


def caption(file: Path) -> None:
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16") and torch.backends.cpu.get_cpu_capability() == "AVX512"
    model, processor = load(torch.bfloat16 if has_bf16 else torch.float32)
    inputs = asked(processor, [Image.open(file)]).to(model.dtype)
    written = model.generate(**inputs, max_new_tokens=64)[0, inputs.input_ids.shape[1] :]
    print(processor.decode(written, skip_special_tokens=True))


def adapt(file: Path) -> None:
    """Image features are computed once. The held-out photos are captioned before, and after each epoch."""
    (model, processor), rows = load(), [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        inputs = asked(processor, [Image.open(row["file"])])
        with torch.no_grad():
            (tokens,) = model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask).pooler_output
        row["features"] = tokens.view(1, -1, tokens.shape[-1])
    model, prompt = with_lora(model), inputs.input_ids
    pairs = [(row["features"], text) for row in rows if row["split"] == "train" for text in row["captions"]]
    held = torch.cat([row["features"] for row in rows if row["split"] == "val"])
    learning = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(learning, 1e-3, weight_decay=0, fused=True)

    @torch.no_grad()
    def show() -> None:
        vectors = embedded(model.eval(), prompt.repeat(len(held), 1), held)
        print(
            processor.batch_decode(model.generate(inputs_embeds=vectors, max_new_tokens=64), skip_special_tokens=True)
        )

    show()
    for _ in range(EPOCHS):
        random.shuffle(pairs)
        for at in range(0, len(pairs), BATCH):
            features, texts = zip(*pairs[at : at + BATCH], strict=True)
            texts = tuple(f" {text}<end_of_utterance>" for text in texts)
            replies = processor.tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
            ids, labels = replies.input_ids, replies.input_ids.masked_fill(replies.attention_mask == 0, -100)
            vectors = embedded(model.train(), torch.cat([prompt.repeat(len(ids), 1), ids], dim=1), torch.cat(features))
            logits = model(inputs_embeds=vectors, use_cache=False, logits_to_keep=ids.shape[1] + 1).logits
            torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten()).backward()
            torch.nn.utils.clip_grad_norm_(learning, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        show()
    model.save_pretrained(file.with_name("adapter"))


if __name__ == "__main__":
    given = Path(sys.argv[1])
    (adapt if given.suffix == ".jsonl" else caption)(given)
