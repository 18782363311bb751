"""Fuzz the annotation readers: python tests/fuzz_readers.py --seconds 600

Each case is a function of its seed. A table saved in a random style must give back its records; a damaged file may
raise InputError and nothing else.
"""

import argparse
import csv
import io
import json
import logging
import random
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

from uniperceiver.data.class_names import read_label_names
from uniperceiver.data.formats.published import read_caption_results
from uniperceiver.data.read import read_records
from uniperceiver.data.records import Source
from uniperceiver.errors import InputError

WORDS = [
    "a",
    "dog",
    "café",
    "it's",
    '"red"',
    '6"',
    "x,y",
    "one, two",
    "a;b",
    "a|b",
    "t\tab",
    "li\nne",
    "007",
    "#1",
    "€",
]
WORDS += ["null", "image", "caption", "[sic]", "back\\slash", "NA"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]
JUNK = [*(bytes([byte]) for byte in b'",;|\t\n\r\0[]{}:#\\/ \xff\xe9'), b"null", b".jpg", b"..", b"\\ud800", b"\\u0000"]
JUNK += [b"[" * 2000, b"9" * 5000, b"\xef\xbb\xbf", b"\xc2\xb2", b"train", b"label", b"x" * 300]
VALUES = [None, True, 0, -1, 1.5, "", " ", "a.jpg", "/", "..", "\ud800", "train", [], {}, [[]], [None], [{}], ["a", 1]]
VALUES += [{"raw": []}, {"tokens": [1]}, {"a.jpg": {}}, [["a.jpg", "b"], []], "x" * 300 + ".jpg"]
DOCUMENTS = [
    {
        "images": [{"id": 1, "file_name": "a.jpg", "file_path": "images"}],
        "annotations": [{"image_id": 1, "caption": "x"}],
    },
    {"images": [{"filename": "a.jpg", "filepath": "images", "split": "val", "sentences": [{"raw": "A dog."}]}]},
    {"database": {"a": {"subset": "training", "annotations": {"label": "dog"}}}},
    {
        "data_subtype": "val2014",
        "questions": [{"question_id": 1, "image_id": 2, "question": "What?"}],
        "annotations": [{"question_id": 1, "answers": [{"answer": "dog"}]}],
    },
    {"phrase": {"1": ["a dog"]}, "subset": {"1": "images"}},
    {"a.jpg": ["A dog runs.", "A dog."], "b.jpg": "A cat sits."},
    {"1": {"image": "a.jpg", "label": "dog"}},
    {"dog": ["a.jpg"], "cat": ["b.jpg"]},
    {"columns": ["image", "label"], "data": [["a.jpg", "dog"]]},
    {"image": ["a.jpg", "b.jpg"], "caption": ["A dog.", "A cat."]},
    {"train": [{"image": "a.jpg", "question": "What?", "answers": ["dog"]}], "val": []},
    [{"image_id": 1, "caption": "A dog."}, {"image_id": "2", "caption": ["A cat."]}],
    {"0": ["n01440764", "tench"], "1": ["n02102040", "springer"]},
    [{"image": "a.jpg", "conversations": [{"from": "human", "value": "<image>Who?"}, {"from": "gpt", "value": "I"}]}],
    [
        {
            "images": ["a.jpg"],
            "messages": [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]},
                {"role": "assistant", "content": "I"},
            ],
        }
    ],
    [{"id": 1, "data": {"image": "a.jpg"}, "annotations": [{"result": [{"value": {"choices": ["dog"]}}]}]}],
]
TEXTS = [
    ("d.csv", 'image,caption,split\na.jpg,"A dog, ""running""",train\nb.jpg,"[\'A cat\', \'Cats\']",val\n'),
    ("d.csv", "filename, cat, dog\na.jpg, 0, 1\nb.jpg, 1, 0\n"),
    ("d.csv", "label,youtube_id,time_start,time_end\n['run'],a,1,11\n"),
    ("d.csv", "a.jpg;dog\nb.jpg;cat\n"),
    ("d.tsv", 'index\tsentence1\tsentence2\tlabel\n0\t"It rains.\tIt is wet.\tentailment\n'),
    ("d.tsv", "gj04\t1\t\tThey left.\ngj04\t0\t*\tLeft they.\n"),
    ("d.txt", "a.jpg#0\tA dog runs .\na.jpg#1\tA dog .\n"),
    ("d.txt", "images/a.jpg 0\nimages/b.jpg 1\n"),
    ("d.txt", "what is in the image1 ?\ndog\n"),
    ("d.txt", "n01440764\ttench\nn02102040\tspringer\n"),
    ("d.jsonl", '{"image": "a.jpg", "caption": "A dog."}\n{"image": "b.jpg", "caption": ["A cat."]}\n'),
]


