"""The accuracy of answers: on any data, and by the VQA challenge's rules on data like its own."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from uniperceiver.metrics.texts import check_texts

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
_DIGITS = {"none": "0"} | _NUMBERS
_ANNOTATORS = 10
# Full-width forms, and typographic minus signs and apostrophes.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: 0x2D, 0x2013: 0x2D, 0x2019: 0x27}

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
    """The challenge's form: lower case, no punctuation or articles, digits up to ten, and contractions repaired."""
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


def plain_answer(answer: str) -> str:
    """Without what cannot change its meaning: case, spacing, a closing full stop, an opening article, JSON's layout."""
    if answer.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            answer = json.dumps(json.loads(answer), sort_keys=True, ensure_ascii=False)
    text = " ".join(unicodedata.normalize("NFC", answer).translate(_TO_ASCII).casefold().split())
    text = re.sub(r"^(an?|the) (?=[^\W\d]{3})", "", text.rstrip(" .!。।۔") or text)  # In "A 4", the A is no article.
    return _NUMBERS.get(text, text)


def vqa_accuracy(predictions: Sequence[str], answers: Sequence[Sequence[str]]) -> float:
    """The mean credit, times 100. A question's `answers` are all accepted or, where some repeat, annotators' votes.

    Data with ten votes for every question is the challenge's kind, and is compared by its looser rules.
    """
    check_texts(predictions, answers)
    repeats = [len(set(each)) < len(each) for each in answers]
    is_challenge = any(repeats) and all(len(each) == _ANNOTATORS for each in answers)
    normalize, credits = normalize_answer if is_challenge else plain_answer, []
    for prediction, given, are_votes in zip(map(normalize, predictions), answers, repeats, strict=True):
        agrees = [normalize(answer) == prediction for answer in given]
        credits.append(_credit_of_votes(agrees) if is_challenge or are_votes else any(agrees))
    return 100 * fmean(credits)


def _credit_of_votes(agrees: Sequence[bool]) -> float:
    """Leave each annotator out in turn; full credit takes three of the rest."""
    agreeing = sum(agrees)
    if len(agrees) < 4:
        # Three others never exist. The share that agree is also what the formula gives for four annotators.
        return agreeing / len(agrees)
    return sum(min(3, agreeing - left_out) for left_out in agrees) / (3 * len(agrees))
