"""From a checkpoint of the original and its config to a model that needs neither."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from uniperceiver.config.load import Config, load_config
from uniperceiver.config.original.tasks import KINDS
from uniperceiver.config.original.translate import is_original
from uniperceiver.config.tree import find_config, read_tree
from uniperceiver.errors import InputError
from uniperceiver.families.family import Pretrained
from uniperceiver.families.original.preprocessing import original_image_format, original_tokenizer
from uniperceiver.families.original.weights import read_original_weights, stored_temperatures
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import Media, ModelConfig, TaskCard
from uniperceiver.run.architecture import describe_model
from uniperceiver.run.build_tasks import build_card

_USUAL = "usual_"
# What the original's configs set for each type of task, beyond its defaults.
_USUAL_KEYS: dict[str, dict[str, float]] = {
    "caption": {
        "MODEL.MAX_SEQ_LEN": 30,
        "MODEL.EVAL_MAX_SEQ_LEN": 21,
        "DECODE_STRATEGY.BEAM_SIZE": 2,
        "DECODE_STRATEGY.LEN_PENALTY": 2.0,
    },
    "retrieval": {"MODEL.MAX_SEQ_LEN": 30},
    "masked_words": {"MODEL.MAX_SEQ_LEN": 128},
    "text_classification": {"MODEL.MAX_SEQ_LEN": 256},
}


def convert(
    checkpoint: Path,
    config_file: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    bpe: Path | None = None,
    add_visual_type: bool | None = None,
) -> tuple[UniPerceiver, UniPerceiverProcessor]:
    """The model with the config's tasks and, for each kind that those lack, one with the original's usual settings."""
    if not is_original(read_tree(find_config(str(config_file)))[0]):
        raise InputError(f"{config_file} is not a config of the original Uni-Perceiver: it has no MODEL.BERT.")
    usual = [
        f"TASKS.{_USUAL}{name}.{key}={value}"
        for name, kind in KINDS.items()
        for key, value in {"DATASETS.TASK_TYPE": name, **_USUAL_KEYS.get(kind.type, {})}.items()
    ]
    # Half-precision merging is a way to train, not a part of the model.
    config = load_config(config_file, [*usual, "SOLVER.FORCE_EXPERT_ADDING_FP16=False", *overrides])
    temperatures = stored_temperatures(checkpoint)
    tokenizer = original_tokenizer(bpe or (Path(config.TOKENIZER.BPE) if config.TOKENIZER.BPE else None))
    described = describe_original(config, tokenizer)
    needed = [card.temperature_name for card in described.tasks if not card.name.startswith(_USUAL)]
    described = replace(described, temperatures=tuple(dict.fromkeys([*temperatures, *needed])))
    add_visual_type = config.MODEL.ADD_VISUAL_TYPE if add_visual_type is None else add_visual_type
    model = UniPerceiver(described, read_original_weights(checkpoint, described, add_visual_type=add_visual_type))
    return model.eval(), UniPerceiverProcessor(original_image_format(described.image.size), tokenizer)


def describe_original(config: Config, tokenizer: TextTokenizer) -> ModelConfig:
    """The architecture and tasks of a translated config, without reading any of its data."""
    cards: list[TaskCard] = []
    for name, keys in config.TASKS.items():
        reads_text = keys.TYPE in ("masked_words", "text_classification")
        media: Media = "text" if reads_text else "video" if keys.VIDEO.FRAMES else "image"
        if not name.startswith(_USUAL) or all((card.kind, card.media) != (keys.TYPE, media) for card in cards):
            cards.append(build_card(config, name, media, tuple(keys.LABELS), Pretrained()))
    return describe_model(config, Pretrained(), cards, tokenizer)
