"""Encodings, tables and JSON as people save them."""

import json
import subprocess
import sys

import fuzz_readers
import pytest

from uniperceiver import textfiles
from uniperceiver.data.class_names import read_label_names
from uniperceiver.data.formats.published import read_caption_results
from uniperceiver.data.read import read_records
from uniperceiver.data.records import Source
from uniperceiver.errors import InputError
from uniperceiver.textfiles import read_text

DOG, CAT = "A dog, running fast", "A cat on a café chair"
CLEAN = [("a.jpg", (DOG,)), ("b.jpg", (CAT,))]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def captions(path, need=None, columns=None):
    return [(record.file.name, record.captions) for record in read_records(Source(path, columns=columns or {}), need)]


@pytest.mark.parametrize("encoding", fuzz_readers.ENCODINGS[:-1])
@pytest.mark.parametrize("text", ["é,€\nx\n", "a.jpg,一只狗在草地上一直跑\n", "собака бежит\nкошка\n"])
def test_unicode_is_recognised_with_or_without_a_mark(write, encoding, text):
    assert read_text(write("t.txt", text.replace("\n", "\r\n").encode(encoding))) == text


@pytest.mark.parametrize(
    ("encoding", "named", "texts"),
    [
        ("gbk", "gb18030", ["一只猫躺在窗台上晒太阳", "三个学生在图书馆里看书", "猫"]),
        ("big5", "big5", ["一隻貓躺在窗台上曬太陽", "三個學生在圖書館裡看書"]),
        ("shift_jis", "cp932", ["猫が窓のそばで眠っている", "駅の前に赤いバスが止まっている"]),
        ("cp949", "cp949", ["고양이가 창가에서 자고 있다", "학생들이 도서관에서 책을 읽는다"]),
        ("cp1251", "cp1251", ["Кошка спит на окне", "Студенты читают в библиотеке"]),
        ("cp1252", "cp1252", ["Un chat dort à côté de la fenêtre", "Crème brûlée for “5 €”"]),
    ],
)
def test_other_encodings_are_read_with_a_notice(write, caplog, encoding, named, texts):
    table = "image,caption\r\n" + "".join(f"{at}.jpg,{text}\r\n" for at, text in enumerate(texts))
    path = write("d.csv", table.encode(encoding))
    assert [record.captions[0] for record in read_records(Source(path, encoding=encoding))] == texts
    assert not caplog.text
    assert [record.captions[0] for record in read_records(Source(path))] == texts
    assert f"read as {named}" in caplog.text and "--encoding" in caplog.text and "ENCODING" in caplog.text


def test_a_named_encoding_is_used_for_all_that_is_not_unicode(write):
    assert read_text(write("t.txt", "Ωμέγα".encode("cp737")), "cp737") == "Ωμέγα"
    assert all(read_text(write("t.txt", "café".encode(each)), "gbk") == "café" for each in ("utf-8", "utf-16"))
    for encoding, message in [("utf-8", "not utf-8"), ("klingon", "no text encoding"), ("zip", "no text encoding")]:
        with pytest.raises(InputError, match=message):
            read_text(write("t.txt", "café au lait".encode("cp1252")), encoding)


@pytest.mark.parametrize("rest", ["Un thé à la crème\n", "一只猫躺在窗台上\n"])
def test_a_row_pasted_from_windows_into_utf8_is_named(write, rest):
    with pytest.raises(InputError, match="line 51: .*not utf-8"):
        read_text(write("t.txt", (rest * 50).encode() + "A man with a piñata in a café".encode("cp1252")))


@pytest.mark.parametrize(
    "data, message",
    [
        (bytes(range(256)) * 4, "binary"),
        (bytes(100), "binary"),
        (b"PK\x03\x04\x14\0\0\0", "zip.*as CSV"),
        ("image".encode("utf-16")[:-1], "cut off"),
        (b"a\n" * 900 + bytes(64), "line 901"),
        (b"a" * 2001, "2,000 bytes"),
    ],
)
def test_unusable_text_is_refused(write, data, message):
    with pytest.raises(InputError, match=message):
        read_text(write("t.txt", data), max_bytes=2000)


