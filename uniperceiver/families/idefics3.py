"""Vision-language models of the Idefics3 and SmolVLM family: a SigLIP tower, a connector and a Llama."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families import llama, preprocessing, siglip
from uniperceiver.families.family import Family, ImageTower, Pretrained, Whole, refuse, sizes
from uniperceiver.families.towers import join_towers
from uniperceiver.families.weights import Checkpoint, Weights
from uniperceiver.hub import Repository
from uniperceiver.inputs.formats import ChatFormat, ImageFormat, TextFormat
from uniperceiver.inputs.template import render
from uniperceiver.inputs.tiles import SLACK, most_detail
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import BASE, ChatConfig, Clips, Decoding, TaskCard

_ENDS = {ours: f"model.{theirs}" for ours, theirs in siglip.UNPOOLED.ends.items()}
_ENDS |= {"connector.projection.weight": "model.connector.modality_projection.proj.weight"}
IMAGE = siglip.UNPOOLED._replace(prefix="model.vision_model.", ends=_ENDS)
TEXT = llama.names("model.text_model.")
_PROMPTS = {
    "caption": "Describe this photo in one short sentence.",
    "vqa": "",
    "classification": "What is this a photo of? Answer with one word or a short phrase.",
}
_AROUND_IMAGE, _WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"
_PICTURE = (
    "{% for row in range(rows) %}{% for column in range(columns) %}"
    "<fake_token_around_image><row_{{ row + 1 }}_col_{{ column + 1 }}>{{ tile }}"
    "{% endfor %}{{ '\\n' }}{% endfor %}{{ '\\n' if rows }}"
    "<fake_token_around_image><global-img>{{ tile }}<fake_token_around_image>"
)


def _load(repository: Repository) -> Pretrained:
    whole = repository.config()
    kind = whole.text_config.model_type
    refuse(repository.name, {f"its language model is {kind}, not llama": kind != "llama"})
    tokenizer, chat = _read_template(repository)
    text = llama.tower(repository, whole.text_config, TEXT, tokenizer, tied=whole.tie_word_embeddings)
    start = join_towers(_image_tower(repository, whole), text)
    return replace(start, config=replace(start.config, chat=chat, temperatures=(), tasks=_cards(start)))


def _cards(start: Pretrained) -> tuple[TaskCard, ...]:
    """Questions may be about small print, so they get tiles. A caption or a class needs only the whole picture."""
    assert start.tokenizer is not None
    length, format = start.config.text.max_length, start.image_format
    return tuple(
        TaskCard(
            BASE,
            kind,
            max_length=length,
            clips=Clips(frames=4),
            decoding=Decoding(max_tokens=length),
            prompt=prompt,
            prompt_ids=tuple(start.tokenizer.encode(prompt)),
            resolution=most_detail(format) if kind == "vqa" else 0,
        )
        for kind, prompt in _PROMPTS.items()
    )


def _image_tower(repository: Repository, whole: Any) -> ImageTower:
    name, theirs = repository.name, whole.vision_config
    usual = replace(siglip.FORMAT, interpolation="lanczos", longest_edge=4 * theirs.image_size)
    config, format = preprocessing.image_config(repository, theirs, usual, None)
    config = replace(config, lead_tokens=0, embed_norm=False, connector=whole.scale_factor)

    def read() -> Weights:
        weights = Checkpoint.of(repository, IMAGE.prefix).take(IMAGE, theirs.num_hidden_layers)
        places = position_ids(theirs.image_size // config.patch, config.size // config.patch)
        return weights | {"embeddings.spatial": weights["embeddings.spatial"][places]}

    return ImageTower(*sizes(name, theirs), read, config, format)


def position_ids(side: int, grid: int) -> Tensor:
    """The row of a `side` x `side` table that each patch takes. Rounding makes it differ from a plain count."""
    places = torch.bucketize(
        torch.arange(grid) * (1 / torch.tensor(grid)), torch.arange(1 / side, 1, 1 / side), right=True
    )
    return (places[:, None] * side + places).flatten()


def _read_template(repository: Repository) -> tuple[TextTokenizer, ChatConfig]:
    """The tokenizer with the source's template, and the ids around the parts of one exchange about an image."""
    source = TextTokenizer.source(str(repository.settings))
    backend = Tokenizer.from_str(source.backend_tokenizer.to_str())
    backend.no_padding()
    variables = tuple((name, text) for name, text in source.special_tokens_map.items() if isinstance(text, str))
    chat = ChatFormat(_template(repository), _PICTURE, variables=variables)
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "PROMPT"}]}
    reply = {"role": "assistant", "content": [{"type": "text", "text": "REPLY"}]}
    try:
        asked = render(chat, [question], prompt=True)
        reply_prefix, ending = render(chat, [question, reply], prompt=False).removeprefix(asked).split("REPLY")
        opening, closing = asked.split("<image>PROMPT")
        parts = opening, _AROUND_IMAGE + _WHOLE_IMAGE, _AROUND_IMAGE, closing, ending
        first, before, after, last, end = (tuple(backend.encode(x, add_special_tokens=False).ids) for x in parts)
        format = TextFormat(end_id=end[0], marker_id=last[-1], start_id=first[0] if first else None, chat=chat)
    except (ValueError, IndexError) as error:
        raise InputError(
            f"The chat template of {repository.name} does not give an image, a prompt and an answer in turn: {error}"
        ) from error
    return TextTokenizer(backend, format), ChatConfig(first, before, after, last[:-1], reply_prefix)


def _template(repository: Repository) -> str:
    if path := repository.file("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    for filename in ("chat_template.json", "tokenizer_config.json"):
        if isinstance(template := (repository.json(filename) or {}).get("chat_template"), str):
            return template
    raise InputError(f"{repository.name} has no chat template. Save the model's processor into that folder.")


def _export_inputs(folder: Path, card: TaskCard, format: ImageFormat, _: TextTokenizer) -> list[str]:
    if card.crop != 1:
        raise InputError(f"The task {card.name} has CROP {card.crop}, and this family's processor cannot crop.")
    side, tiled = format.size, card.resolution > format.size
    size = {"size": {"longest_edge": card.resolution}, "do_resize": True} if tiled else {}
    preprocessing.set_image_settings(folder, {"do_image_splitting": tiled, **size})
    notes = [f"Give a clip as {card.clips.frames} evenly spaced frames, each an image."] * (card.media == "video")
    if tiled and not card.enlarge:
        notes.append(
            f"The processor enlarges pictures to {card.resolution} pixels, and training did not. For a picture whose "
            f"long side is `n`, call it with `size={{'longest_edge': min(n, {card.resolution}, {side} * math.ceil(n / "
            f"{SLACK * side:g}))}}`, or with `do_image_splitting=False` if `n` is at most {SLACK * side:g}."
        )
    return notes


TYPES = {
    kind: Family(whole=Whole(_load, {"image": IMAGE, "text": TEXT}, f"{name}ForConditionalGeneration", _export_inputs))
    for kind, name in (("idefics3", "Idefics3"), ("smolvlm", "SmolVLM"))
}
