"""A tiny project on disk: data for every kind of task, and a config that trains on it in a second."""

import json

import av
import numpy as np
import yaml
from PIL import Image

from uniperceiver.config import load_config, train

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}

TASKS = {
    "caption": {"TYPE": "caption", "DATA": "captions.jsonl", "DECODE": {"MAX_TOKENS": 8, "BEAMS": 2}},
    "retrieval": {"TYPE": "retrieval", "DATA": "captions.jsonl"},
    "classification": {"TYPE": "classification", "DATA": "classes"},
    "vqa": {"TYPE": "vqa", "DATA": "questions.jsonl"},
    "masked_words": {"TYPE": "masked_words", "DATA": "text.txt", "MAX_LENGTH": 12},
    "text_classification": {
        "TYPE": "text_classification",
        "DATA": "reviews.csv",
        "LABELS": ["0", "1"],
        "LABEL_TEXTS": ["bad", "good"],
    },
    "video_classification": {
        "TYPE": "classification",
        "DATA": "clips.jsonl",
        "VIDEO": {"FRAMES": 2, "VIEWS": 2, "CROPS": 3},
    },
    "video_caption": {"TYPE": "caption", "DATA": "clips.jsonl", "VIDEO": {"FRAMES": 2}, "DECODE": {"MAX_TOKENS": 8}},
    "video_retrieval": {"TYPE": "retrieval", "DATA": "clips.jsonl", "VIDEO": {"FRAMES": 2, "RANDOM_OFFSET": True}},
}


def write_data(root):
    noise = np.random.default_rng(0)
    captions, questions, clips = [], [], []

    def picture(colour):
        return np.clip(COLOURS[colour] + noise.normal(0, 15, (16, 24, 3)), 0, 255).astype(np.uint8)

    for colour in COLOURS:
        (root / "classes" / colour).mkdir(parents=True)
        for index in range(8):
            file, split = f"classes/{colour}/{index}.png", "train" if index < 6 else "val" if index == 6 else "test"
            Image.fromarray(picture(colour)).save(root / file)
            captions.append(
                {"file": file, "split": split, "captions": [f"a {colour} wall", f"a wall painted {colour}"]}
            )
            questions.append({"file": file, "split": split, "question": "what colour is it?", "answer": colour})
            questions.append({"file": file, "split": split, "question": "what is it?", "answer": "wall"})
        for split in ("train", "test"):
            with av.open(root / f"{colour}_{split}.mp4", "w") as container:
                stream = container.add_stream("mpeg4", 10)
                stream.width, stream.height = 24, 16
                for _ in range(4):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(colour), "rgb24")))
                container.mux(stream.encode())
            clips.append(
                {"file": f"{colour}_{split}.mp4", "split": split, "label": colour, "caption": f"a {colour} wall"}
            )
    for name, rows in {"captions": captions, "questions": questions, "clips": clips}.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "text.txt").write_text("".join(f"the sky is blue and the grass is green {n}\n" for n in range(30)))
    reviews = [
        f"{a} {b} was {word},{label}" for a in "abcdef" for b in "uvwxyz" for label, word in enumerate(["dull", "fun"])
    ]
    (root / "reviews.csv").write_text("\n".join(["sentence,label", *reviews]))


def write_config(data, folder, tasks):
    config = {
        "DATA_ROOT": str(data),
        "OUTPUT_DIR": str(folder / "run"),
        "MODEL": {
            "DEVICE": "cpu",
            "WIDTH": 32,
            "DEPTH": 2,
            "HEADS": 2,
            "MLP_RATIO": 2,
            "IMAGE": {"SIZE": 16, "PATCH": 8},
        },
        "MOE": {"ROUTER": "attribute", "NUM_EXPERTS": 3},
        "TASKS": {name: {"BATCH_SIZE": 8, **TASKS[name]} for name in tasks},
        "SOLVER": {"MAX_ITER": 4, "WARMUP_ITERS": 2, "BASE_LR": 5e-3, "LOG_PERIOD": 1},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "config.yaml"


def configure(data, folder, tasks, overrides=""):
    return load_config(
        write_config(data, folder, tasks), overrides.split() if isinstance(overrides, str) else overrides
    )


def run(data, folder, tasks, overrides="", **options):
    """Train into `folder / "run"`, and return the scores."""
    return train(configure(data, folder, tasks, overrides), **options)


def logged(folder):
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
