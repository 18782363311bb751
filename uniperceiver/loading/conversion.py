"""Whole models that transformers saved, converted once into a model folder in the hub's cache of assets."""

import hashlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import cached_assets_path
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.families.abilities import chat_cards, contrastive_cards
from uniperceiver.families.idefics3 import MODEL_TYPES, load_idefics3
from uniperceiver.families.pretrained import Pretrained
from uniperceiver.families.repository import Repository
from uniperceiver.families.text import text_source
from uniperceiver.families.towers import join_towers
from uniperceiver.families.vision import vision_source
from uniperceiver.files import checksum
from uniperceiver.loading import storage
from uniperceiver.loading.locating import Source
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import Network

CONVERSION = 2
"""Raise it when a conversion changes, so that cached folders are made again."""
FAMILIES = "SigLIP, SigLIP 2 at a fixed resolution, CLIP, and Idefics3 or SmolVLM"

logger = logging.getLogger(__name__)


def converted_folder(name: str) -> Path:
    """The model folder for a local folder, or for a hub id at a commit."""
    repository = Repository(name)
    kind = repository.description().get("model_type")
    if kind not in ("siglip", "clip", *MODEL_TYPES):
        raise InputError(
            f"{repository.name} is a {kind or 'timm or unknown'} model, which cannot run by itself here. These can: "
            f"{FAMILIES}. A single tower goes into MODEL.INIT.IMAGE or MODEL.INIT.TEXT."
        )
    label = Path(repository.name).name if repository.is_local else repository.name
    folder = cached_assets_path("uniperceiver", label) / f"{repository.revision or _stamp(repository)}-{CONVERSION}"
    if not (folder / storage.CONFIG).is_file():
        logger.info("Converting %s. This is done once.", repository.name)
        _write(load_outside(repository), repository, folder)
    return folder


def load_outside(repository: Repository) -> Pretrained:
    if repository.description()["model_type"] in MODEL_TYPES:
        start = load_idefics3(repository)
        return replace(start, config=replace(start.config, tasks=chat_cards(start)))
    start = join_towers(vision_source(repository, None), text_source(repository))
    if start.tokenizer is None:
        raise InputError(f"{repository.name} has no tokenizer files. Save the model's processor into that folder.")
    cards = contrastive_cards(start)
    return replace(start, config=replace(start.config, tasks=cards, temperatures=tuple(card.kind for card in cards)))


def _stamp(repository: Repository) -> str:
    """Changes whenever a file of a local folder does."""
    files = sorted(path for path in Path(repository.name).iterdir() if path.is_file())
    facts = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.blake2b(repr(facts).encode(), digest_size=20).hexdigest()


def _write(start: Pretrained, repository: Repository, folder: Path) -> None:
    assert start.tokenizer is not None
    weights = {name: _narrowest(value) for name, value in Network(start.config, start.weights).state_dict().items()}
    source = Source(repository.name, repository.revision, "-".join(map(checksum, repository.weight_files())))
    # Several ranks may convert at once. Each writes a folder of its own, and the first to finish keeps it.
    with TemporaryDirectory(dir=folder.parent) as scratch:
        own = Path(scratch, "model")
        storage.write(own, storage.Stored(start.config, weights, {}))
        UniPerceiverProcessor(start.image_format, start.tokenizer).save_pretrained(own)
        source.write(own)
        try:
            os.rename(own, folder)
        except OSError:
            if not (folder / storage.CONFIG).is_file():
                raise


def _narrowest(value: Tensor) -> Tensor:
    """Weights that were published in bf16 take no more room here."""
    return value.bfloat16() if value.bfloat16().float().equal(value) else value
