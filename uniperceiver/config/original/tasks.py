"""One entry of the original's `TASKS` as our task keys, with the places of its data."""

from collections.abc import Mapping
from posixpath import join
from typing import Any, NamedTuple

from uniperceiver.config.original.keys import OldKeys
from uniperceiver.config.original.model import frame_positions, text_positions
from uniperceiver.families.original.names import temperature_name
from uniperceiver.model import Media


class Kind(NamedTuple):
    type: str
    media: Media
    temperature: str
    """The one that it usually has."""


KINDS = {
    "image_classification": Kind("classification", "image", "logit_scale_img_cls"),
    "video_classification": Kind("classification", "video", "logit_scale_video_cls"),
    "image_retrieval": Kind("retrieval", "image", "logit_scale_retrieve"),
    "video_retrieval": Kind("retrieval", "video", "logit_scale_retrieve"),
    "image_caption": Kind("caption", "image", "logit_scale_caption"),
    "video_caption": Kind("caption", "video", "logit_scale_caption"),
    "text_mlm": Kind("masked_words", "text", "logit_scale_text_mlm"),
    "text_classification": Kind("text_classification", "text", "logit_scale_text_mlm"),
}

_ENTAILMENT = {"not_entailment": "no", "entailment": "yes"}
# The prompt, and the answer for each label of GLUE's files.
_GLUE = {
    "SST-2": ("{a} {end} it is {mask} .", {"0": "bad", "1": "wonderful"}),
    "CoLA": ("{a} this is {mask} .", {"0": "incorrect", "1": "correct"}),
    "RTE": ("{a_bare} ? {end} it is {mask} , {b}", _ENTAILMENT),
    "QNLI": ("{a_bare} {end} it is {mask} , {b}", _ENTAILMENT),
    "MRPC": ("{a_bare} . {mask} , {b}", {"0": "no", "1": "yes"}),
    "QQP": ("{a_bare} {end} {mask} , {b}", {"0": "no", "1": "yes"}),
    "MNLI": ("{a} {mask} , {b}", {"contradiction": "no", "neutral": "maybe", "entailment": "yes"}),
}

# The training, validation and test annotations of each DATASET_NAME.
_FILES = {
    "MSCOCO": [f"captions_{part}.json" for part in ("train113k", "val5k", "test5k")],
    "FLICKR": [f"all_data_final_{part}_2014.jsonline" for part in ("train", "val_set0", "test_set0")],
    "MSVD": [f"caption_msvd_{part}_cocostyle.json" for part in ("train", "val", "test")],
    "MSRVTT": [f"caption_msrvtt_1k_{part}_cocostyle.json" for part in ("train", "val", "test")],
    "IMAGENET1K": ["train.txt", "val.txt", "val.txt"],
}

# The original keeps its augmentation in code. These are the usual recipes, not a translation.
_AUGMENT: dict[str, dict[str, Any]] = {
    "image": {"MIN_SCALE": 0.08, "FLIP": 0.5, "AUTO_AUGMENT": "rand-m9-mstd0.5-inc1", "ERASE": 0.25},
    "video": {"MIN_SCALE": 0.5, "FLIP": 0.5},
}


def task_keys(old: OldKeys, kind: Kind, label_sets: Mapping[str, str]) -> dict[str, Any]:
    """`label_sets` holds the file of each shared target."""
    length, positions = old.get("MODEL.MAX_SEQ_LEN", -1, low=-1), text_positions(old)
    weight, targets = old.get("DATALOADER.SAMPLING_WEIGHT", 1.0), old.get("DATASETS.TARGET_SET", [])
    keys = {
        "TYPE": kind.type,
        "WEIGHT": weight if old.get("DATASETS.TRAIN", "") else 0.0,
        "BATCH_SIZE": old.get("DATALOADER.TRAIN_BATCH_SIZE", 32, low=1),
        "EVAL_BATCH_SIZE": old.get("DATALOADER.TEST_BATCH_SIZE", 32, low=1),
        "TRAIN_FRACTION": old.get("DATALOADER.DATA_PERCENTAGE", 1.0),
        "LOSS_WEIGHT": old.get("LOSSES.LOSS_WEIGHT", 1.0),
        "LABEL_SMOOTHING": _smoothing(old),
        "MAX_LENGTH": min(length, positions) if length > 0 else positions,
        "TEMPERATURE": temperature_name(old.get("MODEL.TEMP_NAME", kind.temperature)),
        **_data_keys(old, kind),
    }
    old.accept("LOSSES.REDUCTION", "mean")
    if kind.media != "text":
        keys |= _visual_keys(old, kind)
    if kind.type == "classification":
        keys["LABEL_SET"] = next((label_sets[name] for name in targets if name in label_sets), None)
        keys |= _augment_keys(old, kind)
    if kind.type == "caption":
        keys |= {
            "CAPTIONS_PER_IMAGE": old.get("DATALOADER.SEQ_PER_SAMPLE", 1, low=1),
            "DECODE.BEAMS": old.get("DECODE_STRATEGY.BEAM_SIZE", 1, low=1),
            "DECODE.LENGTH_PENALTY": old.get("DECODE_STRATEGY.LEN_PENALTY", 0.0),
            "DECODE.MAX_TOKENS": min(old.get("MODEL.EVAL_MAX_SEQ_LEN", 17, low=1), positions),
        }
    if kind.type == "text_classification" and (glue := _GLUE.get(old.get("DATASETS.DATASET_NAME", "").split("_")[0])):
        keys |= {"TEMPLATE": glue[0], "LABELS": list(glue[1]), "LABEL_TEXTS": list(glue[1].values())}
    return keys