def test_long_lines_are_refused(write):
    with pytest.raises(InputError, match="line 2: longer than"):
        read_records(Source(write("t.txt", "a\n" + "b" * (textfiles.MAX_LINE_LENGTH + 1))), "text")


@pytest.mark.parametrize(
    "name, content",
    [
        ("d.csv", f'\ufeffimage,caption\r\na.jpg,"{DOG}"\r\nb.jpg,{CAT}\r\n'),
        ("d.csv", f"sep=;\nPhotos of 2024;\n;\n File Name ;CAPTION\n a.jpg ; {DOG} \n;\nb.jpg;{CAT}"),
        ("d.csv", f'Image captions,Labels,\n,image,caption\n0,a.jpg,"{DOG}"\n1,b.jpg,{CAT}'),
        ("d.csv", f'image, caption\na.jpg, "{DOG}"\n# checked, twice\nimage, caption\nb.jpg, {CAT}'),
        ("d.csv", f"Captions for a.jpg; and others\nimage;caption\na.jpg;{DOG}\nb.jpg;{CAT}\nTotal;2"),
        ("d.txt", f'image,caption\na.jpg,"{DOG}"\nb.jpg,{CAT}'),
        ("d.csv", f"image_name| comment_number| comment\na.jpg| 0| {DOG}\nb.jpg| 0| {CAT}"),
        ("d.csv", f"image_name| comment_number| comment\na.jpg| 0| {DOG}\nb.jpg| 4   {CAT}"),
        ("d.txt", f"a.jpg: {DOG}\nb.jpg: {CAT}"),
        ("d.md", f"| image | caption |\n|---|---|\n| a.jpg | {DOG} |\n| b.jpg | {CAT} |"),
        ("d.tsv", f"Datei\tcaption_en\tcaption id\na.jpg\t{DOG}\t1\nb.jpg\t{CAT}\t2"),
        ("d.tsv", f"title\tfilepath\n{DOG}\tC:\\photos\\a.jpg\n{CAT}\tC:\\photos\\b.jpg"),
        ("d.csv", f'a.jpg,"{DOG}"\nb.jpg,{CAT}'),
        ("d.txt", f"a.jpg\t{DOG}\nb.jpg\t{CAT}"),
        ("d.txt", f"a.jpg {DOG}\nb.jpg {CAT}"),
        ("d.txt", f"a.jpg#0\t{DOG}\nb.jpg#0 {CAT}"),
        ("d.csv", f"raw,filename\n\"['{DOG}']\",a.jpg\n['{CAT}'],b.jpg"),
        ("d.jsonl", f'{{"image": "a.jpg", "caption": "{DOG}"}}\n\n{{"Image": "b.jpg", "caption": ["{CAT}"]}}'),
        ("d.json", f'{{"file_name": "a.jpg", "captions": ["{DOG}"]}}\n{{"image": "b.jpg", "caption": "{CAT}"}}'),
        ("d.json", {"a.jpg": DOG, "b.jpg": [CAT]}),
        ("d.json", {"a.jpg": {"caption": DOG}, "b.jpg": {"caption": CAT}}),
        ("d.json", {"version": 1, "data": [{"img": {"path": "a.jpg"}, "text": DOG}, {"img": "b.jpg", "text": CAT}]}),
        ("d.json", {"image": {"0": "a.jpg", "1": "b.jpg"}, "caption": {"0": DOG, "1": CAT}}),
        ("d.json", {"columns": ["image", "caption"], "index": [0, 1], "data": [["a.jpg", DOG], ["b.jpg", CAT]]}),
        ("d.json", {"train": [{"image": "a.jpg", "caption": DOG}], "val": {"b.jpg": CAT}}),
        ("d.json", {"annotations": [{"image_id": "a.jpg", "caption": DOG}, {"image_id": "b.jpg", "caption": CAT}]}),
    ],
)
@pytest.mark.parametrize("need", [None, "captions"])
def test_ways_to_write_the_same_captions(write, name, content, need):
    assert captions(write(name, content), need) == CLEAN


