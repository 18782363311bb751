"""The files that other tools write: workbooks, chats, labelling tools, downloaded benchmarks and folders."""

import json
import zipfile
from datetime import date

import pytest
from test_readers_layouts import files, labels, lay_out

from uniperceiver.data import Source, read_records
from uniperceiver.data.check import check_data
from uniperceiver.errors import InputError
from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.media_files import find_media
from uniperceiver.search.folders import list_media

PHOTOS = ["a.jpg", "b.jpg"]
CAPTIONS = [("a.jpg", ("A café, by night.",)), ("b.jpg", ("Two boats.",))]
SAVED = {
    "clean": lambda text: text.encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "ansi": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


@pytest.fixture(params=SAVED)
def save(request, root):
    """`lay_out`, with the texts saved in one of the ways of Windows."""

    def save(media, texts):
        lay_out(root, [*media, *texts])
        for name, content in texts.items():
            text = content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
            (root / name).write_bytes(SAVED[request.param](text))

    return save


def captions(path, need=None):
    return [(record.file.name, record.captions) for record in read_records(Source(path), need)]


def questions(path):
    return [(record.file.name, record.question, *record.answers) for record in read_records(Source(path))]


def lines(*objects):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects)


@pytest.mark.parametrize("litter", ["#recycle", "#snapshot", "@eaDir", "@Recycle", "$Recycle.Bin", "lost+found"])
def test_folders_of_drives_and_servers_are_passed_over(root, litter):
    lay_out(root, ["trash/a.jpg", "#1/b.jpg", f"{litter}/c.jpg", f"trash/{litter}/d.jpg"])
    assert labels(Source(root)) == [("#1", None), ("trash", None)]
    assert list_media(root).names == ["#1/b.jpg", "trash/a.jpg"]
    assert [file.name for file in find_media([root])] == ["b.jpg", "a.jpg"]


@pytest.mark.parametrize(
    "table",
    [
        "filename, oak, text\na.jpg, 0, 1\nb.jpg, 1, 0\n",
        "filename,oak,text,notes\na.jpg,0,1,blurred\nb.jpg,1,0,\n",
        "Leaves;;\n;;\nimage_id;oak;text\na;0.0;1.0\n;;\nb;1.0;0.0\n",
        "File\toak\ttext\tUnlabeled\na.jpg\tFALSE\tTRUE\tFALSE\nb.jpg\tTRUE\tFALSE\tFALSE\nc.jpg\tFALSE\tFALSE\tTRUE\n",
    ],
)
def test_a_column_for_each_class(root, save, table):
    save(PHOTOS, {"_classes.csv": table})
    assert labels(Source(root)) == [("text", None), ("oak", None)] and files(root, Source(root)) == PHOTOS


def test_a_label_of_0_or_1_is_no_column_of_a_class(root):
    lay_out(root, PHOTOS, {"d.csv": "image,label,blurred\na.jpg,0,1\nb.jpg,1,1\n"})
    assert labels(Source(root)) == [("0", None), ("1", None)]


@pytest.mark.parametrize(
    "rows",
    [
        "image,label\nb.jpg,['oak']\na.jpg,\"['oak', 'elm']\"",
        'image,label\nb.jpg,[3]\na.jpg,"[3, 4]"',
        'image,choice\nb.jpg,oak\na.jpg,"{""choices"":[""oak"",""elm""]}"',
        "image,oak,elm\nb.jpg,1,0\na.jpg,1,1",
    ],
)
def test_a_file_has_one_label(root, rows):
    lay_out(root, PHOTOS, {"two.csv": rows, "one.csv": rows.rpartition("\n")[0]})
    assert read_records(Source(root / "one.csv"))[0].label in ("oak", "3")
    with pytest.raises(InputError, match="two.csv, line 3: the label is a list of 2. A file has one label"):
        read_records(Source(root / "two.csv"))


