"""Captions in other languages than English."""

import json

import pytest

from uniperceiver.cli import main
from uniperceiver.metrics.caption_tokens import tokenize
from uniperceiver.metrics.captions import caption_scores


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("两只T恤，（红色）。", "两 只 t 恤 红 色"),
        ("𠮷さんのテーブル・人々！", "𠮷 さ ん の テ ー ブ ル 人 々"),
        ("สุนัขวิ่ง", "สุ นั ข วิ่ ง"),
        ("개가 달린다.", "개가 달린다"),
        ("बिल्ली सो रही है।", "बिल्ली सो रही है"),
        ("ನಾಯಿ ಓಡುತ್ತಿದೆ", "ನಾಯಿ ಓಡುತ್ತಿದೆ"),
        ("قطة، تنام؟", "قطة تنام"),
        ("¿Qué? „Hund“ cafe\u0301", "qué hund cafe\u0301"),
    ],
)
def test_tokens(text, tokens):
    assert tokenize(text) == tokens.split()


def test_characters_score_as_words_do():
    letters = str.maketrans(
        {"猫": "cat ", "在": "at ", "家": "home ", "睡": "sleeps ", "吃": "eats ", "狗": "dog ", "。": ""}
    )
    guesses, truths = ["猫在家睡", "狗在家吃"], ["猫在家睡。", "狗吃。"]
    english = caption_scores(
        [each.translate(letters) for each in guesses], [[each.translate(letters)] for each in truths]
    )
    assert caption_scores(guesses, [[each] for each in truths]) == english and english["BLEU-4"] > 50


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("chinese", {"BLEU-1": 90.579, "BLEU-4": 84.281, "ROUGE-L": 91.695, "CIDEr": 853.797}),
        ("hindi", {"BLEU-4": 100}),
    ],
)
def test_known_scores(shared, capsys, language, expected):
    files = [f"--{part}={shared}/cases/scripts/{language}_{part}.json" for part in ("references", "predictions")]
    assert main(["score", *files, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-3)
