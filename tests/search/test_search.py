import dataclasses
import json
import os
import shutil
import sys

import projects
import pytest
from PIL import Image
from safetensors.torch import save_file

from uniperceiver import InputError, Predictor, UniPerceiver, fold
from uniperceiver.cli import main
from uniperceiver.search import Searcher, update, update_index
from uniperceiver.search.index import DEFAULT_NAME, Index
from uniperceiver.tensor_files import read_tensors


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "home/model")


@pytest.fixture
def photos(data, tmp_path):
    """24 images in three subfolders, and three clips."""
    folder = shutil.copytree(data / "classes", tmp_path / "home/photos")
    for colour in projects.COLOURS:
        shutil.copy(data / f"{colour}_test.mp4", folder / f"{colour}.mp4")
    return folder


@pytest.fixture
def embedded(monkeypatch):
    """The files that reach the model."""
    seen, embed = [], Predictor.embed

    def spy(self, inputs=None, **options):
        seen.extend(inputs or ())
        return embed(self, inputs, **options)

    monkeypatch.setattr(Predictor, "embed", spy)
    return seen


@pytest.fixture
def call(capsys):
    def call(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        output = capsys.readouterr()
        call.errors = output.err
        return [json.loads(line) for line in output.out.splitlines()]

    return call


def counts(changes):
    return {name: count for name, count in dataclasses.asdict(changes).items() if count and name != "index"}


def assert_agrees_with_match(model, folder, task=None):
    files = [file for file in folder.rglob("*") if file.suffix in (".png", ".mp4")]
    expected = Predictor.from_pretrained(model).match(files, ["a red wall"], task=task)
    hits = Searcher.open(folder).by_text("a red wall", 1000)
    assert dict(hits) == pytest.approx({f: x["a red wall"] for f, x in zip(files, expected, strict=True)}, abs=1e-5)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_commands_find_by_text_and_by_example(call, model, photos):
    (summary,) = call("index", model, photos)
    assert (summary["index"], summary["files"], summary["embedded"]) == (str(photos / DEFAULT_NAME), 27, 27)
    lines = call("search", photos, "a", "green wall", "--top", 9)
    assert {line["file"] for line in lines} == {*map(str, (photos / "green").iterdir()), str(photos / "green.mp4")}
    for example in (photos / "blue/3.png", photos / "red.mp4"):
        assert call("search", photos, "--like", example)[0] == {"file": str(example), "score": pytest.approx(1)}
    assert_agrees_with_match(model, photos)


def as_first_format(file, **changes):
    """Rewrite an index as earlier releases stored it: with one vector for each file."""
    tensors, metadata = read_tensors(file)
    pages = tensors.pop("pages")
    tensors["vectors"] = tensors["vectors"][pages.cumsum(0) - pages]
    origin = json.dumps(json.loads(metadata["origin"]) | changes)
    save_file(tensors, file, {"format_version": "1", "origin": origin})


def test_one_task_embeds_pictures_and_clips_that_have_different_experts(data, photos, tmp_path, caplog):
    projects.run(data, tmp_path, ["retrieval", "video_retrieval"], "MOE.ROUTER task SOLVER.MAX_ITER 10")
    model = tmp_path / "run"
    update_index(model, photos)
    assert_agrees_with_match(model, photos, "retrieval")

    as_first_format(photos / DEFAULT_NAME, task=None)
    assert {hit.file.suffix for hit in Searcher.open(photos).by_text("a red wall", 1000)} == {".png"}
    assert "Leaving out 3 files" in caplog.text
    assert counts(update_index(model, photos)) == {"files": 27, "embedded": 3, "unchanged": 24}

    with pytest.raises(InputError, match="with --as retrieval.*--rebuild"):
        update_index(model, photos, task="video_retrieval")
    update_index(model, photos, task="video_retrieval", rebuild=True)
    assert counts(update_index(model, photos)) == {"files": 27, "unchanged": 27}
    assert_agrees_with_match(model, photos, "video_retrieval")

    for colour in projects.COLOURS:
        shutil.rmtree(photos / colour)
    update_index(model, photos, rebuild=True)
    assert_agrees_with_match(model, photos, "video_retrieval")


def test_an_index_that_named_none_of_two_tasks_still_opens_and_updates(model, photos):
    both = UniPerceiver.from_pretrained(model)
    tasks = dataclasses.replace(both.config.card("retrieval"), name="newer"), *both.config.tasks
    UniPerceiver(dataclasses.replace(both.config, tasks=tasks), both.state_dict()).save_pretrained(model)
    update_index(model, photos, task="newer")
    expected = Searcher.open(photos).by_text("a red wall")
    as_first_format(photos / DEFAULT_NAME, task=None)
    assert Searcher.open(photos).by_text("a red wall") == expected
    assert counts(update_index(model, photos)) == {"files": 27, "unchanged": 27}


def test_every_page_is_indexed_and_found(call, model, photos):
    examples = [photos / colour / "0.png" for colour in projects.COLOURS]
    for name in ("b.pdf", "c.tiff"):
        first, *rest = map(Image.open, examples)
        first.save(photos / name, save_all=True, append_images=rest)
    call("index", model, photos)
    as_first_format(photos / DEFAULT_NAME)
    (photos / "b.pdf").rename(photos.parent / "b.pdf")
    assert counts(update_index(model, photos)) == {"files": 28, "embedded": 1, "unchanged": 27, "removed": 1}
    (photos.parent / "b.pdf").rename(photos / "b.pdf")
    call("index", model, photos)
    for page, example in enumerate(examples, 1):
        rows = call("search", photos, "--like", example, "--top", 100)
        assert {"file": str(photos / "c.tiff"), "page": page, "score": pytest.approx(1, abs=1e-5)} in rows
        assert next(row["page"] for row in rows if row["file"].endswith(".pdf")) == page and len(rows) == 33
    alike = {hit.file for hit in Searcher.open(photos).by_example(photos / "c.tiff", 100) if hit.score > 1 - 1e-5}
    assert alike >= set(examples)


def test_only_new_content_is_embedded(model, photos, data, embedded):
    (photos / "blue/7.png").unlink()
    update_index(model, photos)
    embedded.clear()
    written = (photos / DEFAULT_NAME).stat().st_mtime_ns
    assert counts(update_index(model, photos)) == {"files": 26, "unchanged": 26}
    assert (photos / DEFAULT_NAME).stat().st_mtime_ns == written
    shutil.copy(data / "classes/blue/7.png", photos / "red/0.png")
    (photos / "red/1.png").unlink()
    (photos / "red/2.png").rename(photos / "renamed.png")
    shutil.copy(photos / "red.mp4", photos / "copy.mp4")
    os.utime(photos / "red/3.png", (1, 1))
    changes = update_index(model, photos)
    assert counts(changes) == {"files": 26, "embedded": 1, "reused": 3, "unchanged": 22, "removed": 2}
    assert embedded == [photos / "red/0.png"]
    assert_agrees_with_match(model, photos)


def test_unreadable_files_are_reported_and_tried_again(call, model, photos):
    call("index", model, photos)
    whole = (photos / "red/0.png").read_bytes()
    (photos / "red/0.png").write_bytes(whole[:60])
    (photos / "empty.jpg").touch()
    (photos / "text.mp4").write_text("not a video")
    (photos / "dangling.png").symlink_to("nothing.png")
    (summary,) = call("index", model, photos, status=1)
    assert (summary["files"], summary["unreadable"]) == (26, 4)
    assert all(name in call.errors for name in ("0.png", "empty.jpg", "text.mp4", "dangling.png"))
    (photos / "red/0.png").write_bytes(whole)
    assert call("index", model, photos, status=1)[0]["files"] == 27


def test_a_closed_or_emptied_folder_keeps_its_entries(model, photos, monkeypatch, tmp_path):
    file, scandir = tmp_path / "kept.index", os.scandir
    update_index(model, photos, out=file)

    def refuse(path):
        if path == photos / "red":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        assert counts(update_index(model, photos, out=file)) == {"files": 27, "unchanged": 19, "unreadable": 1}
    shutil.rmtree(photos)
    photos.mkdir()
    with pytest.raises(InputError, match="holds no images"):
        update_index(model, photos, out=file)
    assert len(Index.read(file).names) == 27


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_run_keeps_its_progress(model, photos, monkeypatch, killed):
    embed, file, on_disk = Predictor.embed, photos / DEFAULT_NAME, []

    def stop_at_the_third_batch(self, inputs, **options):
        on_disk.append(file.read_bytes())
        if len(on_disk) == 3:
            raise KeyboardInterrupt
        return embed(self, inputs, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Predictor, "embed", stop_at_the_third_batch)
        patch.setattr(update, "SAVE_SECONDS", 0 if killed else 1000)
        update_index(model, photos, batch_size=4)
    if killed:  # Then nothing is written on the way out.
        file.write_bytes(on_disk[-1])
    assert counts(update_index(model, photos)) == {"files": 27, "embedded": 19, "unchanged": 8}
    assert_agrees_with_match(model, photos)


def test_folder_model_and_index_may_move(call, model, photos, tmp_path):
    call("index", model, photos)
    call("index", model, photos, "--out", photos.parent / "apart.index")
    home = photos.parent.rename(tmp_path / "new home")
    for index in (home / "photos", home / "apart.index"):
        assert call("search", index, "--like", home / "photos/red.mp4")[0]["file"] == str(home / "photos/red.mp4")
    copy = shutil.copytree(home / "photos", tmp_path / "deep/er/copy", copy_function=shutil.copyfile)
    call("search", copy, "wall", status=1)
    assert "has moved or changed" in call.errors
    (home / "model/README.md").write_text("A card is no part of the model.")
    assert call("search", copy, "wall", "--model", home / "model")[0]["file"].startswith(str(copy))
    assert counts(update_index(home / "model", copy)) == {"files": 27, "reused": 27}
    assert len(call("search", copy, "wall")) == 10
    shutil.rmtree(home / "photos")
    call("search", home / "apart.index", "wall", status=1)
    assert "no longer at" in call.errors


def test_another_model_is_refused(call, model, photos):
    call("index", model, photos)
    before, predictor = (photos / DEFAULT_NAME).read_bytes(), Predictor.from_pretrained(model)
    for parameter in predictor.model.parameters():
        parameter.data.mul_(1.1)
    predictor.model.save_pretrained(model)
    for command in (("index", model, photos), ("search", photos, "wall"), ("search", photos, "wall", "--model", model)):
        call(*command, status=1)
        assert "--rebuild" in call.errors
    call("index", model, photos, "--rebuild", "--as", "retreival", status=1)
    assert (photos / DEFAULT_NAME).read_bytes() == before
    assert call("index", model, photos, "--rebuild")[0]["embedded"] == 27
    assert_agrees_with_match(model, photos)


def test_a_model_that_cannot_search_leaves_the_index_as_it_was(call, model, photos, tmp_path):
    call("index", model, photos)
    before = (photos / DEFAULT_NAME).read_bytes()
    fold(model, tmp_path / "captioner", ["caption"])
    call("index", tmp_path / "captioner", photos, "--rebuild", status=1)
    assert "was folded" in call.errors and (photos / DEFAULT_NAME).read_bytes() == before


def test_nothing_outside_the_folder_is_indexed_or_found(call, model, photos, data):
    (photos / "away").symlink_to(data / "classes")
    (photos / "away.png").symlink_to(data / "classes/red/0.png")
    (photos / "loop").symlink_to(photos)
    (photos / "alias.png").symlink_to("red/0.png")
    assert call("index", model, photos)[0]["files"] == 28
    assert "lead out of the folder: 2" in call.errors
    index = Index.read(photos / DEFAULT_NAME)
    outside = shutil.copy(photos / "red/0.png", photos.parent / "outside.png")
    dataclasses.replace(index, names=["../outside.png", str(outside), *index.names[2:]]).write(photos / DEFAULT_NAME)
    (photos / "red/1.png").unlink()
    (photos / "red/2.png").unlink()
    (photos / "red/2.png").symlink_to(outside)
    found = {line["file"] for line in call("search", photos, "wall", "--top", 99)}
    assert found == {str(photos / name) for name in index.names[2:] if name not in ("red/1.png", "red/2.png")}
    assert "no longer in the folder: 4" in call.errors


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_odd_names(call, model, photos, capsys):
    names = ["two\nlines.png", "\x1b[31m.png", "-é 猫 <b>.PNG", os.fsdecode(b"latin\xe9.png")]
    names.append("9.41\u202fAM\u3000\U0001f469\u200d\U0001f467.png")
    for number, name in enumerate(names):
        (photos / f"red/{number}.png").rename(photos / name)
    call("index", model, photos)
    assert call("index", model, photos)[0]["unchanged"] == 27
    assert {line["file"] for line in call("search", photos, "wall", "--top", 27)} > {str(photos / x) for x in names}
    assert main(["search", str(photos), "wall", "--top", "27"]) == 0
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) == 27 and "\x1b" not in printed and names[-1] in printed