@pytest.mark.parametrize("media", [["images/a.jpg", "images/b.jpg"], ["up/0123abcd-a.jpg", "up/fedc9876-b.jpg"]])
def test_label_studio(root, save, media):
    names = ["/data/upload/1/0123abcd-a.jpg", "/data/upload/1/fedc9876-b.jpg"]

    def export(key, values):
        skipped = {"was_cancelled": True, "result": [{"value": {key: ["skipped"]}}]}
        notes = [[skipped, {"result": [{"from_name": "x", "value": {key: list(each)}}]}] for each in values]
        return [{"id": at, "data": {"image": names[at]}, "annotations": each} for at, each in enumerate(notes)]

    table = f"annotation_id,annotator,choice,id,image\n1,1,oak,1,{names[0]}\n2,1,elm,2,{names[1]}\n"
    typed, chosen = export("text", [texts for _, texts in CAPTIONS]), export("choices", [["oak"], ["elm"]])
    save(media, {"a.csv": table, "typed.json": typed, "chosen.json": chosen})
    assert labels(Source(root / "a.csv")) == labels(Source(root / "chosen.json")) == [("oak", None), ("elm", None)]
    assert [texts for _, texts in captions(root / "typed.json")] == [texts for _, texts in CAPTIONS]
    assert all(files(root, Source(root / name)) == media for name in ("a.csv", "typed.json", "chosen.json"))


def test_two_uploads_of_one_name_are_not_taken_for_one_file(root):
    lay_out(root, ["a.jpg"], {"d.csv": "image,choice\n" + "".join(f"/data/upload/1/{n * 8}-a.jpg,{n}\n" for n in "ab")})
    assert not any(record.file.is_file() for record in read_records(Source(root / "d.csv")))


