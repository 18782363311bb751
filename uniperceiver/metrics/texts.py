"""The check that every text metric makes of its arguments."""

from collections.abc import Sequence

from uniperceiver.errors import InputError


def check_texts(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
    """Require one string and one non-empty list of strings for each sample."""
    if isinstance(predictions, str):
        raise InputError("The predictions must be a list of strings, not one string.")
    if len(predictions) != len(references):
        raise InputError(f"There are {len(predictions)} predictions for {len(references)} samples; give one for each.")
    if len(predictions) == 0:
        raise InputError("There is nothing to score: give at least one prediction.")
    for index, (prediction, texts) in enumerate(zip(predictions, references, strict=True)):
        if not isinstance(prediction, str):
            raise InputError(f"Prediction {index} must be a string, not {type(prediction).__name__}.")
        if isinstance(texts, str) or len(texts) == 0 or not all(isinstance(text, str) for text in texts):
            raise InputError(f"The references of sample {index} must be a list of one or more strings.")
