"""Folders, splits, the places of media, and the layouts of public data sets."""

import json
import unicodedata
from collections import Counter

import pytest

from uniperceiver.data.read import read_records
from uniperceiver.data.records import Source
from uniperceiver.errors import InputError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def lay_out(root, media, texts=()):
    for name, content in [*((name, "") for name in media), *dict(texts).items()]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def files(root, source):
    return [record.file.relative_to(root).as_posix() for record in read_records(source)]


def labels(source):
    return [(record.label, record.split) for record in read_records(source, "label")]


@pytest.mark.parametrize(
    "names, media",
    [
        (["a.jpg", "b.jpg"], ["images/a.jpg", "images/b.jpg"]),
        (["a.jpg", "b.jpg"], ["holiday/a.jpg", "holiday/b.jpg"]),
        (["a.jpg", "b.jpg"], ["one/a.jpg", "two/b.jpg"]),
        (["1.jpg", "1.jpg"], ["images/cat/1.jpg", "images/dog/1.jpg"]),
        (["x\\a.jpg", "./x/B.JPG"], ["x/a.jpg", "x/b.jpg"]),
        (["café.jpg", "b"], [unicodedata.normalize("NFD", "café.jpg"), "b.png"]),
        (["D:\\me\\x\\a.jpg", "/home/me/x/b.jpg"], ["x/a.jpg", "x/b.jpg"]),
        (["{root}/p/q/r/s/a.jpg", "b.jpg"], ["p/q/r/s/a.jpg", "b.jpg"]),
    ],
)
def test_media_are_found(root, names, media):
    lay_out(root, media, {"d.csv": f"image,label\n{names[0]},cat\n{names[1]},dog\n".format(root=root)})
    assert files(root, Source(root / "d.csv")) == media


def test_a_missing_file_is_not_replaced_by_a_namesake(root):
    table = "image,label\n1.jpg,x\n2.jpg,y\n"
    lay_out(root, ["train/1.jpg", "test/1.jpg", "test/2.jpg"], {"train.csv": table, "test.csv": table})
    assert files(root, Source(root / "train.csv")) == ["train/1.jpg", "train/2.jpg"]
    assert files(root, Source(root / "test.csv")) == ["test/1.jpg", "test/2.jpg"]
    assert files(root, Source(root / "test.csv", root / "train")) == ["train/1.jpg", "train/2.jpg"]
    assert files(root, Source(root)) == ["train/1.jpg", "train/2.jpg", "test/1.jpg", "test/2.jpg"]


def test_two_possible_folders_are_an_error(root):
    lay_out(root, ["raw/1.jpg", "edited/1.jpg"], {"d.csv": "image,label\n1.jpg,x\n"})
    with pytest.raises(InputError, match="both .*edited and .*raw"):
        read_records(Source(root / "d.csv"))


def test_class_folders_with_splits_and_names(root):
    media = ["train/n1/a.JPEG", "train/n2/deep/b.mp4", "valid/n1/c.png", "test/d.jpg", "train/n1/._a.JPEG"]
    lay_out(root, [*media, "train/n1/Thumbs.db"], {"classes.txt": "n1\ttench\nn2\tchurch\n"})
    assert labels(Source(root)) == [("tench", "train"), ("church", "train"), ("tench", "val")]
    assert labels(Source(root, split="dev")) == [("tench", "val")]
    assert labels(Source(root / "valid")) == [("tench", None)]
    with pytest.raises(InputError, match="splits are: train, val"):
        labels(Source(root, split="holdout"))


@pytest.mark.parametrize("classes", [["bus", "car", "train"], ["bus", "train"], ["photo", "picture", "video"]])
def test_classes_may_be_named_like_splits_or_media_folders(root, classes):
    lay_out(root, [f"{name}/1.jpg" for name in classes], {"README.txt": "Vehicles"})
    assert labels(Source(root)) == [(name, None) for name in classes]


def test_a_class_folder_is_one_class_in_either_unicode_form(root):
    lay_out(root, ["train/cafe\u0301/a.jpg", "train/dog/b.jpg", "val/caf\u00e9/c.jpg", "val/dog/d.jpg"])
    assert {label for label, _ in labels(Source(root))} == {"caf\u00e9", "dog"}


def test_a_class_has_its_own_files_first_and_links_that_circle_are_passed_over(root):
    media = ["cat/z.jpg", "cat/a/c.jpg", "cat/a/b/a.jpg", "cat/a b/a.jpg", "dog/a.jpg"]
    lay_out(root, media)
    for name, target in {"up": root, "back": root / "cat", "itself": "itself"}.items():
        (root / "cat/a" / name).symlink_to(target)
    assert files(root, Source(root)) == media


def test_stray_files_do_not_hide_class_folders(root):
    media = ["train/cat/1.jpg", "train/dog/1.jpg", "val/cat/2.jpg"]
    lay_out(root, media, {"info.json": {"version": 1}})
    assert labels(Source(root)) == [("cat", "train"), ("dog", "train"), ("cat", "val")]


