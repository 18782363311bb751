"""Data in WebDataset shards gives what the same data gives as plain files."""

import gzip
import io
import json
import pickle
import random
import tarfile
from dataclasses import replace

import av
import numpy as np
import projects
import pytest
import test_distributed_runs as several
from PIL import Image
from ranks import on_ranks
from test_faults import assert_same_run, at_step, crash
from test_image_cache import tower

from uniperceiver import InputError, Predictor
from uniperceiver.cli.main import main
from uniperceiver.data.check import check_data
from uniperceiver.data.formats.webdataset import list_tar
from uniperceiver.data.read import read_records
from uniperceiver.data.records import Source
from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.video import read_frames, scan_video

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def picture(seed, format="JPEG", **options):
    pixels, stream = np.random.default_rng(seed).integers(256, size=(16, 24, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(stream, format, **options)
    return stream.getvalue()


def write_tar(path, files, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as tar:
        for name, content in files.items() if isinstance(files, dict) else files:
            data = content if isinstance(content, bytes | str) else json.dumps(content)
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def captioned(path, *keys):
    return write_tar(path, [pair for key in keys for pair in ((f"{key}.jpg", picture(key)), (f"{key}.txt", str(key)))])


def read(path, need=None, split=None, **columns):
    return read_records(Source(path, split=split, columns=columns), need)


def content(file):
    with file.open("rb") as stream:
        return stream.read()


@pytest.fixture(scope="module")
def both(data, tmp_path_factory):
    """Overrides that give the same samples in the same order: as plain files, and as shards."""
    root = tmp_path_factory.mktemp("shards")
    for name in ("captions", "questions", "clips"):
        rows = [json.loads(line) for line in (data / f"{name}.jsonl").read_text().splitlines()]
        for start in range(0, len(rows), 10):
            files = {}
            for key, row in enumerate(rows[start : start + 10]):  # Every shard uses the same keys.
                file = data / row.pop("file")
                files |= {f"{key}{file.suffix}": file.read_bytes(), f"{key}.json": row}
                files |= {f"{key}.txt": "\n".join(row.pop("captions"))} if "captions" in row else {}
                files |= {f"{key}.cls": row.pop("label")} if "label" in row else {}
            write_tar(root / name / f"{start // 10:03}.tar", files)
    # A picked validation split depends on the files' names, so each task gets a given one.
    plain = "SOLVER.TASKS_PER_STEP 0 SOLVER.CHECKPOINT_PERIOD 2"
    places = {
        "caption": "captions/{000..002}.tar",
        "retrieval": "captions/*.tar",
        "vqa": "questions",
        "video_classification": "clips/000.tar",
    }
    shards = " ".join(f"TASKS.{task}.DATA {root}/{place}" for task, place in places.items())
    plain += " TASKS.caption.AUGMENT.MIN_SCALE 0.5 TASKS.video_classification.VAL_SPLIT test"
    return list(places), plain, f"{plain} {shards}", root


def test_shards_train_and_resume_as_plain_files_do(data, both, tmp_path, monkeypatch):
    tasks, plain, shards, _ = both
    scores = projects.run(data, tmp_path / "plain", tasks, plain)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
        at_step(patch, 3, crash)
        projects.run(data, tmp_path, tasks, f"{shards} DATALOADER.NUM_WORKERS 2")
    assert projects.run(data, tmp_path, tasks, f"{shards} DATALOADER.NUM_WORKERS 2", resume=True) == scores
    assert_same_run(tmp_path, tmp_path / "plain")
    sheets = [(each / "run/predictions/caption.png").read_bytes() for each in (tmp_path, tmp_path / "plain")]
    assert sheets[0] == sheets[1]
    predictor = Predictor.from_pretrained(tmp_path / "run")
    assert predictor.evaluate("caption", both[3] / "captions/{000..002}.tar").metrics == scores["caption"]


def test_ranks_and_their_workers_share_out_shards(data, both, tmp_path):
    tasks, plain, shards, _ = both
    projects.run(data, tmp_path / "plain", tasks, f"{plain} SOLVER.EPS 0.01")
    file = projects.write_config(data, tmp_path, tasks)
    overrides = f"{shards} SOLVER.EPS 0.01 DATALOADER.NUM_WORKERS 1"
    on_ranks(2, several.run_all, [(file, overrides, "stop_at_two"), (file, overrides, None)])
    several.assert_same_run(tmp_path, tmp_path / "plain")


def test_members_share_the_image_cache_with_plain_files(data, both, tmp_path, store):
    frozen = tower(tmp_path / "tower")
    projects.run(data, tmp_path, ["caption"], f"{frozen} TASKS.caption.DATA {both[3]}/captions")
    entries = sorted(store.glob("*.safetensors"))
    projects.run(data, tmp_path / "plain", ["caption"], frozen)
    assert len(entries) == 2 * 21 and sorted(store.glob("*.safetensors")) == entries
    assert_same_run(tmp_path, tmp_path / "plain")


def test_shards_of_the_webdataset_package(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(str(tmp_path / "part-%03d.tar"), maxcount=4, verbose=0) as writer:
        for key in range(10):
            sample = {"jpg": picture(key), "txt": f"Café {key}.", "cls": key % 3, "json": {"caption": "Other."}}
            writer.write({"__key__": f"folder.v1/{'long' * 30}{key}", **sample})
    pattern = tmp_path / "part-{000..002}.tar"
    theirs = list(webdataset.WebDataset(str(pattern), shardshuffle=False))
    assert len(theirs) == 10
    assert [(content(each.file), each.captions, each.label) for each in read(pattern)] == [
        (each["jpg"], (each["txt"].decode(),), each["cls"].decode()) for each in theirs
    ]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_listing_equals_tarfiles(tmp_path, format):
    draw = random.Random(0)
    names = ["a.jpg", "./b.txt", "é 犬.png", f"{'d' * 90}/{'e' * 90}.jpg", "empty", "block"]
    path = write_tar(tmp_path / "a.tar", zip(names, map(draw.randbytes, (1, 511, 513, 9, 0, 512)), strict=True), format)
    with tarfile.open(path, "a", format=format) as tar:
        folder, link = tarfile.TarInfo("folder"), tarfile.TarInfo("copy.jpg")
        folder.type, link.type, link.linkname = tarfile.DIRTYPE, tarfile.LNKTYPE, "a.jpg"
        tar.addfile(folder)
        tar.addfile(link)
    with tarfile.open(path) as tar, path.open("rb") as stream:
        expected = {each.name.removeprefix("./"): tar.extractfile(each).read() for each in tar if not each.isdir()}
        found = {name: path.read_bytes()[at : at + size] for name, (at, size) in list_tar(path, stream).items()}
    assert found == expected and len(found) == 7


def test_img2datasets_folder(tmp_path):
    for shard in range(2):
        meta = {"url": "https://example.com/a.jpg", "key": "0", "caption": "From JSON.", "alt": "Alt.", "error": None}
        files = {f"{shard}.jpg": picture(shard), f"{shard}.json": meta, f"{shard}.txt": "One.\r\n\r\nTwo.\n"}
        write_tar(tmp_path / f"0000{shard}.tar", files | {"._0.jpg": b"\0", "README.txt": "Hi", f"{shard}.npy": b"\0"})
        (tmp_path / f"0000{shard}.parquet").write_bytes(b"PAR1")
        (tmp_path / f"0000{shard}_stats.json").write_text('{"count": 1}')
    records = read(tmp_path)
    assert [(each.key, each.captions) for each in records] == [(f"0000{n}.tar/{n}.jpg", ("One.", "Two.")) for n in "01"]
    assert records[0].origin == f"{tmp_path}/00000.tar, sample 0"
    assert read(tmp_path, captions="caption,alt")[0].captions == ("From JSON.", "Alt.")
    assert read(tmp_path, "text")[0].file is None
    with pytest.raises(InputError, match="COLUMNS.captions is 'title', but the columns are .*'alt'"):
        read(tmp_path, captions="title")
    with pytest.raises(InputError, match="00000.tar, sample 0: expected columns for file and label"):
        read(tmp_path, "label")


def test_labels_texts_and_chosen_extensions(tmp_path):
    files = {"a.cls": "1", "b.png": picture(1, "PNG"), "a.seg.png": picture(2), "a.JPG": picture(0), "b.cls": "0\n"}
    path = write_tar(tmp_path / "classes.tar", files)
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    assert [(each.file.name, each.label) for each in read(path)] == [("a.JPG", "dog"), ("b.png", "cat")]
    assert [each.file.name for each in read(path, image="seg.png;png")] == ["a.seg.png", "b.png"]
    with pytest.raises(InputError, match="has no mp4 in its samples, only cls, "):
        read(path, file="mp4")
    path = write_tar(tmp_path / "own.tar", {"a.jpg": picture(0), "a.png": picture(1), "a.de": "Ein Hund."})
    assert [(each.file.name, each.captions) for each in read(path, file="png", captions="de")] == [
        ("a.png", ("Ein Hund.",))
    ]
    with pytest.raises(InputError, match="sample a: has both jpg and png. Choose in COLUMNS"):
        read(path, captions="de")
    path = write_tar(tmp_path / "text/a.tar", {"a.txt": "One.\nTwo.", "b.txt": "Three.".encode("utf-16")})
    assert [each.texts for each in read(path)] == [("One.\nTwo.",), ("Three.",)]
    with pytest.raises(InputError, match="has no image or video in its samples, only txt"):
        read(path, "captions")
    path = write_tar(tmp_path / "text/b.tar", {"a.json": {"premise": "P", "hypothesis": "H", "label": 2}})
    assert [(each.texts, each.label) for each in read(path)] == [(("P", "H"), "2")]


def test_patterns_and_splits(tmp_path):
    def found(name, split=None):
        return [(int(each.captions[0]), each.split) for each in read(tmp_path / name, "captions", split)]

    for key, name in enumerate(["a/train-09", "a/train-10", "a/validation-00", "b/train/9", "b/train/10", "b/test/0"]):
        captioned(tmp_path / f"{name}.tar", key)
    assert found("a") == found("a/*") == [(0, "train"), (1, "train"), (2, "val")]
    assert found("a/train-{09..10}.tar") == found("a/train-??.tar") == [(0, None), (1, None)]
    assert found("b/train/{10..9}.tar") == [(4, None), (3, None)]
    assert (
        found("b") == found("b/{test,train}/*.tar") == found("b/**/*.tar") == [(4, "train"), (3, "train"), (5, "test")]
    )
    (tmp_path / "a/train-09.tar").write_bytes(b"never opened")
    assert found("a", "val") == found("a/validation-00.tar", "val") == [(2, "val")]
    for name, message in {
        "a/train-{09..999999999999}.tar": "more than 1,000,000 shards",
        "a/train-{09..11}.tar": "train-11.tar does not exist, though",
        "a/test-*.tar": "matches no .tar or .parquet file",
        "a/none.tar": "does not exist",
        "https://example.com/{0..9}.tar": r"not fetched from URLs or pipes \(https:",
        "pipe:cat a.tar": "not fetched from URLs or pipes",
    }.items():
        with pytest.raises(InputError, match=message):
            found(name)


def test_an_archive_beside_its_contents_is_no_shard(tmp_path):
    captioned(tmp_path / "images.tar", 0)
    (tmp_path / "a.jpg").write_bytes(picture(1))
    (tmp_path / "a.txt").write_text("Unpacked.")
    assert [each.captions for each in read(tmp_path)] == [("Unpacked.",)]
    folder = captioned(tmp_path / "other/images.tar", 0).parent
    (folder / "images_stats.json").write_text("{}")
    assert [each.captions for each in read(folder)] == [("0",)]
    (folder / "images_stats.json").unlink()
    (folder / "captions.json").write_text('{"a.jpg": "Listed."}')
    assert [each.captions for each in read(folder, "captions")] == [("Listed.",)]


def test_a_bad_shard_never_loses_samples_silently(tmp_path):
    path = captioned(tmp_path / "a.tar", 0, 1)
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        third, end = tar.getmembers()[2].offset, tar.getmembers()[3].offset_data + 512
    for length in range(512, end + 512, 256):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="a.tar is cut off"):
            read(path)
    for data, message in [
        (whole[:third] + b"x" + whole[third + 1 :], f"damaged at byte {third:,}"),
        (whole[:third] + bytes(512) + whole[third + 512 :], "data after its end mark"),
        (whole[:third] + bytes(len(whole) - third) + whole, "data after its end mark"),
        (gzip.compress(whole), "compressed.*unpack it"),
        (b"<html>Not found</html>", "not a tar file"),
        (b"", "is empty"),
        (bytes(10240), "has no records"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=message):
            read(path)
    for files, message in [
        ([("a.txt", "One."), ("a.txt", "Two.")], "holds a.txt twice"),
        ({"a.jpg": picture(0), "a.json": "{"}, "a.tar/a.json, line 1, column 2: not valid JSON"),
        ({"a.jpg": picture(0), "a.txt": picture(0)}, "a.tar/a.txt is not a text file"),
    ]:
        with pytest.raises(InputError, match=message):
            read(write_tar(path, files))


def test_samples_with_a_missing_part(data, tmp_path, caplog, capsys):
    files = {"0.jpg": picture(0), "0.txt": "Whole.", "1.txt": "No image.", "2.jpg": picture(2)}
    write_tar(
        tmp_path / "s/0.tar", files | {"3.jpg": picture(3)[:400], "3.txt": "Cut.", "4.jpg": b"", "4.txt": "Empty."}
    )
    write_tar(tmp_path / "s/1.tar", {"5.jpg": picture(5)})
    report = check_data(Source(tmp_path / "s"))
    assert sorted((each.origin[-1], each.kind) for each in report.problems) == list(
        zip("1234", ["missing", "empty", "unreadable", "unreadable"], strict=True)
    )
    records = read(tmp_path / "s")
    assert "0.tar, sample 2: the caption is empty and is left out (1 in all" in caplog.text
    assert "1.tar is unlabelled, so it is left out" in caplog.text
    assert [each.file.is_file() for each in records] == [True, False, True, True]
    with pytest.raises(InputError, match="0.tar/1.jpg is not in its shard"):
        load_image(records[1].file)
    with pytest.raises(InputError, match="sample 1: .*1.jpg does not exist"):
        projects.run(data, tmp_path, ["caption"], f"TASKS.caption.TEST_DATA {tmp_path}/s")
    assert main(["check-data", f"{tmp_path}/s/{{0..1}}.tar"]) == 1
    assert "sample 1: the shard has no 1.jpg" in capsys.readouterr().out


def test_a_member_reads_as_its_file(tmp_path):
    formats = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP", "jp2": "JPEG2000", "tga": "TGA", "pcx": "PCX", "gif": "GIF"}
    files = {f"{key}.{key}": picture(0, format) for key, format in formats.items()}
    files["tif.tif"] = picture(0, "TIFF", compression="tiff_lzw")
    path = write_tar(tmp_path / "a.tar", files | {f"{name.partition('.')[0]}.txt": "A." for name in files})
    records = pickle.loads(pickle.dumps(read(path)))
    assert [each.file.name for each in records] == list(files)
    for record in records:
        (plain := tmp_path / record.file.name).write_bytes(files[record.file.name])
        assert content(record.file) == plain.read_bytes()
        assert load_image(record.file).tobytes() == load_image(plain).tobytes()
    file = replace(records[0], id=1).file
    assert file.parent == path and file.parent.is_file() and not file.with_suffix(".png").is_file()
    assert pickle.loads(pickle.dumps(file.parent)) == path
    path.unlink()
    assert not file.is_file()
    with pytest.raises(InputError, match="a.tar does not exist"):
        load_image(file)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "mpg", "h264"])
def test_a_clip_in_a_shard_gives_its_files_frames(tmp_path, suffix):
    plain = tmp_path / f"a.{suffix}"
    with av.open(plain, "w") as container:
        stream = container.add_stream("libx264" if suffix == "h264" else "mpeg2video", 25)
        stream.width, stream.height, stream.gop_size = 32, 32, 10
        for shade in range(80):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 3 * shade, np.uint8), "rgb24")))
        container.mux(stream.encode())
    clip = plain.read_bytes()
    files = {f"{key}.{part}": data for key in "ab" for part, data in ((suffix, clip), ("cls", "x"))}
    records = read(write_tar(tmp_path / "odd, name:1.tar", files))

    def frames(file):
        video = scan_video(file)
        return len(video), video.fps, [frame.tobytes() for _, frame in read_frames(video, (0, 45, len(video) - 1))]

    assert frames(records[0].file) == frames(records[1].file) == frames(plain)
    if suffix == "mp4":
        plain.write_bytes(clip[:-100])
        for file in (plain, read(write_tar(tmp_path / "cut.tar", files | {"a.mp4": clip[:-100]}))[0].file):
            with pytest.raises(InputError, match="a.mp4 .*copy or download it again"):
                scan_video(file)
