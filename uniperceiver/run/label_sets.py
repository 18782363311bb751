"""A task's `LABEL_SET`: the original names its classes by position, in a file apart from the data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from uniperceiver.config.load import Config, data_path
from uniperceiver.data import Record
from uniperceiver.data.class_names import read_label_names
from uniperceiver.errors import InputError
from uniperceiver.families.original.labels import read_label_set
from uniperceiver.families.original.preprocessing import original_tokenizer
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import TaskCard
from uniperceiver.run.splits import Splits


def apply_label_set(
    config: Config, card: TaskCard, splits: Splits, tokenizer: TextTokenizer | None
) -> tuple[TaskCard, Splits]:
    """The card and the records with the set's labels. `tokenizer` is the starting model's, if it has one.

    The labels are distinct, in class order. ImageNet has two classes called crane: the second is `crane (2)`.
    """
    name, keys = card.name, config.TASKS[card.name]
    path = data_path(config, keys.LABEL_SET)
    data = data_path(config, keys.DATA or keys.TEST_DATA or keys.VAL_DATA or config.DATA)
    if keys.LABELS:
        raise InputError(f"TASKS.{name} has both LABELS and a LABEL_SET. Set one of them to null.")
    if tokenizer is None or tokenizer.backend.token_to_id("<|spe|>") is None:
        tokenizer = original_tokenizer(None if config.TOKENIZER.BPE is None else Path(config.TOKENIZER.BPE))
    try:
        texts = read_label_set(path, tokenizer)
    except InputError as error:
        raise InputError(f"TASKS.{name}.LABEL_SET: {error}") from error
    seen: Counter[str] = Counter()
    labels = []
    for text in texts:
        seen[text] += 1
        labels.append(text if seen[text] == 1 else f"{text} ({seen[text]})")

    by_index = {str(index): label for index, label in enumerate(labels)}
    known = {label: label for label in labels} | by_index
    # Kinetics and Moments label their clips by name, and number the names in this file.
    if (mapping := data.with_name("category_mapping.txt")).is_file():
        names = read_label_names(mapping, keys.ENCODING)
        known |= {each: by_index[index] for index, each in names.items() if index in by_index}
    train, val, test = (_relabel(each, known, path, len(labels)) for each in (splits.train, splits.val, splits.test))
    card = replace(card, labels=tuple(labels), label_texts=tuple(texts) if labels != texts else ())
    return card, replace(splits, train=train, val=val, test=test)


def _relabel(records: Sequence[Record], known: Mapping[str, str], path: Path, count: int) -> list[Record]:
    for record in records:
        if record.label not in known:
            raise InputError(f"{record.origin}: the label {record.label!r} is none of the {count} classes in {path}.")
    return [replace(record, label=known[str(record.label)]) for record in records]
