"""The accuracy of the VQA challenge."""

import re
from collections.abc import Sequence
from statistics import fmean

from uniperceiver.metrics.texts import check_texts

__all__ = ["normalize_answer", "vqa_accuracy"]

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {"none": "0"} | {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}

# The contractions that the challenge repairs, as {ending: stems}. Look-alikes (it's, we'll, she'd) are not among them.
_CONTRACTIONS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'d": "he how it somebody someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
    "'ve": "could might must not should they we what where who would you",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
_REPAIRS = {
    word[:index] + word[index + 1 :]: word
    for ending, stems in _CONTRACTIONS.items()
    for word in (stem + ending for stem in stems.split())
    for index, character in enumerate(word)
    if character == "'"
}


def normalize_answer(answer: str) -> str:
    """Lower case, no punctuation or articles, digits for zero to ten, and apostrophes put back in contractions."""
    answer = " ".join(answer.lower().split())
    has_thousands = re.search(r"\d,\d", answer)
    # A mark separates words, unless it stands beside a space somewhere or the answer holds a number like 1,000.
    marks = {
        ord(mark): "" if has_thousands or f"{mark} " in answer or f" {mark}" in answer else " "
        for mark in _PUNCTUATION
        if mark in answer
    }
    words = re.sub(r"\.(?!\d)", "", answer.translate(marks)).split()
    return " ".join(_DIGITS.get(word) or _REPAIRS.get(word, word) for word in words if word not in _ARTICLES)


def vqa_accuracy(predictions: Sequence[str], answers: Sequence[Sequence[str]]) -> float:
    """The mean credit, times 100. `answers` holds one entry per annotator for each question, repeats included."""
    check_texts(predictions, answers)
    return 100 * fmean(map(_credit, predictions, answers))


def _credit(prediction: str, answers: Sequence[str]) -> float:
    """Leave each annotator out in turn; full credit takes three of the rest."""
    prediction = normalize_answer(prediction)
    agrees = [normalize_answer(answer) == prediction for answer in answers]
    agreeing = sum(agrees)
    if len(answers) < 4:
        # Three others never exist. The share that agree is also what the formula gives for four annotators.
        return agreeing / len(answers)
    return sum(min(3, agreeing - left_out) for left_out in agrees) / (3 * len(answers))
