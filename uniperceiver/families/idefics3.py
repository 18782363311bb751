"""Vision-language models of the Idefics3 and SmolVLM family: a SigLIP tower, a connector and a Llama."""

from dataclasses import replace
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families import llama, preprocessing
from uniperceiver.families.conversion import Checkpoint
from uniperceiver.families.pretrained import Pretrained
from uniperceiver.families.repository import Repository
from uniperceiver.families.source import ImageSource, TextSource, Weights, activation, refuse
from uniperceiver.families.towers import join_towers
from uniperceiver.families.vision import siglip_ends
from uniperceiver.inputs.formats import ChatFormat, ImageFormat, TextFormat
from uniperceiver.inputs.template import render
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ChatConfig, ImageConfig, TowerConfig

MODEL_TYPES = ("idefics3", "smolvlm")
_HALF = (0.5, 0.5, 0.5)
_AROUND_IMAGE, _WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"
_PICTURE = (
    "{% for row in range(rows) %}{% for column in range(columns) %}"
    "<fake_token_around_image><row_{{ row + 1 }}_col_{{ column + 1 }}>{{ tile }}"
    "{% endfor %}{{ '\\n' }}{% endfor %}{{ '\\n' if rows }}"
    "<fake_token_around_image><global-img>{{ tile }}<fake_token_around_image>"
)


def load_idefics3(repository: Repository) -> Pretrained:
    whole, name = repository.config("image", MODEL_TYPES), repository.name
    theirs = whole.text_config
    refuse(name, {f"its language model is {theirs.model_type}, not llama": theirs.model_type != "llama"})
    tokenizer, chat = _read_template(repository)
    text = llama.text_config(name, theirs, tied=whole.tie_word_embeddings)
    text = replace(text, end_id=tokenizer.format.end_id, marker_id=tokenizer.format.marker_id)

    def read() -> Weights:
        return llama.weights(Checkpoint(name, repository.tensors(), "model.text_model"), text, depth)

    depth = theirs.num_hidden_layers
    reading = TextSource(name, theirs.hidden_size, depth, theirs.num_attention_heads, read, text, tokenizer)
    start = join_towers(_image_source(repository, whole), reading)
    return replace(start, config=replace(start.config, chat=chat, temperatures=()))


def _image_source(repository: Repository, whole: Any) -> ImageSource:
    name, theirs, depth = repository.name, whole.vision_config, whole.vision_config.num_hidden_layers
    usual = ImageFormat(theirs.image_size, _HALF, _HALF, "squash", "lanczos", longest_edge=4 * theirs.image_size)
    format = preprocessing.image_format(repository, usual)
    tower = TowerConfig(
        mlp_ratio=theirs.intermediate_size / theirs.hidden_size,
        activation=activation(name, theirs.hidden_act),
        norm_eps=theirs.layer_norm_eps,
    )
    config = ImageConfig(
        format.size, theirs.patch_size, tower=tower, lead_tokens=0, embed_norm=False, connector=whole.scale_factor
    )

    def read() -> Weights:
        stored = Checkpoint(name, repository.tensors(), "model.vision_model")
        side = theirs.image_size // theirs.patch_size
        weights = stored.blocks(depth) | siglip_ends(stored, side)
        weights["embeddings.spatial"] = weights["embeddings.spatial"][_position_ids(side, config.size // config.patch)]
        return weights | {"connector.projection.weight": stored["model.connector.modality_projection.proj.weight"]}

    return ImageSource(name, theirs.hidden_size, depth, theirs.num_attention_heads, read, config, format)


def _position_ids(side: int, grid: int) -> Tensor:
    """The row of a `side` x `side` table that each patch takes. Rounding makes it differ from a plain count."""
    places = torch.bucketize(
        torch.arange(grid) * (1 / torch.tensor(grid)), torch.arange(1 / side, 1, 1 / side), right=True
    )
    return (places[:, None] * side + places).flatten()


def _read_template(repository: Repository) -> tuple[TextTokenizer, ChatConfig]:
    """The tokenizer with the source's template, and the ids around the parts of one exchange about an image."""
    source = TextTokenizer.source(repository.name, repository.revision)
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
