"""Tasks turn records into batches, give a loss, predict and evaluate. They own no parameters."""

from collections.abc import Mapping
from types import MappingProxyType

from uniperceiver.tasks.base import Evaluation, Task, TaskOptions
from uniperceiver.tasks.caption import Caption
from uniperceiver.tasks.classification import Classification
from uniperceiver.tasks.masked_words import MaskedWords
from uniperceiver.tasks.retrieval import Retrieval
from uniperceiver.tasks.text_classification import TextClassification
from uniperceiver.tasks.visuals import concatenate
from uniperceiver.tasks.vqa import VQA

__all__ = [
    "TASK_TYPES",
    "VQA",
    "Caption",
    "Classification",
    "Evaluation",
    "MaskedWords",
    "Retrieval",
    "Task",
    "TaskOptions",
    "TextClassification",
    "concatenate",
]

TASK_TYPES: Mapping[str, type[Task]] = MappingProxyType(
    {
        "caption": Caption,
        "retrieval": Retrieval,
        "classification": Classification,
        "vqa": VQA,
        "masked_words": MaskedWords,
        "text_classification": TextClassification,
    }
)
