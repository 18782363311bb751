"""SigLIP, SigLIP 2 at a fixed resolution, and each of their towers alone."""

import json
from dataclasses import replace
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers

from uniperceiver.errors import InputError, reason_of
from uniperceiver.families import clip, preprocessing
from uniperceiver.families.family import Family, ImageTower, Pretrained, TextTower, Whole, block_config, sizes
from uniperceiver.families.towers import contrastive_model
from uniperceiver.families.weights import Checkpoint, Names, Weights
from uniperceiver.files import read_json, write_json
from uniperceiver.hub import Repository
from uniperceiver.inputs.formats import ImageFormat, TextFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import TaskCard

_IMAGE_ENDS = {
    "embeddings.spatial": "vision_model.embeddings.position_embedding.weight",
    "embeddings.patches": "vision_model.embeddings.patch_embedding",
    "head.norm": "vision_model.post_layernorm",
}
_POOL = {
    "head.attention.out": "vision_model.head.attention.out_proj",
    "head.attention.norm": "vision_model.head.layernorm",
    "head.attention.mlp.up": "vision_model.head.mlp.fc1",
    "head.attention.mlp.down": "vision_model.head.mlp.fc2",
}
UNPOOLED = Names("vision_model.", "encoder.layers", clip.BLOCK, _IMAGE_ENDS)
IMAGE = UNPOOLED._replace(ends=_IMAGE_ENDS | _POOL)
TEXT = clip.TEXT._replace(ends={**clip.TEXT.ends, "head.projection": "text_model.head"})
FORMAT = ImageFormat(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), resize="squash")


def image_tower(repository: Repository, size: int | None) -> ImageTower:
    name, theirs = repository.name, getattr(whole := repository.config(), "vision_config", whole)
    config, format = preprocessing.image_config(repository, theirs, FORMAT, size)
    pools = getattr(theirs, "vision_use_head", True)
    config = replace(config, lead_tokens=0, embed_norm=False, pool="attention" if pools else "mean")

    def read() -> Weights:
        stored, width = Checkpoint.of(repository, IMAGE.prefix), theirs.hidden_size
        weights = stored.take(IMAGE if pools else UNPOOLED, theirs.num_hidden_layers)
        weights["embeddings.spatial"] = stored.positions(weights["embeddings.spatial"], config.size // config.patch)
        for kind in ("weight", "bias") if pools else ():
            packed = stored[f"head.attention.in_proj_{kind}"]
            weights |= {f"head.attention.q.{kind}": packed[:width], f"head.attention.kv.{kind}": packed[width:]}
        return weights | ({"head.attention.query": stored["head.probe"][0]} if pools else {})

    return ImageTower(*sizes(name, theirs), read, config, format)


def text_tower(repository: Repository) -> TextTower:
    name, theirs = repository.name, getattr(whole := repository.config(), "text_config", whole)
    # Its config inherits CLIP's ids. Its texts end in the token that pads them.
    theirs.eos_token_id, theirs.bos_token_id = theirs.pad_token_id, None
    config = replace(preprocessing.text_config(theirs, block_config(name, theirs)), causal=False)
    tokenizer = _tokenizer(repository, config.max_length) if preprocessing.has_tokenizer(repository) else None

    def read() -> Weights:
        return Checkpoint.of(repository, TEXT.prefix).take(TEXT, theirs.num_hidden_layers)

    return TextTower(*sizes(name, theirs), read, config, tokenizer)


def _tokenizer(repository: Repository, length: int) -> TextTokenizer:
    """SigLIP's own tokenizer class needs sentencepiece and has no `tokenizers` form, so read tokenizer.json."""
    from transformers import PreTrainedTokenizerFast

    if repository.file("tokenizer.json") is None:
        raise InputError(f"{repository.name} has no tokenizer.json. Copy it from the model that this was tuned from.")
    try:
        source = PreTrainedTokenizerFast.from_pretrained(repository.settings)
    except Exception as error:  # `tokenizers` raises the bare class.
        raise InputError(f"Could not load the tokenizer of {repository.name}: {reason_of(error)}") from error
    end, pad = source.eos_token_id, source.pad_token_id
    if end is None or pad is None:
        raise InputError(f"The tokenizer_config.json of {repository.name} must name an eos_token and a pad_token.")
    backend = Tokenizer.from_str(source.backend_tokenizer.to_str())
    if isinstance(backend.model, models.Unigram) and backend.normalizer is not None:
        # The sentencepiece class drops all punctuation, but the published tokenizer.json keeps these three marks.
        backend.normalizer = normalizers.Sequence([normalizers.Replace(Regex("[/<>]"), ""), backend.normalizer])
    # SigLIP 2 was trained on lower case, which its tokenizer.json does not say.
    theirs = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *theirs])
    return TextTokenizer(backend, TextFormat(end_id=end, marker_id=end, pad_to=length, pad_id=pad))


def _load(repository: Repository) -> Pretrained:
    start = contrastive_model(image_tower(repository, None), text_tower(repository))
    stored = Checkpoint.of(repository, TEXT.prefix)
    bias = stored["logit_bias"].item() if "logit_bias" in stored else None
    cards = tuple(replace(card, logit_bias=bias) for card in start.config.tasks)
    return replace(start, config=replace(start.config, tasks=cards))


def _export_inputs(folder: Path, card: TaskCard, format: ImageFormat, tokenizer: TextTokenizer) -> list[str]:
    """The exported tokenizer cleans texts as ours does. Only the plain class takes that from tokenizer.json."""
    normalizer = json.loads(tokenizer.backend.to_str())["normalizer"]
    changes = {
        "tokenizer.json": {"normalizer": normalizer},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for filename, change in changes.items():
        write_json(folder / filename, read_json(folder / filename) | change)
    padding = f'Tokenize with `padding="max_length", max_length={tokenizer.format.pad_to}`, as SigLIP was trained.'
    return [padding, *preprocessing.export_view(folder, card, format, tokenizer)]


_WHOLE = Whole(_load, {"image": IMAGE, "text": TEXT}, "SiglipModel", _export_inputs)
TYPES = {
    "siglip": Family(image_tower, text_tower, _WHOLE),
    "siglip_vision_model": Family(image=image_tower),
    "siglip_text_model": Family(text=text_tower),
}