def _smoothing(old: OldKeys) -> float:
    losses = old.get("LOSSES.NAMES", [])
    if "SoftTargetCrossEntropy" in losses:
        return old.get("DATALOADER.MIXUP_LABEL_SMOOTHING", 0.1)
    return 0.0 if "CrossEntropy" in losses else old.get("LOSSES.LABELSMOOTHING", 0.1)


def _visual_keys(old: OldKeys, kind: Kind) -> dict[str, Any]:
    classifies = kind.type == "classification"
    offsets = [old.get(f"MODEL.{section}POS_RANDOM", True) for section in ("", "VIDEO_EMBED.")]
    keys: dict[str, Any] = {"CROP": 224 / 256 if classifies else 1.0, "VIDEO.RANDOM_OFFSET": all(offsets)}
    if not classifies:
        old.accept("DATALOADER.TRANSFORM", "clip_transforms")
    if kind.media == "video":
        frames = min(8 if classifies else 4, frame_positions(old))
        keys["VIDEO.FRAMES"] = old.get("DATALOADER.FRAMES_PER_CLIP", frames, low=1)
        keys["VIDEO.STRIDE"] = old.get("DATALOADER.STRIDE", 32)
        keys["VIDEO.VIEWS"] = old.get("INFERENCE.NUM_VIEWS", 1, low=1)
    if kind.media == "video" and classifies:
        keys["VIDEO.INTERLEAVE"] = old.get("DATALOADER.MULTI_VEIW_NUM", 1, low=1)
        keys["VIDEO.CONSECUTIVE"] = old.get("DATALOADER.MULTI_VEIW", "v0") == "v1"
        keys["VIDEO.CROPS"] = 3
    return keys


def _augment_keys(old: OldKeys, kind: Kind) -> dict[str, Any]:
    keys = _AUGMENT[kind.media] | {
        "MIXUP": old.get("DATALOADER.MIXUP", 0.0),
        "CUTMIX": old.get("DATALOADER.CUTMIX", 0.0),
        "MIX_PROBABILITY": old.get("DATALOADER.MIXUP_PROB", 1.0),
        "MIX_SWITCH": old.get("DATALOADER.MIXUP_SWITCH_PROB", 0.5),
    }
    return {f"AUGMENT.{name}": value for name, value in keys.items()}


def _data_keys(old: OldKeys, kind: Kind) -> dict[str, Any]:
    """A data set with no known layout is left without `DATA`, which only training and evaluation need."""
    name, folder = old.get("DATASETS.DATASET_NAME", ""), old.get("DATALOADER.ANNO_FOLDER", "")
    media = old.get("DATALOADER.FEATS_FOLDER", "") if kind.media != "text" else ""
    layout, own = name.upper().removesuffix("DATASET"), old.get("DATALOADER.ANNO_FILENAME", "")
    scored = [old.get(f"DATASETS.{part}", "") for part in ("VAL", "TEST")]
    files, folders, splits = _FILES.get(layout, [own] if own else []), [media] * 3, [""] * 3
    if layout == "IMAGENET1K":
        folders = [join(media, part) for part in ("train", "val", "val")]
    elif kind == KINDS["video_classification"]:
        files, splits = [old.get("DATALOADER.ANNO_FILE", "annotation.json")] * 3, ["train", "val", "val"]
    elif kind.type == "text_classification":
        files = [join(name, "processed", f"{part}.tsv") for part in ("train", "dev", "dev")]
    elif kind.type == "masked_words" and folder:
        files = [own]  # With no name, the folder of text files itself.

    # Nothing is ever held out of the original's training sets.
    keys: dict[str, Any] = {"VAL_FRACTION": 0.0}
    parts = ["", "VAL_", "TEST_"] if any(scored) else [""]
    for index, part in enumerate(parts[: len(files)]):
        index = min(index, 2 if scored[1] else 1)  # A task with only a VAL set takes its final scores there.
        keys[f"{part}DATA"] = join(folder, files[index])
        keys[f"{part}MEDIA"] = folders[index] or None
        keys[f"{part or 'TRAIN_'}SPLIT"] = splits[index] or None
    return keys
