import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image

from uniperceiver.cli import main


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(20):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(tmp_path / f"{number}.jpg")
    return tmp_path


@pytest.fixture
def check(capsys, tmp_path):
    def check(table, *flags):
        (tmp_path / "d.csv").write_text(table)
        status = main(["check-data", str(tmp_path / "d.csv"), *flags])
        output = capsys.readouterr().out
        return status, [json.loads(line) for line in output.splitlines()] if "--json" in flags else output

    return check


def places(findings):
    return sorted((finding["kind"], int(finding["origin"].rpartition("line ")[2])) for finding in findings)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_sound_data_passes_with_its_counts(photos, check):
    table = "image,label,split\n0.jpg,cat,train\n1.jpg,dog,train\n2.jpg,cat,dev\n"
    status, (report,) = check(table, "--json")
    assert (status, report["records"], report["problems"], report["warnings"]) == (0, 3, [], [])
    assert (report["classes"], report["splits"]) == ({"cat": 2, "dog": 1}, {"train": 2, "val": 1})
    assert "cat 1, dog 1" in check(table, "--split", "train")[1]


def test_records_are_all_that_standard_output_holds(photos, check):
    table = "image_id,image,Legende\n07,0.jpg,x\n07,0.jpg,y\n8,gone.jpg,z\n"
    assert check(table, "--records", "--json", "--columns", "captions=Legende") == (
        1,
        [
            {"file": str(photos / "0.jpg"), "id": "07", "captions": ["x", "y"]},
            {"file": str(photos / "gone.jpg"), "id": "8", "captions": ["z"]},
        ],
    )


def test_a_cut_off_and_an_empty_image_are_both_named(photos, check):
    halve(photos / "3.jpg")
    (photos / "17.jpg").write_bytes(b"")
    status, output = check("image,caption\n" + "".join(f"{number}.jpg,x\n" for number in range(20)))
    assert status == 1 and "problems: 2" in output
    assert f"line 5: {photos / '3.jpg'}" in output and f"line 19: {photos / '17.jpg'}" in output


def test_a_cut_off_and_a_sound_only_video_are_both_named(tmp_path, check):
    with av.open(tmp_path / "whole.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 10, width=32, height=32)
        for shade in range(10):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32), (20 * shade, 0, 0)))))
        container.mux(stream.encode())
    with av.open(tmp_path / "sound.mp4", "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    halve(shutil.copy(tmp_path / "whole.mp4", tmp_path / "cut.mp4"))
    _, (report,) = check("video,label\nwhole.mp4,x\ncut.mp4,x\nsound.mp4,x\n", "--json")
    assert places(report["problems"]) == [("unreadable", 3), ("unreadable", 4)]


def test_every_page_is_counted_and_decoded(tmp_path, check):
    first, *rest = (Image.new("RGB", (64, 64), colour) for colour in ("red", "green", "blue"))
    first.save(scan := tmp_path / "scan.tiff", save_all=True, append_images=rest)
    assert "pages: 3" in check("image,caption\nscan.tiff,x\n")[1]
    scan.write_bytes(scan.read_bytes()[:-2000])
    _, (report,) = check("image,caption\nscan.tiff,x\n", "--json")
    assert places(report["problems"]) == [("unreadable", 2)]


def test_texts_duplicates_and_leaks(photos, check):
    for name in ("leak", "copy", "clash"):
        shutil.copy(photos / "0.jpg", photos / f"{name}.jpg")
    rows = ["0.jpg,a,train", "1.jpg,,train", f"2.jpg,{'a' * 1001},train", "0.jpg,a,train", "leak.jpg,a,val"]
    rows += ["copy.jpg,a,train", "clash.jpg,b,train", "gone.jpg,a,train", "0.jpg,a,test", "3.jpg,c,val"]
    status, (report,) = check("\n".join(["image,label,split", *rows]), "--json")
    expected = [("duplicate", 5), ("duplicate", 8), ("empty", 3), ("leak", 6), ("leak", 10), ("missing", 9)]
    assert (status, places(report["problems"])) == (1, [*expected, ("too_long", 4)])
    assert places(report["warnings"]) == [("class", 11), ("copy", 7)]


def test_several_questions_about_one_image_are_no_duplicates(photos, check):
    assert check("image,question,answer\n0.jpg,What?,x\n0.jpg,Who?,y\n")[0] == 0


def test_a_file_name_cannot_steer_the_terminal(tmp_path, capsys):
    (tmp_path / "d.csv").write_text("image,label\na\x1b[2J.jpg,cat\n")
    assert main(["check-data", str(tmp_path / "d.csv")]) == 1
    assert "a\\x1b[2J.jpg" in capsys.readouterr().out


def test_sentences_leak_too(check):
    _, (report,) = check("sentence,label,split\nGood,1,train\nBad,0,train\nGood,1,test\n", "--json")
    assert places(report["problems"]) == [("leak", 4)]


def test_a_dominant_class_is_a_warning(photos, check):
    table = "image,label\n" + "".join(f"{number}.jpg,{'ill' if number < 2 else 'well'}\n" for number in range(20))
    status, output = check(table)
    assert status == 0 and "the class 'well' has 90% of the records" in output


def test_eval_reads_a_table_as_check_data_does(trained, data, tmp_path, capsys):
    (tmp_path / "d.csv").write_bytes("Φωτό;Χρώμα\nred/7.png;red\nblue/7.png;blue".encode("cp737"))
    flags = ["--media", str(data / "classes"), "--encoding", "cp737", "--columns", "file=Φωτό", "label=Χρώμα", "--json"]
    assert main(["check-data", str(tmp_path / "d.csv"), *flags]) == 0
    assert main(["eval", str(trained), "--task", "classification", "--data", str(tmp_path / "d.csv"), *flags]) == 0
    checked, scores = map(json.loads, capsys.readouterr().out.splitlines())
    assert (checked["records"], scores["n"], scores["top1"]) == (2, 2, 100)
