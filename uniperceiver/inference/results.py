"""Results that are plain values, and also say how far they can be trusted."""

import math
from typing import Any

from uniperceiver.fields.confidence import Extraction
from uniperceiver.tasks.replies import GeneratedText

_LEAST_FITTING = 1 / (1 + math.exp(9))
"""SigLIP learned to pick one caption out of tens of thousands, so even a right label mostly has odds far below even."""


class LabelScores(dict[str, float]):
    """By label or text, the score of one picture."""

    familiar: bool | None = None
    """Whether the picture is like those that the task was taught on, if it remembers them."""
    absolute: dict[str, float] | None = None
    """Each label's own probability, whatever the others are, from a model that was trained with a sigmoid."""

    @property
    def fits(self) -> bool | None:
        """Whether any of the labels describes the picture, if the model can tell."""
        return None if self.absolute is None else max(self.absolute.values()) > _LEAST_FITTING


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
