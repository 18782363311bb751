"""Scores a fields task here, and as GGUF files in llama.cpp's server or Ollama, which must be on PATH.

python benchmarks/gguf_scores.py runs/receipts receipts/val.jsonl
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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

SLOTS, CONTEXT = 2, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--as", dest="task")
    parser.add_argument("--int8", action="store_true", help="q8_0 in place of f16")
    parser.add_argument("--ollama", action="store_true", help="in place of llama-server")
    parser.add_argument("--stretch", action="store_true", help="for builds that pad a picture to its grid of tiles")
    parser.add_argument("--limit", type=int, help="score only the first so many documents")
    options = parser.parse_args()
    predictor = Predictor.from_pretrained(options.model)
    records, task = records_to_score(Fields, options.data)[: options.limit], predictor.fields_task(None, options.task)
    task.known, card = None, task.card  # Known values stay with the run, so neither side gets them.

    def read(record: Record) -> Extraction:
        image = load_image(record.files[0])
        if options.stretch:
            image = stretch_to_grid(image, predictor.processor.image_format, card.resolution)
        text = servers.ask(server, card.name, image, card.decoding.max_tokens).choices[0].message.content
        try:
            return Extraction(json.loads(text), {}, "stop")
        except ValueError:
            return Extraction({}, {}, "length")

    with TemporaryDirectory() as scratch, ThreadPoolExecutor(SLOTS) as pool:
        export_task(options.model, scratch, task=card.name, format="gguf", int8=options.int8)
        start = partial(servers.ollama, name=card.name) if options.ollama else servers.llama_cpp
        server = start(Path(scratch), SLOTS, CONTEXT)
        found = list(pool.map(read, records))
    with evaluating(predictor.model):
        own = task.evaluate(predictor.model, records)
    theirs = field_scores([judge(each, task.truth(record)) for each, record in zip(found, records, strict=True)])
    agreed = field_scores([judge(each, row["fields"]) for each, row in zip(found, own.predictions, strict=True)])
    sides = {"ours": own.metrics, "gguf": theirs, "gguf_against_ours": agreed}
    scores = {name: {key: each[key] for key in ("accuracy", "exact")} for name, each in sides.items()}
    print(json.dumps(scores | {"n": len(records), "not_json": sum(x.finish_reason != "stop" for x in found)}))


if __name__ == "__main__":
    main()