def round_trip(seed, folder):
    """Write random captions with the standard library, in a random style, and read them back."""
    rng = random.Random(seed)
    rows = [
        (f"{rng.choice(['a', 'b c', 'é', '1.5', 'x,y'])}.jpg", " ".join(rng.choices(WORDS, k=rng.randint(1, 6))))
        for _ in range(rng.randint(1, 8))
    ]
    file_key = rng.choice(["image", "File Name", "IMAGE_PATH", "img", "filename"])
    caption_key = rng.choice(["caption", "Caption ", "TEXT", "Description", "Caption (English)"])
    objects = [{file_key: name, caption_key: caption, "width": "640"} for name, caption in rows]
    style = rng.choice(["csv", "csv", "jsonl", "json"])
    if style == "csv":
        stream = io.StringIO()
        keys, quoting = rng.sample(list(objects[0]), 3), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.DictWriter(stream, keys, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator="\n")
        stream.write(rng.choice(["", "Photo captions\n\n", 'The "best" photos, 2024\n', "\n"]))
        writer.writeheader()
        for row in objects:
            writer.writerow(row)
            stream.write(rng.choice(["", "", "\n"]))
        text = stream.getvalue()
    elif style == "jsonl":
        text = "\n".join(json.dumps(row, ensure_ascii=rng.random() < 0.5) for row in objects)
    else:
        text = json.dumps(objects, indent=rng.choice([None, 2]), ensure_ascii=False)
    path = folder / f"round_trip.{style}"
    path.write_bytes(text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(ENCODINGS)))
    expected = {}
    for name, caption in rows:
        expected[name] = (*expected.get(name, ()), caption)
    records = read_records(Source(path), rng.choice([None, "captions"]))
    assert [(record.file.name, record.captions) for record in records] == list(expected.items()), text


def _mutated(value, rng):
    if rng.random() < 0.08:
        return rng.choice(VALUES)
    if isinstance(value, dict):
        return {key: _mutated(item, rng) for key, item in value.items() if rng.random() > 0.05}
    if isinstance(value, list):
        return [_mutated(item, rng) for item in value * rng.choice([1, 1, 2])]
    return value


def damage(seed, folder):
    """Read a damaged file in every way. Whatever comes back must be complete."""
    rng = random.Random(seed)
    if rng.random() < 0.5:
        name, text, edits = "d.json", json.dumps(_mutated(rng.choice(DOCUMENTS), rng)), rng.choice([0, 0, 0, 1])
    else:
        (name, text), edits = rng.choice(TEXTS), rng.randint(0, 5)
    data = bytearray(text.encode(rng.choice(["utf-8"] * 9 + ["utf-16"])))
    for _ in range(edits):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 0, 1, 5, 100])] = rng.choice([b"", *JUNK])
    path = folder / name
    path.write_bytes(data)
    (folder / "images").mkdir(exist_ok=True)
    (folder / "images" / "a.jpg").touch()
    for need in (None, rng.choice(["captions", "label", "question", "fields", "text", "labelled_text"])):
        split = rng.choice([None, None, None, "train", name])
        columns = rng.choice([{}] * 6 + [{"captions": "label"}, {"file": "image"}, {"texts": "image,caption"}])
        with suppress(InputError):
            records = read_records(Source(path, None, split, columns, rng.choice([None] * 5 + [path])), need)
            assert records
            for record in records:
                said = record.captions or record.label or record.question or record.fields is not None
                assert record.texts or record.conversation or (record.file and said)
                for text in (*record.captions, *record.answers, *record.texts):
                    assert text.encode() and (record.conversation or text == text.strip())
    for read in (read_label_names, read_caption_results):
        with suppress(InputError):
            assert read(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the first case")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    seed, end, failures = args.seed, time.monotonic() + args.seconds, set()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "data"
        folder.mkdir()
        while time.monotonic() < end:
            for case in (round_trip, damage):
                try:
                    case(seed, folder)
                except Exception as error:
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    if (frame.filename, frame.lineno) not in failures:
                        failures.add((frame.filename, frame.lineno))
                        print(f"{case.__name__}, seed {seed}:\n{traceback.format_exc(-3)[-1500:]}", flush=True)
            seed += 1
    print(f"{seed - args.seed} seeds, {len(failures)} distinct failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
