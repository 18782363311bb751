import json
import random
import shutil
import subprocess
import sys

import fuzz_caption_tokens
import pytest

from uniperceiver.errors import InputError
from uniperceiver.metrics import caption_tokens
from uniperceiver.metrics.caption_tokens import tokenize
from uniperceiver.metrics.captions import caption_scores

NAMES = ["BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L", "CIDEr"]
needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="needs Java")

# The right-hand sides are PTBTokenizer's.
TOKENS = {
    "A man (in red) waves.": "a man -lrb- in red -rrb- waves",
    "The dog's toy isn't the dogs' toy; it cannot be": "the dog 's toy is n't the dogs toy it can not be",
    'A "STOP" sign -- at 3:30pm, on Main St. in the U.S.': "a stop sign at 3:30 pm on main st. in the u.s.",
    "black-and-white t-shirt and/or B&W, b&w": "black-and-white t-shirt and/or b&w b & w",
    "$5.00 for 1,000 (50%) #1": "$ 5.00 for 1,000 -lrb- 50 % -rrb- # 1",
    "rock'n'roll at five o'clock in the '90s": "rock 'n' roll at five o'clock in the '90s",
    "a dog.The cat,the end...": "a dog.the cat the end",
    "wow!! no. 5, or no.": "wow !! no. 5 or no",
    "“Café” — don’t… ½ £5": "café do n't 1/2 # 5",
    "a😀b ❤️ 「狗」 собака": "a b ❤ 狗 собака",
    "salt &amp; pepper\non a\ttable": "salt & pepper on a table",
    "-lrb- he 's -rrb- ca n't -lsb- gon na -rsb-": "-lrb- he 's -rrb- ca n't -lsb- gon na -rsb-",
    " . ": "",
    "": "",
}


def java_tokens(texts):
    module = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer")
    lines = module.PTBTokenizer().tokenize({0: [{"caption": text} for text in texts]})
    return lines[0]


def toolkit(predictions, references):
    """pycocoevalcap's scores of tokenised text."""
    pytest.importorskip("pycocoevalcap")
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    pair = dict(enumerate(references)), {index: [text] for index, text in enumerate(predictions)}
    bleu, rouge, cider = (scorer.compute_score(*pair)[0] for scorer in (Bleu(4), Rouge(), Cider()))
    return {name: 100 * score for name, score in zip(NAMES, [*bleu, rouge, cider], strict=True)}


def flickr_captions(shared):
    """Five in a row for each photo."""
    lines = (shared / "data/flickr8k/Flickr8k_text/Flickr8k.token.txt").read_text().splitlines()
    return [line.split("\t")[1] for line in lines]


@pytest.mark.parametrize("text", TOKENS)
def test_known_tokens(text):
    assert tokenize(text) == TOKENS[text].split()


@needs_java
def test_known_tokens_are_javas():
    assert java_tokens(TOKENS) == list(TOKENS.values())


@needs_java
def test_real_captions_get_javas_tokens(shared):
    texts = flickr_captions(shared)
    for path in [*shared.glob("data/coco_sample/annotations/*.json"), *shared.glob("data/coco_caption*/*subset*")]:
        texts += [row["caption"] for row in json.loads(path.read_text())["annotations"]]
    assert len(texts) == 40_460 + 500 + 5_005
    pairs = zip(texts, java_tokens(texts), strict=True)
    assert [text for text, line in pairs if " ".join(tokenize(text)) != line] == []


def test_tokeniser_properties():
    for seed in range(1500):
        fuzz_caption_tokens.check_seed(seed)


@pytest.mark.parametrize("unit", ["a,", "a", "1.", "<a ", "a@", "'", " ", "www.", "a-", "é\u0301"])
def test_no_rule_reads_far_ahead(unit, monkeypatch):
    """Linear time without a clock: a bounded number of bounded reads for each character."""
    reads = []

    class Counted:
        def __init__(self, pattern):
            self.pattern = pattern

        def match(self, text, start, end):
            reads.append(end - start)
            return self.pattern.match(text, start, end)

    rules = [rule._replace(pattern=Counted(rule.pattern)) for rule in caption_tokens.RULES]
    monkeypatch.setattr(caption_tokens, "RULES", rules)
    text = unit * 500 + "%"
    assert tokenize(text)[-1].endswith("%")
    assert max(reads) <= caption_tokens.MAX_TOKEN and len(reads) <= len(text) * len(rules)


def test_published_scores(shared):
    folder = shared / "data/coco_caption_metrics"
    published = json.loads((folder / "expected_scores.json").read_text())
    keys = ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr"]
    expected = {name: 100 * published[key] for name, key in zip(NAMES, keys, strict=True)}
    results = json.loads((folder / "captions_val2014_fakecap_results.json").read_text())
    by_image = json.loads((folder / "references_tokenized.json").read_text())
    predictions = [row["caption"] for row in results]
    references = [by_image[str(row["image_id"])] for row in results]
    # These references are tokens already. One ends in "bat.", which a second pass shortens, in Java too.
    assert caption_scores(predictions, references) == pytest.approx(expected, abs=0.011)
    # A full stop stays on its word before a comma.
    references = [[text + "," if text.endswith(" bat.") else text for text in texts] for texts in references]
    assert caption_scores(predictions, references) == pytest.approx(expected, abs=1e-8)


@needs_java
def test_raw_flickr_scores_equal_the_toolkits(shared):
    def split(texts):
        return texts[::5], [texts[start + 1 : start + 5] for start in range(0, len(texts), 5)]

    texts = flickr_captions(shared)[:5000]
    assert caption_scores(*split(texts)) == pytest.approx(toolkit(*split(java_tokens(texts))), abs=1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_small_sets_equal_the_toolkits(seed):
    rng = random.Random(seed)

    def text(shortest):
        return " ".join(rng.choices(["a", "red", "dog", "runs", "1\xa01/2"], k=rng.randint(shortest, 2 + seed)))

    predictions = [text(0) for _ in range(rng.randint(1, 6))]
    references = [[text(1) for _ in range(rng.randint(1, 4))] for _ in predictions]
    assert caption_scores(predictions, references) == pytest.approx(toolkit(predictions, references), abs=1e-6)


def test_perfect_and_empty_predictions():
    references = [["A red dog runs home."], ["Two\ncafés stand by water"]]
    scores = caption_scores(["a red dog runs home", "Two cafés stand by water!"], references)
    assert scores == pytest.approx(dict.fromkeys(NAMES, 100) | {"CIDEr": 1000})
    assert list(scores) == NAMES and all(type(score) is float for score in scores.values())
    assert caption_scores(["", "..."], references) == dict.fromkeys(NAMES, 0)
    assert caption_scores([""], [[""]]) == dict.fromkeys(NAMES, 0)


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        ([], [], "nothing to score"),
        (["a"], [["a"], ["b"]], "1 predictions for 2"),
        (["a"], ["a dog"], "sample 0 must be a list"),
        (["a", "b"], [["a"], []], "sample 1 must be a list"),
        ([None], [["a"]], "Prediction 0 must be a string"),
        ("a", [["a"]], "not one string"),
    ],
)
def test_bad_arguments(predictions, references, message):
    with pytest.raises(InputError, match=message):
        caption_scores(predictions, references)


def test_text_metrics_do_not_import_torch():
    code = "import sys; from uniperceiver.metrics import captions, coco_toolkit, vqa; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
