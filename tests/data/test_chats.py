"""Conversations, instructions and fields, as check-data shows them."""

import base64
import io
import json
import pickle
from pathlib import Path

import pytest
from PIL import Image
from test_readers_layouts import lay_out

from uniperceiver.cli import main
from uniperceiver.data import Source, read_records
from uniperceiver.data.check import check_data
from uniperceiver.errors import InputError

TAG = {"name": "Lämpchen", "price": 24.5, "sold": True, "code": "007"}


@pytest.fixture
def read(tmp_path):
    def read(*rows, need=None):
        lay_out(tmp_path, ["images/a.jpg", "images/b.jpg"], {"d.jsonl": "\n".join(map(json.dumps, rows))})
        return read_records(Source(tmp_path / "d.jsonl"), need)

    return read


def chat(images, *texts, system=None):
    turns = [{"from": "gpt" if at % 2 else "human", "value": text} for at, text in enumerate(texts)]
    return {"image": images, "conversations": [{"from": "system", "value": system}] * bool(system) + turns}


def said(record):
    return [
        (message.role, *(part if isinstance(part, str) else Path(part.source.name) for part in message.parts))
        for message in record.conversation.messages
    ]


A, B = Path("a.jpg"), Path("b.jpg")


def test_a_question_has_all_that_was_said_before_it(read, tmp_path, caplog):
    turns = "Who?\n<image>", "nobody", "<image> And here?", "a sailor", "Really?"
    first, second, alone = read(chat(["a.jpg", "b.jpg"], *turns, system="Be brief."), chat(None, "Hi?", "Hi."))
    assert said(first) == [("system", "Be brief."), ("user", "Who?", A)]
    assert said(second) == [*said(first), ("assistant", "nobody"), ("user", B, "And here?")]
    assert (second.question, second.answers, second.file) == ("And here?", ("a sailor",), tmp_path / "images/b.jpg")
    assert second.files == [first.file, second.file]
    assert (said(alone), alone.file) == ([("user", "Hi?")], None)
    assert "line 1, turn 6: a question with no answer" in caplog.text


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<image>\n<image>\nWhich?", (A, B, "Which?")),
        ("Which?", (A, B, "Which?")),
        ("<image>Which?", (A, B, "Which?")),
        ("Is <image> like <image>?", ("Is ", A, " like ", B, "?")),
    ],
)
def test_pictures_keep_their_places(read, text, parts):
    assert said(read(chat(["a.jpg", "b.jpg"], text, "x"))[0]) == [("user", *parts)]


def test_only_a_users_turn_holds_marks(read):
    reply = "![Valve](<image>)\n\n<video>\n</video>\n"
    (record,) = read(chat("a.jpg", "<image>Is there a <video> tag?", reply))
    assert (record.question, record.answers) == ("Is there a <video> tag?", (reply,))


def test_what_cannot_be_used_is_named(read, caplog):
    with_tool = chat("a.jpg", "Who?", "me", "When?")
    with_tool["conversations"] += [{"from": "observation", "value": "5"}, {"from": "gpt", "value": "at 5"}]
    assert [record.question for record in read(with_tool, chat(None, "<image>Who?", "me"))] == ["Who?"]
    assert "line 1, turn 4: a use of a tool" in caplog.text and "line 2, turn 1: a picture with no file" in caplog.text
    with pytest.raises(InputError, match="turn 1: expected a turn with the role user"):
        read({"messages": [{"role": "customer", "content": "Hi"}]})


@pytest.mark.parametrize("answer", [TAG, [TAG, TAG], {"answer": "no", "reason": "It is red."}])
def test_an_object_is_an_answer_as_a_whole(read, answer):
    for row in (chat("a.jpg", "Tag?", answer), {"image": "a.jpg", "question": "Tag?", "answer": answer}):
        assert read(row)[0].answers == (json.dumps(answer, ensure_ascii=False),)


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"query": "<image>Colour?", "response": "red", "images": ["a.jpg"]}, "Colour?"),
        (
            {"instruction": "<image>Colour?", "input": "Be brief.", "output": "red", "image": "a.jpg"},
            "Colour?\nBe brief.",
        ),
        ({"image": "a.jpg", "prefix": "Colour?", "suffix": "red"}, "Colour?"),
    ],
)
def test_instruction_rows(read, row, question):
    (record,) = read(row)
    assert (record.file.name, record.question, record.answers) == ("a.jpg", question, ("red",))
    assert record.conversation is None


