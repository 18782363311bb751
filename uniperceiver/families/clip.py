"""CLIP, and each of its towers alone."""

from dataclasses import replace

from tokenizers import decoders

from uniperceiver.families import preprocessing
from uniperceiver.families.family import Family, ImageTower, Pretrained, TextTower, Whole, block_config, sizes
from uniperceiver.families.towers import contrastive_model
from uniperceiver.families.weights import Checkpoint, Names, Weights
from uniperceiver.hub import Repository
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.inputs.tokenizer import TextTokenizer

BLOCK: dict[str, str | tuple[str, ...]] = {
    "norm1": "layer_norm1",
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": "self_attn.out_proj",
    "norm2": "layer_norm2",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
}
_IMAGE_ENDS = {
    "embeddings.lead": "vision_model.embeddings.class_embedding",
    "embeddings.spatial": "vision_model.embeddings.position_embedding.weight",
    "embeddings.patches": "vision_model.embeddings.patch_embedding",
    "embeddings.norm": "vision_model.pre_layrnorm",
    "head.norm": "vision_model.post_layernorm",
    "head.projection": "visual_projection",
}
_TEXT_ENDS = {
    "embeddings.words": "text_model.embeddings.token_embedding.weight",
    "embeddings.positions": "text_model.embeddings.position_embedding.weight",
    "head.norm": "text_model.final_layer_norm",
    "head.projection": "text_projection",
    "logit_scale": "logit_scale",
}
IMAGE = Names("vision_model.", "encoder.layers", BLOCK, _IMAGE_ENDS, unbiased=("patches", "projection"))
TEXT = Names("text_model.", "encoder.layers", BLOCK, _TEXT_ENDS, unbiased=("projection",))
_FORMAT = ImageFormat(
    mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711), crop_rounding="down"
)


def image_tower(repository: Repository, size: int | None) -> ImageTower:
    name, theirs = repository.name, getattr(whole := repository.config(), "vision_config", whole)
    config, format = preprocessing.image_config(repository, theirs, _FORMAT, size)

    def read() -> Weights:
        stored = Checkpoint.of(repository, IMAGE.prefix)
        weights = stored.take(IMAGE, theirs.num_hidden_layers)
        positions = weights["embeddings.spatial"]  # Our class token has no position, so its own is added to it.
        spatial = stored.positions(positions[1:], config.size // config.patch)
        return weights | {"embeddings.lead": weights["embeddings.lead"] + positions[:1], "embeddings.spatial": spatial}

    return ImageTower(*sizes(name, theirs), read, config, format)


def text_tower(repository: Repository) -> TextTower:
    name, theirs = repository.name, getattr(whole := repository.config(), "text_config", whole)
    if tokenizer := preprocessing.tokenizer(repository):
        # transformers turns the end-of-word marks into spaces outside the backend.
        tokenizer.backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace("</w>", " ")])
        tokenizer = TextTokenizer(tokenizer.backend, replace(tokenizer.format, start_id=tokenizer.format.marker_id))
    config = preprocessing.text_config(theirs, block_config(name, theirs))
    if theirs.eos_token_id == 2:  # The first configs held wrong ids, which transformers knows by this one.
        config = replace(config, end_id=theirs.vocab_size - 1, marker_id=theirs.vocab_size - 2)

    def read() -> Weights:
        return Checkpoint.of(repository, TEXT.prefix).take(TEXT, theirs.num_hidden_layers)

    return TextTower(*sizes(name, theirs), read, config, tokenizer)


def _load(repository: Repository) -> Pretrained:
    return contrastive_model(image_tower(repository, None), text_tower(repository))


_WHOLE = Whole(_load, {"image": IMAGE, "text": TEXT}, "CLIPModel", preprocessing.export_view)
TYPES = {
    "clip": Family(image_tower, text_tower, _WHOLE),
    "clip_vision_model": Family(image=image_tower),
    "clip_text_model": Family(text=text_tower),
}