@pytest.mark.parametrize(
    "texts",
    [
        {"a.txt": "A dog.\n"},
        {"metadata.jsonl": {"file_name": "a.jpg", "text": "A dog."}},
        {"mine.txt": "a.jpg\tA dog."},
    ],
)
def test_a_folder_of_photos_with_captions(root, texts):
    lay_out(root, ["a.jpg"], texts)
    (record,) = read_records(Source(root), "captions")
    assert (record.file, record.captions) == (root / "a.jpg", ("A dog.",))


def test_karpathy(root):
    images = [
        {"filepath": "val2014", "filename": f"{at}.jpg", "imgid": 0, "cocoid": at, "split": split, "sentences": [said]}
        for at, (split, said) in enumerate([("restval", {"raw": "A b."}), ("val", {"tokens": ["c", "d"]})], 5)
    ]
    lay_out(root, ["val2014/5.jpg", "val2014/6.jpg"], {"annotations/k.json": {"images": images, "dataset": "coco"}})
    records = read_records(Source(root / "annotations/k.json"))
    assert [(each.id, each.captions, each.split) for each in records] == [(5, ("A b.",), "train"), (6, ("c d",), "val")]
    assert files(root, Source(root / "annotations/k.json", split="validation")) == ["val2014/6.jpg"]


@pytest.mark.parametrize("images", [{}, {"images": [{"id": 7}, {"id": "08"}]}])
def test_coco_needs_no_images(root, images):
    notes = [{"image_id": key, "id": 1, "caption": text} for key, text in [(7, "x"), ("08", "y"), (7.0, "z")]]
    lay_out(root, [], {"c.json": images | {"annotations": [*notes[:2], notes[2 if images else 0] | {"caption": "z"}]}})
    records = read_records(Source(root / "c.json"), "captions")
    assert [(record.id, record.captions) for record in records] == [(7, ("x", "z")), ("08", ("y",))]


def test_coco_style_questions(root):
    note = {"id": 5, "image_id": 1, "question": "What?", "answer": "x"}
    lay_out(root, [], {"c.json": {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [note]}})
    (record,) = read_records(Source(root / "c.json"))
    assert (record.file.name, record.id, record.question, record.answers) == ("a.jpg", 5, "What?", ("x",))


def coco(image):
    return {"images": [{"id": 1, **image}], "annotations": [{"id": 9, "image_id": 1, "caption": "x"}]}


@pytest.mark.parametrize(
    "name, content, media, expected",
    [
        ("annotations/captions_val2017.json", coco({"file_name": "1.jpg"}), None, "val2017/1.jpg"),
        ("new/captions_test5k.json", coco({"file_name": "1.jpg", "file_path": "val2014"}), "o", "o/val2014/1.jpg"),
        ("new/caption_msvd_val_cocostyle.json", coco({"file_name": "a.b_1_9"}), "Clips", "Clips/a.b_1_9.avi"),
        ("f/all_2014.jsonline", {"id": 1, "img_path": "1.jpg", "sentences": ["x"]}, "f30", "f30/1.jpg"),
        ("meta/val.txt", "n1/1.JPEG 0\n", ".", "val/n1/1.JPEG"),
        ("meta/22k.txt", "n00004475 12 0\n", ".", "n00004475/n00004475_12.JPEG"),
        ("vg.json", {"phrase": {"1": ["x"]}, "subset": {"1": "VG_100K"}}, ".", "VG_100K/1.jpg"),
    ],
)
def test_published_layouts(root, name, content, media, expected):
    lay_out(root, [expected, "train/n1/1.JPEG", "train2017/1.jpg"], {name: content})
    assert files(root, Source(root / name, media and root / media)) == [expected]


def test_index_labels_are_named(root):
    lay_out(root, [], {"val.txt": "a b.JPEG 1\nc.JPEG 0\n", "names.txt": "n01440764 tench\nn02102040 springer\n"})
    assert labels(Source(root / "val.txt")) == [("1", None), ("0", None)]
    assert labels(Source(root / "val.txt", None, "val", {}, root / "names.txt")) == [
        ("springer", "val"),
        ("tench", "val"),
    ]
    lay_out(root, [], {"names.txt": "tench\n"})
    with pytest.raises(InputError, match="line 1: the label '1' is not in"):
        labels(Source(root / "val.txt", label_names=root / "names.txt"))


def test_sentence_labels_are_named_only_on_request(root):
    lay_out(root, [], {"dev.tsv": "sentence\tlabel\nGood\t1\n", "classes.txt": "bad\ngood\n"})
    assert read_records(Source(root / "dev.tsv"))[0].label == "1"
    assert read_records(Source(root / "dev.tsv", label_names=root / "classes.txt"))[0].label == "good"


def test_kinetics(root):
    clips = {"a.mp4": ("training", "air drumming"), "b": ("validation", "abseiling")}
    database = {name: {"subset": subset, "annotations": {"label": label}} for name, (subset, label) in clips.items()}
    media = ["training/air_drumming/a.mp4", "validation/abseiling/b.mp4"]
    texts = {"annotation.json": {"database": database}, "category_mapping.txt": "abseiling\t0\nair_drumming\t1\n"}
    lay_out(root, media, texts)
    assert files(root, Source(root / "annotation.json", root)) == media
    assert labels(Source(root / "annotation.json")) == [("air_drumming", "train"), ("abseiling", "val")]