def test_an_instruction_with_a_history(read):
    row = {"system": "S", "history": [["<image>Q", "R"]], "query": "<image>Q2", "response": "R2"}
    (record,) = read(row | {"images": ["a.jpg", "b.jpg"]})
    assert said(record) == [("system", "S"), ("user", A, "Q"), ("assistant", "R"), ("user", B, "Q2")]
    (record,) = read({"image": "a.jpg", "question": "Q", "answer": "R", "system": "lungs", "history": "smoker"})
    assert record.conversation is None


def test_inline_pictures_are_checked_and_shown(read, tmp_path, capsys):
    Image.new("RGB", (8, 8), "red").save(stream := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
    content = [{"type": "image", "image": "gone.jpg"}, {"type": "image_url", "image_url": {"url": url}}, "Which?"]
    (record,) = pickle.loads(pickle.dumps(read(chat(None, content, "red"))))
    assert record.file.is_file() and record.file.open("rb").read() == stream.getvalue()
    assert [each.kind for each in check_data(Source(tmp_path / "d.jsonl")).problems] == ["missing"]
    main(["check-data", str(tmp_path / "d.jsonl"), "--records", "--json"])
    pictures = [{"type": "image", "image": str(file)} for file in record.files]
    assert json.loads(capsys.readouterr().out)["messages"] == [
        {"role": "user", "content": [*pictures, {"type": "text", "text": "Which?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "red"}]},
    ]


def test_donut(read):
    row = {"file_name": "a.jpg", "ground_truth": json.dumps({"gt_parse": TAG, "meta": {"version": 1}})}
    assert read(row, need="captions")[0].captions == (json.dumps(TAG, ensure_ascii=False),)
    assert read(row)[0].fields == read(row, need="fields")[0].fields == TAG
    row["ground_truth"] = json.dumps({"gt_parses": [{"question": each, "answer": "x"} for each in ("Who?", "Why?")]})
    assert [(each.question, each.answers) for each in read(row)] == [("Who?", ("x",)), ("Why?", ("x",))]


@pytest.mark.parametrize("need", [None, "fields"])
def test_fields(read, tmp_path, need):
    assert json.dumps(read({"image": "a.jpg", "fields": TAG}, need=need)[0].fields) == json.dumps(TAG)
    flat = read({"image": "a.jpg", "split": "val"} | TAG, {"Price": [1], "image": "b.jpg"}, need=need)
    assert [each.fields for each in flat] == [TAG, {"Price": [1]}] and type(flat[0].fields["price"]) is float
    lay_out(tmp_path, [], {"d.csv": "id;image;Total;split\n007;a.jpg;;train\n"})
    (record,) = read_records(Source(tmp_path / "d.csv"), "fields")
    assert (record.fields, record.split) == ({"id": "007", "Total": None}, "train")


def test_receipts(shared):
    records = read_records(Source(shared / "data/receipts"))
    assert {each.split for each in records} == {"train", "val", "test"}
    assert all(each.file.is_file() and "total" in each.fields for each in records)


def test_fields_that_look_like_splits_remarks_or_nothing_are_kept(tmp_path):
    (tmp_path / "a.csv").write_text("no,image,Stage,Split bill\n# 1042,a.png,Approval,yes\n7,b.png,Paid,no\n")
    records = read_records(Source(tmp_path / "a.csv"), "fields")
    assert records[0].fields == {"no": "# 1042", "Stage": "Approval", "Split bill": "yes"} and len(records) == 2
    (tmp_path / "a.jsonl").write_text('{"image": "a.png", "fields": {"n": 1}}\n{"image": "b.png", "fields": {}}\n')
    assert [each.fields for each in read_records(Source(tmp_path / "a.jsonl"), "fields")] == [{"n": 1}, {}]


def test_a_workbook_keeps_the_decimals_of_money_and_percentages(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["image", "dollars", "euros", "tax"])
    book.active.append(["a.png", 8.7, 8.7, 0.07])
    for cell, form in zip(book.active[2][1:], ['"$"#,##0.00', "#,##0.00\\ [$€-407]", "0%"], strict=True):
        cell.number_format = form
    book.save(tmp_path / "a.xlsx")
    assert read_records(Source(tmp_path / "a.xlsx"), "fields")[0].fields == {
        "dollars": "8.70",
        "euros": "8.70",
        "tax": "7%",
    }
