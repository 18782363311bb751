"""Results that are plain values, and also say how far they can be trusted."""

from typing import Any

from uniperceiver.fields.confidence import Extraction
from uniperceiver.tasks.replies import GeneratedText


class LabelScores(dict[str, float]):
    """By label or text, the score of one picture."""

    familiar: bool | None = None
    """Whether the picture is like those that the task was taught on, if it remembers them."""
    fits: bool | None = None
    """Whether any of the labels describes the picture, if the model can tell."""


def with_familiar(result: Any, familiar: bool | None) -> Any:
    if isinstance(result, Extraction):
        return result._replace(familiar=familiar)
    if isinstance(result, str | LabelScores):
        result = GeneratedText(result) if type(result) is str else result
        vars(result)["familiar"] = familiar
    return result
