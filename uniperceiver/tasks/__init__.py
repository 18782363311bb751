"""Tasks turn records into batches, give a loss, predict and evaluate. They own no parameters."""

from collections.abc import Mapping
from types import MappingProxyType

from uniperceiver.model import ModelConfig
from uniperceiver.tasks.base import Cache, Evaluation, Task, TaskData, TaskOptions
from uniperceiver.tasks.caption import Caption
from uniperceiver.tasks.classification import ChatClassification, Classification
from uniperceiver.tasks.fields import Fields
from uniperceiver.tasks.masked_words import MaskedWords
from uniperceiver.tasks.retrieval import Retrieval
from uniperceiver.tasks.text_classification import TextClassification
from uniperceiver.tasks.visuals import concatenate
from uniperceiver.tasks.vqa import VQA, ChatVQA

__all__ = ["TASK_TYPES", "Evaluation", "Task", "concatenate"]

TASK_TYPES: Mapping[str, type[Task]] = MappingProxyType(
    {
        "caption": Caption,
        "retrieval": Retrieval,
        "classification": Classification,
        "vqa": VQA,
        "fields": Fields,
        "masked_words": MaskedWords,
        "text_classification": TextClassification,
    }
)
_WITH_CHAT_MODEL: Mapping[type[Task], type[Task]] = {VQA: ChatVQA, Classification: ChatClassification}


def task_class(kind: type[Task], config: ModelConfig) -> type[Task]:
    """The class that does a `kind` of task with this model."""
    return _WITH_CHAT_MODEL.get(kind, kind) if config.chat else kind