def test_mistakes(call, model, photos, tmp_path):
    def refused(expected, *arguments):
        assert call(*arguments, status=1) == []
        assert expected in call.errors

    refused("has no index", "search", photos, "wall")
    refused("cannot be listed", "index", model, tmp_path / "absent")
    refused("is a folder", "index", model, photos, "--out", tmp_path)
    refused("--out FILE", "index", model, photos, "--out", photos / "red.mp4/x")
    weights = (model / "model.safetensors").read_bytes()
    refused("not a readable search index", "index", model, photos, "--rebuild", "--out", model / "model.safetensors")
    assert (model / "model.safetensors").read_bytes() == weights
    call("index", model, photos)
    refused("either", "search", photos)
    refused("either", "search", photos, "wall", "--like", photos / "red.mp4")
    refused("is empty", "search", photos, " ")
    refused("at least 1", "search", photos, "wall", "--top", 0)
    refused("does not exist", "search", photos, "--like", "absent.png")
    file = photos / DEFAULT_NAME
    file.write_bytes(file.read_bytes()[:-9])
    refused("delete it", "search", photos, "wall")
    save_file({}, file, {"format_version": "3"})
    refused("Upgrade", "index", model, photos, "--rebuild")


def test_a_word_that_the_model_never_saw_gets_a_notice(call, model, photos):
    call("index", model, photos)
    call("search", photos, "A red wall!")
    assert "warning" not in call.errors
    call("search", photos, "a red zebra")
    assert "saw 'zebra' rarely or never" in call.errors
