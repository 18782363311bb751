"""Records made up from a task's keys, so that a run can be planned on a machine that does not have its data."""

import string
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from pathlib import Path

from uniperceiver.config.load import Config
from uniperceiver.data.records import Need, Record, Source
from uniperceiver.model import TaskCard
from uniperceiver.tasks import Task

CLASSES = 1000
ASSUMED = (
    "a trained tokenizer reaches TOKENIZER.VOCAB_SIZE, texts are about MAX_LENGTH long, images have CAPTIONS_PER_IMAGE "
    f"captions, tasks with VIDEO.FRAMES read clips, and without LABELS there are {CLASSES} classes or "
    "MAX_ANSWERS answers"
)


def with_placeholders(config: Config, task_types: Mapping[str, type[Task]]) -> tuple[Config, dict[str, type[Task]]]:
    """A config and task types that read nothing, and otherwise go through all that the real ones do."""
    config = config.clone()
    config.defrost()
    for name, keys in config.TASKS.items():
        keys.update(dict.fromkeys(("VAL_DATA", "TEST_DATA", "TRAIN_SPLIT", "VAL_SPLIT", "TEST_SPLIT", "LABEL_SET")))
        keys.DATA, keys.TRAIN_FRACTION = name, 1.0
    return config, {name: _without_data(kind, config) for name, kind in task_types.items()}


def _without_data(kind: type[Task], config: Config) -> type[Task]:
    class Placeholder(kind):  # type: ignore[valid-type, misc]
        @classmethod
        def read(cls, source: Source) -> list[Record]:
            return _records(config.TASKS[source.path.name], kind.need, config.PROMPT.CLASSES)

        @classmethod
        def texts(cls, card: TaskCard, records: Sequence[Record]) -> Iterator[str]:
            yield from kind.texts(card, records)
            # Every new word takes at least one merge.
            for letters in islice(product(string.ascii_lowercase, repeat=5), config.TOKENIZER.VOCAB_SIZE):
                yield f" {''.join(letters)}" * 2

    return Placeholder


def _records(keys: Config, need: Need, prompted: int | None) -> list[Record]:
    count = {"label": prompted or CLASSES, "question": keys.MAX_ANSWERS}.get(need, 2)
    labels = keys.LABELS or [f"class {index}" for index in range(count)]
    text, suffix = (
        " ".join("a" * max((keys.MAX_LENGTH or TaskCard.max_length) - 2, 1)),
        ".mp4" if keys.VIDEO.FRAMES else ".jpg",
    )

    def record(split: str, index: int, label: str) -> Record:
        has_file = need not in ("text", "labelled_text")
        return Record(
            "a placeholder",
            Path(f"{split}{index}{suffix}") if has_file else None,
            captions=(text,) * keys.CAPTIONS_PER_IMAGE * (need == "captions"),
            label=label if need in ("label", "labelled_text") else None,
            question=text if need == "question" else None,
            answers=(label,) * (need == "question"),
            texts=() if has_file else (text if split == "train" else split,),
            split=split,
        )

    return [record(split, *each) for split in ("train", "val", "test") for each in enumerate(labels)]
