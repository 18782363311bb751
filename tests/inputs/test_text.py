import pickle

import projects
import pytest

from uniperceiver import InputError
from uniperceiver.data.records import Record
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.run.train import build
from uniperceiver.seeding import seeded
from uniperceiver.tasks.templates import fill_template

TOKENIZER = TextTokenizer.train(["it is a good film", "a dull film ."] * 3, 300)


@pytest.mark.parametrize("text", ["a good film", "naïve 猫 🙂", "<|end|> and <|mask|>"])
def test_a_trained_tokenizer_writes_any_text_as_text(text):
    for tokenizer in (TOKENIZER, pickle.loads(pickle.dumps(TOKENIZER))):
        assert min(tokenizer.encode(text)) > 2 and tokenizer.decode(tokenizer.encode(text)).strip() == text


def test_a_named_tokenizer_is_saved_with_the_model(data, tmp_path):
    import transformers

    from uniperceiver import UniPerceiverProcessor

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "wall"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    projects.run(data, tmp_path, ["caption"], f"TOKENIZER.NAME {tmp_path}/bert")
    processor = UniPerceiverProcessor.from_pretrained(tmp_path / "run/model")
    assert processor(text="A red sky")["input_ids"].tolist() == [[5, 6, 1, 3]]


def test_a_long_sentence_is_cut_and_the_marker_stays():
    ids, (mark,) = fill_template("{a_bare} {end} it is {mask} {b}", ["a film " * 50 + ".", "good"], TOKENIZER, 10)
    assert len(ids) == 9 and ids[mark] == 2 and ids[mark + 1 :] == TOKENIZER.encode("good")
    with pytest.raises(InputError, match="alone is longer"):
        fill_template("{a} it is {mask}", ["a"], TOKENIZER, 3)


@pytest.fixture
def masker(data, tmp_path):
    config = projects.configure(data, tmp_path, ["masked_words"], "TASKS.masked_words.MAX_LENGTH 101")
    return build(config)[2][0].task


def test_passages_lose_no_word(masker):
    lines = ["the sky " * 120, "is", "blue and green " * 10]
    passages = masker.samples([Record("x", texts=(line,)) for line in lines])
    assert len(passages) == 3
    assert " ".join(text for passage in passages for text in passage.texts).split() == " ".join(lines).split()


def test_whole_words_are_masked_at_berts_rates(masker):
    word = masker.tokenizer.encode("qz")
    with seeded(0):
        batch = masker.batch([Record("x", texts=(" ".join(["qz"] * 20),))] * 300, None)
    (text,) = batch.inputs
    read = text.read[:, : 20 * len(word)].unflatten(1, (20, len(word)))
    assert len(word) > 1 and (read.all(dim=2) == read.any(dim=2)).all() and (read.all(dim=2).sum(dim=1) == 3).all()
    shown = text.data[text.read]
    assert (shown == 2).float().mean().item() == pytest.approx(0.8, abs=0.04)
    assert (shown == batch.answers()).float().mean().item() == pytest.approx(0.1, abs=0.03)
