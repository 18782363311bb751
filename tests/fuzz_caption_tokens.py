"""Properties of the caption tokeniser. To try them at length: python tests/fuzz_caption_tokens.py --seconds 600"""

import argparse
import itertools
import random
import re
import sys
import time

from uniperceiver.metrics.caption_tokens import MAX_TOKEN, tokenize
from uniperceiver.metrics.captions import caption_scores

WORDS = "a the dog Man RED t-shirt 3 1,000 2.5 10am café ΟΔΟΣ собака 狗 St. U.S. etc. and/or o'clock".split(" ")  # noqa: SIM905
FRAGMENTS = [
    *WORDS,
    *"""'s n't 'll ’s 'n' 'tis '90s cannot gonna y' no. B. The -lrb- -RSB- AT&T www. .com http:// a@b <a </a> b="c"
    &amp; &quot; &nbsp; &#39; ... -- :) (555) 555-1234 İ ß ﬁ 1/2 ½ ² £ … — “ ” 😀""".split(),  # noqa: SIM905
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    *"\n\r\t\0\x1c\x85\x92\xa0\xad\u0301\u200b\u2028\ufeff\ud800",
    *" " * 30,
]
PUNCTUATION = {"''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"}


def noise(rng, longest=25):
    def piece():
        return rng.choice(FRAGMENTS) if rng.random() < 0.9 else chr(rng.randrange(rng.choice([128, 0x3000, 0x110000])))

    return "".join(piece() for _ in range(rng.randrange(longest)))


def sentence(rng):
    """Ordinary writing: words, with the punctuation that people put around them."""
    shapes = ["{}"] * 8 + ["{},", "{};", "({})", "[ {} ]", '"{}"', "{} -", "dog's {}", "isn't {}", "cannot {}"]
    return " ".join(rng.choice(shapes).format(rng.choice(WORDS)) for _ in range(rng.randrange(1, 12))) + " here."


def ascii_words(text):
    return re.sub("[^a-z0-9]", "", text.lower())


def check_any_text(text):
    tokens = tokenize(text)
    for token in tokens:
        assert token == token.lower() and token not in PUNCTUATION, (text, token)
        assert re.fullmatch(r"\S([\S\xa0]*\S)?", token), (text, token)
        assert not re.search("[\0-\x1f\ud800-\udfff]", token), (text, token)  # these must not reach Java
    assert tokenize(f" \t{text}") == tokens, text
    assert tokenize(re.sub(r"\s", "\n", text)) == tokens, text
    if "&" not in text:  # entities such as &quot; are the only letters that may vanish
        kept = iter(ascii_words("".join(tokens)))
        assert all(character in kept for character in ascii_words(text)), text


def check_sentences(first, second):
    tokens = tokenize(first)
    assert tokenize(" ".join(tokens)) == tokens, first
    assert tokenize(f"{first} {second}") == tokens + tokenize(second), (first, second)


def check_scores(texts):
    scores = caption_scores(texts[:2], [texts[2:], texts[:1]])
    assert all(0 <= score <= (1000 if name == "CIDEr" else 100) + 1e-6 for name, score in scores.items()), texts


def check_seed(seed):
    rng = random.Random(seed)
    check_any_text(noise(rng))
    check_sentences(sentence(rng), sentence(rng))
    if seed % 10 == 0:
        check_scores([noise(rng, 8) for _ in range(4)])
    if seed % 100 == 0:
        # Repeats are what make a regular expression backtrack. The allowance is many times the usual cost.
        text = noise(rng, 4) + (noise(rng, 5) * 4 * MAX_TOKEN)[: 4 * MAX_TOKEN] + noise(rng, 4)
        start = time.process_time()
        check_any_text(text)
        assert time.process_time() - start < 5, text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=10_000, help="the first seed; each case takes the next")
    arguments = parser.parse_args()
    deadline, failures = time.monotonic() + arguments.seconds, 0
    for cases in itertools.count(1):
        seed = arguments.seed + cases - 1
        try:
            check_seed(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!a}", flush=True)
        if time.monotonic() > deadline:
            break
    print(f"{cases} cases, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