@pytest.mark.parametrize(
    ("part", "extra"),
    [
        ({"type": "image"}, {"images": ["a.jpg"]}),
        ({"type": "image", "image": "a.jpg"}, {}),
        ({"type": "image_url", "image_url": {"url": "a.jpg"}}, {}),
        ({"type": "text", "text": "<image>"}, {"images": [{"path": "a.jpg"}]}),
    ],
)
def test_messages(root, save, part, extra):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [part, {"type": "text", "text": "Where is it?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "in a café"}]},
    ]
    save(PHOTOS, {"d.jsonl": lines(extra | {"messages": messages})})
    assert questions(root / "d.jsonl") == [("a.jpg", "Where is it?", "in a café")]


@pytest.mark.parametrize("need", [None, "captions"])
def test_img2datasets_folders(root, save, need):
    texts = {"00000/0.txt": "A café,\nby night.", "00001/1.txt": "Corrected.", "00000_stats.json": {"count": 1}}
    texts |= {"00000/0.json": {"caption": "A café,\nby night."}, "00001/1.json": {"caption": "Wrong.", "key": "1"}}
    save(["00000/0.jpg", "00001/1.jpg", "00000.parquet"], texts)
    assert captions(root, need) == [("0.jpg", ("A café,\nby night.",)), ("1.jpg", ("Corrected.",))]
    with pytest.raises(InputError, match="expected columns for file and label"):
        labels(Source(root))


def test_numbered_folders_of_pictures_alone_are_classes(root):
    lay_out(root, ["00000/a.ppm", "00001/b.ppm"])
    assert labels(Source(root)) == [("00000", None), ("00001", None)]


@pytest.mark.parametrize("suffix", [".caption", ".TXT", ".jpg.txt"])
def test_a_caption_file_beside_each_picture(root, save, suffix):
    save([*PHOTOS, "draft.xlsx"], {name[0] + suffix: text + "\n" for name, (text,) in CAPTIONS})
    assert captions(root) == CAPTIONS


def test_a_metadata_file_in_each_folder(root, save, caplog):
    texts = {"one/metadata.csv": 'file_name,text\na.jpg,"A café, by night."\n'}
    texts |= {"two/deep/metadata.jsonl": lines({"file_name": "a.jpg", "text": "Two boats."})}
    save(["one/a.jpg", "two/deep/a.jpg", "three/c.jpg"], texts)
    assert [texts for _, texts in captions(root)] == [texts for _, texts in CAPTIONS]
    assert files(root, Source(root)) == ["one/a.jpg", "two/deep/a.jpg"] and "left out: three" in caplog.text
    assert [label for label, _ in labels(Source(root))] == ["one", "three", "two"]


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    lay_out(path.parent, PHOTOS)
    book.save(path)
    return book


@pytest.mark.parametrize("top", [[["image", "caption"]], [["Holiday"], [], [" Image ", "CAPTION", None, "Notes"]], []])
def test_a_workbook(root, top):
    rows = [*top, ["a.jpg", "A café, by night. "], [], ["b.jpg", "Two boats."], ["Total", 2]]
    workbook(root / "d.xlsx", About=[["Made in May"]], Photos=rows)
    (root / "~$d.xlsx").touch()
    assert captions(root / "d.xlsx") == captions(root) == CAPTIONS
    assert read_records(Source(root))[1].origin.endswith(f"d.xlsx, sheet Photos, row {len(top) + 3}")


def test_a_workbooks_sheets_and_numbers(root, caplog):
    sheets = {"Train": [["image", "label"], ["a.jpg", 7.0]], "Test": [["image", "label"], ["b.jpg", 7]]}
    book = workbook(root / "d.xlsx", **sheets, Old=[["image", "label"], ["a.jpg", 1]])
    book["Test"]["B2"].number_format = "000"
    book.save(root / "d.xlsx")
    assert labels(Source(root / "d.xlsx")) == [("7", "train"), ("007", "test")]
    assert "the sheet Old is left out" in caplog.text
    with pytest.raises(InputError, match="sheet Train, row 1: expected columns for file and captions"):
        captions(root / "d.xlsx", "captions")
    zipfile.ZipFile(root / "d.xlsx", "w").close()
    with pytest.raises(InputError, match="d.xlsx is not a workbook"):
        captions(root / "d.xlsx")


def test_merged_cells_and_cells_as_they_are_shown(root):
    rows = [["image", "caption", "day", "total"], ["a.jpg", "x", date(2024, 1, 2), 8.7], [None, "y", None, 8.705]]
    sheet = (book := workbook(root / "d.xlsx", Photos=rows))["Photos"]
    sheet.merge_cells("A2:A3")
    sheet["D2"].number_format = sheet["D3"].number_format = "0.00"
    book.save(root / "d.xlsx")
    assert captions(root / "d.xlsx") == [("a.jpg", ("x", "y"))]
    assert [each.fields for each in read_records(Source(root / "d.xlsx"), "fields")] == [
        {"caption": "x", "day": "2024-01-02", "total": "8.70"},
        {"caption": "y", "day": None, "total": "8.705"},
    ]


@pytest.mark.parametrize("folder", ["digits", "train"])
def test_class_names_above_a_data_set_are_not_its_own(root, folder):
    lay_out(root, [f"{folder}/0/a.jpg", f"{folder}/1/b.jpg"], {"classes.txt": "cat\ndog\n"})
    assert labels(Source(root / folder)) == [("0", None), ("1", None)]


@pytest.mark.parametrize(
    "test", ["index\tsentence\n0\tHm.\n", "sentence\tlabel\nHm.\t-1\n", "sentence\tlabel\nHm.\t\n"]
)
def test_an_unlabelled_test_split_is_left_out(root, save, caplog, test):
    save(
        [],
        {
            "train.tsv": "sentence\tlabel\nGood.\t1\nBad.\t-1\n",
            "dev.tsv": "sentence\tlabel\nPoor.\t-1\n",
            "test.tsv": test,
        },
    )
    assert [(each.label, each.split) for each in read_records(Source(root))] == [
        ("1", "train"),
        ("-1", "train"),
        ("-1", "val"),
    ]
    assert "test split is unlabelled, so it is left out" in caplog.text
    with pytest.raises(InputError, match="test.tsv"):
        read_records(Source(root, split="test"), "labelled_text")


def test_a_misnamed_column_of_a_validation_split_is_an_error(root):
    lay_out(root, [], {"train.tsv": "sentence\tlabel\nGood.\t1\n", "dev.tsv": "sentence\tlable\nPoor.\t0\n"})
    with pytest.raises(InputError, match="dev.tsv, line 1: expected columns"):
        read_records(Source(root))


def test_mnlis_sets_stay_apart(root):
    names = ("train", "dev_matched", "dev_mismatched")
    texts = {f"{name}.tsv": f"sentence1\tsentence2\tgold_label\n{name}\tB\tneutral\n" for name in names}
    lay_out(
        root, [], texts | {f"test_{name}.tsv": "sentence1\tsentence2\nA\tB\n" for name in ("matched", "mismatched")}
    )
    splits = dict(zip(names, ("train", "val", "val_mismatched"), strict=True))
    assert {record.texts[0]: record.split for record in read_records(Source(root))} == splits
    for name in names:
        assert [record.texts[0] for record in read_records(Source(root, split=name))] == [name]


def test_vqa_as_downloaded(root):
    def asked(subset):
        return {"data_subtype": subset, "questions": [{"image_id": 4, "question": "What?", "question_id": 40}]}

    texts = {
        f"v2_OpenEnded_mscoco_{name}_questions.json": asked(name) for name in ("val2014", "test2015", "test-dev2015")
    }
    texts["v2_mscoco_val2014_annotations.json"] = {"annotations": [{"question_id": 40, "answers": [{"answer": "a"}]}]}
    image = "test2015/COCO_test2015_000000000004.jpg"
    lay_out(root, [image], texts | {"other/test.json": [{"image": "a.jpg", "question": "Who?"}]})
    (record,) = read_records(Source(root / "v2_OpenEnded_mscoco_test-dev2015_questions.json"), "question")
    assert (record.file, record.id, record.answers) == (root / image, 40, ())
    assert [(each.split, each.answers) for each in read_records(Source(root), "question")] == [("val", ("a",))]
    assert questions(root / "other/test.json") == [("a.jpg", "Who?")]


@pytest.mark.parametrize(
    "clips", [["train/-a_b_000001_000011.mp4", "train/x_000120_000130.mp4"], ["v/-a_b.mp4", "v/x.mkv"]]
)
def test_kinetics_lists(root, save, clips):
    save(clips, {"train.csv": "label,youtube_id,time_start,time_end,split\nrun,-a_b,1,11,train\nsit,x,120,130,train\n"})
    assert files(root, Source(root / "train.csv")) == clips


@pytest.mark.parametrize(
    ("name", "count", "classes"),
    [
        *((f"encodings/{name}.csv", 4, {}) for name in ("gbk", "shift_jis", "cp1251")),
        *((name, 4, {}) for name in ("heic", "label_studio/export.json", "chats/messages.jsonl", "img2dataset")),
        *((name, 4, {}) for name in ("sidecars", "nested_metadata", "workbook")),
        *((name, 4, {"cold": 2, "warm": 2}) for name in ("one_hot", "label_studio/export.csv", "parquet")),
        ("network_share", 3, {"cold": 1, "warm": 2}),
        ("chats/llava.json", 8, {}),
        ("unlabelled_test", 3, {"0": 1, "1": 2}),
        ("minus_one/data.jsonl", 2, {"0": 1, "1": 1}),
        ("kinetics/train.csv", 1, {"bending": 1}),
    ],
)
def test_samples_of_other_tools(shared, name, count, classes):
    report = check_data(Source(path := shared / "cases" / name))
    assert (len(report.records), report.counts()["classes"], report.problems) == (count, classes, [])
    if (expected := path.with_suffix(".expected.csv")).exists():
        assert captions(path) == captions(expected)


def test_heic_photos_are_upright(shared):
    for name in "abcd":
        photo, plain = (
            load_image(shared / f"cases/heic/IMG_{name}.HEIC"),
            load_image(shared / f"cases/sidecars/{name}.jpg"),
        )
        assert photo.size == plain.size
        for corner in [(x, y) for x in (2, -3) for y in (2, -3)]:
            assert photo.getpixel(corner) == pytest.approx(plain.getpixel(corner), abs=24)