@pytest.mark.parametrize("separator", ",;\t")
def test_a_caption_keeps_its_comma_quote_tab_and_line_break(write, separator):
    path = write("d.csv", f'image{separator}caption\na.jpg{separator}"a, ""b""\tc\nd"\nb.jpg{separator}e\n')
    assert captions(path) == [("a.jpg", ('a, "b"\tc\nd',)), ("b.jpg", ("e",))]
    assert read_records(Source(path))[1].origin.endswith("d.csv, line 4")


def test_quotes_in_unquoted_tsv_are_letters(write):
    path = write("d.tsv", 'image\tcaption\na.jpg\t"Stop\nb.jpg\tA pipe of 6"\n')
    assert captions(path) == [("a.jpg", ('"Stop',)), ("b.jpg", ('A pipe of 6"',))]


def test_captions_are_grouped_across_rows_and_columns(write):
    path = write("d.csv", "id,image,Caption 1,Caption 2\n1,a.jpg,x,y\n2,b.jpg,z\n3,./a.jpg,w,\n")
    assert captions(path) == [("a.jpg", ("x", "y", "w")), ("b.jpg", ("z",))]
    assert [record.id for record in read_records(Source(path))] == [None, None]


@pytest.mark.parametrize("cell", ["['x', 'y, z']", "['x' 'y, z']", "['x'\n 'y, z']", "['x', 'y, z',]"])
def test_lists_and_arrays_in_a_cell(write, cell):
    assert captions(write("d.csv", f'image,captions\na.jpg,"{cell}"\nb.jpg,[]\n')) == [("a.jpg", ("x", "y, z"))]


@pytest.mark.parametrize("cells, splits", [(("train", "valid"), ["train", "val"]), (("coco_val", "web"), [None, None])])
def test_a_data_set_column_is_a_split_only_if_it_holds_splits(write, cells, splits):
    path = write("d.csv", f"filepaths,labels,data set\na.jpg,x,{cells[0]}\nb.jpg,y,{cells[1]}\n")
    assert [record.split for record in read_records(Source(path))] == splits


def test_labels_ids_and_answers_stay_as_typed(write):
    records = read_records(Source(write("d.csv", "id,image,label\n007,a.jpg,010\n1e3,b.jpg,NA\n")))
    assert [(record.id, record.label) for record in records] == [("007", "010"), ("1e3", "NA")]
    path = write("d.json", '[{"id": 7, "image": "a.jpg", "question": "How?", "answers": [2, 1.50, "a, b"]}]')
    (record,) = read_records(Source(path))
    assert (record.id, record.question, record.answers) == (7, "How?", ("2", "1.50", "a, b"))


def test_columns_can_be_mapped(write):
    path = write("d.csv", f"Bild;Legende;caption\na.jpg;{DOG};no\nb.jpg;{CAT};no")
    assert captions(path, columns={"FILE": "bild", "caption": "Legende"}) == CLEAN
    with pytest.raises(InputError, match="'Titel'.*'Legende'"):
        captions(path, columns={"captions": "Titel"})
    with pytest.raises(InputError, match="Did you mean captions"):
        captions(path, columns={"captoins": "Legende"})