def test_vqa_finds_its_partner_and_images(root):
    questions = [{"image_id": 42, "question": f"Q{at}?", "question_id": at} for at in (1, 2)]
    notes = [
        {"image_id": 42, "question_id": at, "answers": [{"answer": str(at), "answer_id": 1}] * 10} for at in (2, 1)
    ]
    texts = {
        "vqa/v2_OpenEnded_mscoco_val2014_questions.json": {"data_subtype": "val2014", "questions": questions},
        "vqa/v2_mscoco_val2014_annotations.json": {"data_subtype": "val2014", "annotations": notes},
    }
    image = "val2014/COCO_val2014_000000000042.jpg"
    lay_out(root, [image, "vqa/v2_mscoco_train2014_annotations.json"], texts)
    for name in texts:
        found = [(each.id, each.file, each.question, each.answers) for each in read_records(Source(root / name))]
        assert found == [(at, root / image, f"Q{at}?", (str(at),) * 10) for at in (1, 2)]
    (root / name).unlink()
    with pytest.raises(InputError, match="annotations file"):
        read_records(Source(root / next(iter(texts))))


MNLI = "index promptID pairID genre p1 p2 p3 p4 sentence1 sentence2 label1"


@pytest.mark.parametrize(
    "header, row, label",
    [
        ("sentence label", "A|0", "0"),
        ("", "gj04|1||A", "1"),
        ("index sentence1 sentence2 label", "0|A|B|not_entailment", "not_entailment"),
        ("index question sentence label", "0|A|B|entailment", "entailment"),
        ("Quality #1_ID #2_ID #1_String #2_String", "1|70|71|A|B", "1"),
        ("id qid1 qid2 question1 question2 is_duplicate", "0|1|2|A|B|1", "1"),
        (f"{MNLI} gold_label", "0|1|1n|g|(|(|(|(|A|B|entailment|neutral", "neutral"),
        (f"{MNLI} label2 label3 label4 label5 gold_label", "0|1|1n|g|(|(|(|(|A|B|e|e|e|e|e|neutral", "neutral"),
    ],
)
@pytest.mark.parametrize("need", [None, "labelled_text"])
def test_glue_with_and_without_headers(root, header, row, label, need):
    texts = ('"Go."', '"No, see a.jpg')[: 1 + ("B" in row)]
    body = (row.replace("|", "\t").replace("A", texts[0]).replace("B", texts[-1]) + "\n") * 2
    lay_out(root, [], {"dev.tsv": header.replace(" ", "\t") + "\n" + body, "processed/dev.tsv": body})
    for name in ("dev.tsv", "processed/dev.tsv"):
        assert [(record.texts, record.label) for record in read_records(Source(root / name), need)] == [
            (texts, label)
        ] * 2


def test_split_lists(root, caplog):
    tokens = "a.jpg#0\tx\na.jpg#1\ty\nb.jpg#0\tz\n2258277193_586949ec62.jpg.1#0\tw\n"
    lay_out(
        root, [], {"text/t.txt": tokens, "text/Flickr_8k.devImages.txt": "b.jpg\n", "mine.txt": "images\\a\nq.jpg\n"}
    )
    path = root / "text/t.txt"
    assert [record.split for record in read_records(Source(path))] == [None, "val"]
    assert files(root, Source(path, split="Flickr_8k.devImages.txt")) == ["text/b.jpg"]
    assert files(root, Source(path, split=str(root / "mine.txt"))) == ["text/a.jpg"]
    assert "jpg.1 is skipped" in caplog.text and "such as q.jpg" in caplog.text


@pytest.mark.parametrize(
    "name, counts",
    [
        ("flickr8k/dataset_flickr8k.json", {"train": 6000, "val": 1000, "test": 1000}),
        ("flickr8k/Flickr8k_text/Flickr8k.token.txt", {"train": 6000, "val": 1000, "test": 1000, None: 91}),
        ("coco_sample/annotations/captions_train2017.json", {None: 50}),
        ("imagenette", {"train": 1500, "val": 500}),
        ("weizmann/labels.csv", {"train": 48, "test": 24}),
        ("msvd/captions.json", {None: 48}),
        ("daquar", {"train": 6795, "test": 5673}),
        ("daquar/all_qa_pairs.txt", {"train": 6795, "test": 5673}),
        ("glue/SST-2", {"train": 67349, "val": 872}),
        ("glue/MRPC", {"train": 3668, "val": 408}),
        ("glue/RTE", {"train": 2490, "val": 277}),
        ("wikitext2/wiki.valid.tokens", {None: 2461}),
    ],
)
def test_real_data(shared, name, counts):
    records = read_records(Source(shared / "data" / name))
    assert Counter(record.split for record in records) == counts
    assert all(file.is_file() for file in {record.file for record in records} - {None})
