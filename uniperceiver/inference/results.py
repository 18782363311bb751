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


def doubts(result: object) -> list[str]:
    """A sentence for each reason that a result gives to distrust it."""
    reasons = {
        "This picture is unlike those that the task was taught on.": getattr(result, "familiar", None) is False,
        "None of the labels seems to fit this picture.": getattr(result, "fits", None) is False,
        "The reply was cut off, as it looped or reached its limit.": getattr(result, "finish_reason", "") == "length",
    }
    return [sentence for sentence, holds in reasons.items() if holds]