def test_empty_captions_are_left_out_with_a_notice(write, caplog):
    assert captions(write("d.csv", "image,caption\na.jpg,\nb.jpg,x\n")) == [("b.jpg", ("x",))]
    assert "d.csv, line 2: the caption is empty" in caplog.text


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("d.csv", "image,caption\na.jpg,x\nb.jpg\n", "d.csv, line 3: has 1 of the 2"),
        ("d.csv", "image,caption,split\na.jpg,x, y,train\n", "line 2: has 4 cells"),
        ("d.csv", 'image,caption\na.jpg,"x\nb.jpg,6"\n', "line 2: a quote is opened"),
        ("d.csv", "image,caption\na.jpg,A dog, running\n", "line 2: has 3 cells.*in quotes"),
        ("d.csv", 'image,caption\na.jpg,"A \\"dog\\""\n', "line 2: a quote is opened"),
        ("d.csv", "```csv\nimage,caption\na.jpg,x\n```\n", "line 4: has 1 of the 2"),
        ("d.csv", "image,caption\n" + "a.jpg,A dog.\n" * 50 + "b.jpg,x\0\n", "line 52: holds zero bytes"),
        ("d.json", '{"a.jpg": "x", "a.jpg": "y"}', "'a.jpg' twice"),
        ("d.json", [["a.jpg", "x"], ["b.jpg", "y"]], "entry 1: expected an object"),
        ("d.jsonl", '{"image": "a.jpg", "caption": "x"}\n# more\n', "line 2.*not valid JSON"),
        ("d.csv", "image,caption\na.jpg,x\n,y\n", "line 3: no file"),
        ("d.csv", "Bild;Legende\na.jpg;x\n", "found 'Bild', 'Legende'"),
        ("d.csv", "image,caption_en,caption_de\na.jpg,x,y\n", "'caption_en', 'caption_de'"),
        ("d.csv", "image,label,label\na.jpg,x,y\n", "two columns"),
        ("d.csv", "a.jpg,x,train\n", "header row"),
        ("d.txt", "a.jpg\tx\ttrain\n", "header row"),
        ("d.txt", "image\turl\na.jpg\tx\n", "found 'image', 'url'"),
        ("d.txt", "a.jpg\nb.jpg\n", "header row"),
        ("d.csv", "image,caption\n", "no records"),
        ("d.csv", "\n", "empty"),
        ("d.jsonl", '{"image": "a.jpg", "caption": "x"}\n{"image": "b', "line 2.*not valid JSON"),
        ("d.json", '[{"image": "a.jpg", "caption": "x", "caption": "y"}]', "'caption' twice"),
        ("d.json", [{"image": "a.jpg", "label": ["x", "y"]}], "entry 1: the label is a list"),
        (
            "d.json",
            {"images": [{"id": 1}], "annotations": [{"image_id": 1, "category_id": 2, "bbox": []}]},
            "category_id",
        ),
        pytest.param("d.json", "[" * 100_000, "nested too deeply", id="nesting"),
    ],
)
def test_mistakes_are_named(write, name, content, message):
    with pytest.raises(InputError, match=message):
        read_records(Source(write(name, content)))


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("c.txt", "tench, Tinca tinca\n\nno\n", {"0": "tench, Tinca tinca", "1": "no"}),
        ("c.txt", "3 wood\n5 iron\n", {"0": "3 wood", "1": "5 iron"}),
        ("c.txt", "n02102040 springer\nn01440764 tench\n", {"n02102040": "springer", "n01440764": "tench"}),
        ("c.txt", "air drumming\t1\nabseiling\t0\n", {"0": "abseiling", "1": "air drumming"}),
        ("c.txt", "1 cat\n2 big dog\n", {"1": "cat", "2": "big dog"}),
        ("c.csv", 'id,name\n0,cat\n1,"dog, big"\n', {"0": "cat", "1": "dog, big"}),
        ("c.json", ["cat", "dog"], {"0": "cat", "1": "dog"}),
        ("c.json", {"dog": 1, "cat": 0}, {"0": "cat", "1": "dog"}),
        ("c.json", {"0": ["n01440764", "tench"]}, {"n01440764": "tench"}),
    ],
)
def test_label_names(write, name, content, expected):
    assert list(read_label_names(write(name, content)).items()) == list(expected.items())


def test_caption_results(write):
    rows = [{"image_id": 1, "caption": "x"}, {"image_id": "02", "caption": ""}]
    assert read_caption_results(write("r.json", rows)) == {1: "x", "02": ""}
    with pytest.raises(InputError, match="entry 3: image_id 1 has a second"):
        read_caption_results(write("r.json", [*rows, {"image_id": "1", "caption": "y"}]))


@pytest.mark.parametrize("case", [fuzz_readers.round_trip, fuzz_readers.damage])
def test_seeded_properties(tmp_path, case):
    for seed in [*range(300), 3507, 3949, 8868, 52232]:  # The last have line breaks that once hid the header.
        case(seed, tmp_path)


def test_readers_do_not_import_torch():
    code = "import sys, uniperceiver.data.read, uniperceiver.cli.check_data; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
