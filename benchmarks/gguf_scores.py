"""Scores a fields task here, and as GGUF files in llama.cpp's server, which must be on PATH.

python benchmarks/gguf_scores.py runs/receipts receipts/val.jsonl
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import servers

from uniperceiver import Predictor, export_task
from uniperceiver.data import Record
from uniperceiver.fields.confidence import Extraction
from uniperceiver.fields.scores import field_scores, judge
from uniperceiver.inference.inputs import records_to_score
from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.tiles import stretch_to_grid
from uniperceiver.model import evaluating
from uniperceiver.tasks import Fields

SLOTS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--as", dest="task")
    parser.add_argument("--int8", action="store_true", help="q8_0 in place of f16")
    parser.add_argument("--stretch", action="store_true", help="for builds that pad a picture to its grid of tiles")
    parser.add_argument("--limit", type=int, help="score only the first so many documents")
    options = parser.parse_args()
    predictor, records = (
        Predictor.from_pretrained(options.model),
        records_to_score(Fields, options.data)[: options.limit],
    )
    task = predictor.fields_task(None, options.task)
    task.known = None  # Known values stay with the run, so neither side gets them.

    def read(record: Record) -> Extraction:
        image = load_image(record.files[0])
        image = (
            stretch_to_grid(image, predictor.processor.image_format, task.card.resolution) if options.stretch else image
        )
        most = task.card.decoding.max_tokens
        reply = client.chat.completions.create(model="", messages=servers.about(image), temperature=0, max_tokens=most)
        try:
            return Extraction(json.loads(reply.choices[0].message.content or ""), {}, "stop")
        except ValueError:
            return Extraction({}, {}, "length")

    with TemporaryDirectory() as scratch, ThreadPoolExecutor(SLOTS) as pool:
        export_task(options.model, scratch, task=task.card.name, format="gguf", int8=options.int8)
        client = servers.llama_cpp(Path(scratch), SLOTS, 2048)
        found = list(pool.map(read, records))
    theirs = field_scores([judge(each, task.truth(record)) for each, record in zip(found, records, strict=True)])
    with evaluating(predictor.model):
        own = task.evaluate(predictor.model, records).metrics
    scores = {
        name: {key: each[key] for key in ("accuracy", "exact")} for name, each in (("ours", own), ("llama.cpp", theirs))
    }
    print(json.dumps(scores | {"n": len(records), "not_json": sum(x.finish_reason != "stop" for x in found)}))


if __name__ == "__main__":
    main()
