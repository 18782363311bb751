"""Finds a family by its model type. A new family is a file like clip.py, and a line in `FAMILIES`."""

from typing import NoReturn

from uniperceiver.errors import InputError
from uniperceiver.families import bert, clip, gpt2, idefics3, llama, siglip, timm_vit, vit
from uniperceiver.families.family import Family, ImageTower, Pretrained, Whole, refuse
from uniperceiver.families.towers import join_towers
from uniperceiver.hub import Repository

FAMILIES: dict[str, Family] = {
    **vit.TYPES,
    **siglip.TYPES,
    **clip.TYPES,
    **idefics3.TYPES,
    **llama.TYPES,
    **gpt2.TYPES,
    **bert.TYPES,
}
_UNFIT = {
    "rotary positions over an image": ("dinov3_vit",),
    "relative position biases": ("beit", "data2vec-vision", "t5"),
    "windowed attention": ("swin", "swinv2"),
    "convolutional blocks": ("resnet", "convnext", "convnextv2"),
    "post-norm blocks": ("openai-gpt", "bart"),
    "images of varying shape": ("siglip2", "siglip2_vision_model"),
}


def whole_model(repository: Repository) -> Whole:
    """The family of a model that is to run by itself."""
    kind = repository.description().get("model_type")
    if (whole := FAMILIES.get(str(kind), Family()).whole) is None:
        raise InputError(
            f"{repository.name} is a {kind or 'timm or unknown'} model, which cannot run by itself here. These types "
            f"can: {_able('whole')}. A single tower goes into MODEL.INIT.IMAGE or MODEL.INIT.TEXT."
        )
    return whole


def load_towers(*, image: str | None = None, text: str | None = None, image_size: int | None = None) -> Pretrained:
    """The config, weights and preprocessing of a model whose towers compute what their sources do.

    `image` and `text` are Hugging Face ids or local folders, and `image` may be a timm name. A side that is not given
    stays in the shared tower. `image_size` defaults to that of the source's preprocessing. Sources that do not fit
    are refused before any weights are downloaded.
    """
    if image is None and text is None:
        raise InputError("Name a source for the image tower, for the text tower, or for both.")
    seeing, reading = None if image is None else _image_tower(image, image_size), None
    if text is not None:
        repository = Repository(text)
        reading = (_family(repository).text or _refuse(repository, "text"))(repository)
    return join_towers(seeing, reading, image_size)


def _image_tower(name: str, size: int | None) -> ImageTower:
    if timm_vit.is_timm_name(name):
        return timm_vit.image_tower(name, None, size)
    repository = Repository(name.removeprefix("hf-hub:").removeprefix("hf_hub:"))
    if "architecture" in repository.description():  # transformers writes `architectures`.
        return timm_vit.image_tower(repository.name, repository, size)
    return (_family(repository).image or _refuse(repository, "image"))(repository, size)


def _family(repository: Repository) -> Family:
    return FAMILIES.get(str(repository.description().get("model_type")), Family())


def _refuse(repository: Repository, modality: str) -> NoReturn:
    name, kind = repository.name, repository.description().get("model_type", "timm or unknown")
    refuse(name, {f"{kind} models have {what}": kind in kinds for what, kinds in _UNFIT.items()})
    raise InputError(
        f"{name} is a {kind} model, which cannot be the {modality} tower. These types can: {_able(modality)}."
    )


def _able(role: str) -> str:
    return ", ".join(kind for kind, family in FAMILIES.items() if getattr(family, role))
