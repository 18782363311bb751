"""The app through HTTP and in a headless browser. The tests share one server, which runs in this process."""

import copy
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from uniperceiver import InputError, Predictor
from uniperceiver.cli import main
from uniperceiver.fields.confidence import Extraction
from uniperceiver.printing import printable
from uniperceiver.search import Searcher, update_index

pytest.importorskip("uvicorn", reason="needs the app extra")
pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and file names")

MARKUP = "<img src=x onerror=document.title=1> **b** ${7*7} {{value}} &amp;"


class App:
    """A server that can be stopped, and started again at the same address."""

    def __init__(self, folder):
        self.folder, self.port, self.searcher = folder, 0, Searcher.open(folder / "photos")
        self.predictor = self.searcher.predictor

    def start(self):
        from uniperceiver.app.trial import Trial
        from uniperceiver.listening import listen

        self.stack = ExitStack()
        listener = self.stack.enter_context(listen("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.server = Trial(self.predictor, self.searcher, "walls", 1).server("127.0.0.1")
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()
        assert request(self, "/")[0] == 200

    def stop(self):
        self.server.should_exit = True
        self.thread.join(60)
        self.stack.close()


@pytest.fixture(scope="module")
def app(trained, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    photos = shutil.copytree(data / "classes", folder / "photos")
    (photos / "red/0.png").rename(photos / f"{MARKUP}.png")
    shutil.copy(data / "red_test.mp4", photos)
    update_index(trained, photos)
    app = App(folder)
    app.start()
    yield app
    app.stop()


@pytest.fixture
def page(browser, app):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"http://{app.address}")
    expect(page.get_by_role("tablist")).to_have_count(1)
    yield page
    title = page.title()
    page.close()
    assert title == "uniperceiver"  # MARKUP would change it.
    assert [url for url in requests if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))] == []


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect(locator)


def shows(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text)


def drop(page, *files, onto="#upload", shown=True):
    """As from a file manager. The browser itself handles it, so it would open a file that the page did not take."""
    box, browser = page.locator(onto).bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, files)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + 30}
        browser.send("Input.dispatchDragEvent", {"type": kind, "data": data, **place})
    if shown:
        shows(page, "#preview figcaption", files[0].name)


def choose_task(page, name):
    page.get_by_label("Trained task").locator("visible=true").select_option(label=name)


@contextmanager
def serving(app, page, predictor, searcher=None):
    """Another model, on a port of its own."""
    other = copy.copy(app)
    other.port, other.predictor, other.searcher = 0, predictor, searcher
    other.start()
    try:
        page.goto(f"http://{other.address}")
        yield
    finally:
        other.stop()


def press(page, tab, button):
    page.get_by_role("tab", name=tab).click()
    page.get_by_role("button", name=button, exact=True).click()


def request(app, path, body=None, headers=None):
    connection = http.client.HTTPConnection(app.address, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    with connection.getresponse() as response:
        return response.status, response.read()


def upload(app, content, name="a.png"):
    return request(app, "/call", json.dumps({"action": "preview", "file": name}).encode() + b"\n" + content)


def test_caption_classify_and_ask_about_one_file_after_another(page, app, data):
    predictor = app.predictor
    for file, colour in ((data / "classes/green/7.png", "green"), (data / "blue_test.mp4", "blue")):
        drop(page, file)
        expect(page.locator(".text, .score")).to_have_count(0)
        press(page, "Caption", "Write a caption")
        shows(page, "#caption", predictor.caption(file)[0])
        press(page, "Classify", "Score the labels")
        shows(page, "#scores .score:first-child", f"{colour}{predictor.classify(file)[0][colour]:.1%}")
        page.get_by_role("tab", name="Ask").click()
        page.get_by_label("Question").fill("what colour is it?")
        press(page, "Ask", "Answer")
        shows(page, "#answer", colour)


def test_every_label_is_scored_and_kept_whole(page, app, data):
    file, labels = data / "classes/red/7.png", ["red, not green", MARKUP, *(f"wall {n}" for n in range(20))]
    drop(page, file)
    page.get_by_role("tab", name="Classify").click()
    for count, visible in ((12, 12), (22, 20)):
        page.get_by_label("Labels").fill("\n\n".join(labels[:count]))
        press(page, "Classify", "Score the labels")
        expect(page.locator("#scores .score:visible")).to_have_count(visible)
        expected = app.predictor.classify(file, labels[:count])[0]
        assert page.locator("#scores .score span").all_text_contents() == sorted(expected, key=lambda x: -expected[x])
    page.get_by_text("2 more").click()
    expect(page.locator("#scores .score:visible")).to_have_count(22)


def test_a_trained_task_can_be_chosen_and_takes_its_reply_along(page, app, data, monkeypatch):
    monkeypatch.setattr(app.predictor, "classify", lambda file, labels, task: [{f"as {task}": 1.0}])
    drop(page, data / "classes/red/7.png")
    page.get_by_role("tab", name="Classify").click()
    choose_task(page, "video_classification")
    press(page, "Classify", "Score the labels")
    shows(page, "#scores", "as video_classification")
    choose_task(page, "The default for the file")
    expect(page.locator("#scores .score")).to_have_count(0)
    page.get_by_role("tab", name="Ask").click()
    expect(page.get_by_label("Trained task").locator("visible=true")).to_have_count(0)  # There is only one.


def test_hits_say_where_they_are_and_go_with_their_example(page, app, data):
    page.get_by_role("tab", name="Search").click()
    page.get_by_label("What to look for").fill("a red wall")
    press(page, "Search", "Find by text")
    for text in (f"In {app.folder / 'photos'}", f"{MARKUP}.png", "red_test.mp4 (clip)", "red/1.png"):
        shows(page, "#hits", text)
    names = page.locator("#hits img").evaluate_all("images => images.map(each => each.naturalWidth && each.alt)")
    assert names == [hit.file.name for hit in app.searcher.by_text("a red wall", 12)]
    for name in ("blue/2.png", "green/3.png"):
        drop(page, data / "classes" / name)
        expect(page.locator("#hits figure")).to_have_count(0)
        press(page, "Search", "Find files like the upload")
        shows(page, "#hits figure:first-child", f"1.000 {name}")


def test_a_slow_model_shows_progress_and_never_the_caption_of_an_earlier_file(page, app, data, monkeypatch):
    started, turns = threading.Event(), threading.Semaphore(0)

    def slow(file, **_):
        started.set()
        assert turns.acquire(timeout=60)
        return [f"about {file.name}"]

    monkeypatch.setattr(app.predictor, "caption", slow)
    drop(page, data / "classes/red/1.png")
    watch = """result => new MutationObserver(() => window.seen += result.textContent)
        .observe(result, {subtree: true, childList: true, characterData: true})"""
    page.locator("#caption").evaluate(watch)
    press(page, "Caption", "Write a caption")
    expect(page.locator("#caption progress")).to_be_visible()
    assert started.wait(60)
    drop(page, data / "classes/blue/2.png")
    press(page, "Caption", "Write a caption")
    turns.release(2)
    shows(page, "#caption", "about 2.png")
    assert "about 2.png" in (seen := page.evaluate("window.seen")) and "about 1.png" not in seen


def test_a_server_that_is_stopping_runs_no_call_that_waited(app):
    from uniperceiver.app.trial import Trial

    trial, asked = Trial(app.predictor, app.searcher, "walls", 1), {"text": "red", "task": "", "turns": []}
    server = trial.server("127.0.0.1")
    assert trial.answer({"action": "find", **asked}, None)["figures"]
    server.should_exit = True
    with pytest.raises(InputError, match="stopping"):
        trial.answer({"action": "find", **asked}, None)


def test_mistakes_are_explained(page, data, tmp_path):
    press(page, "Caption", "Write a caption")
    shows(page, "#caption", "Drop in a photo or a clip first.")
    (tmp_path / f"{MARKUP}.jpg").write_text("not a picture")
    page.locator("#upload input[type=file]").set_input_files(tmp_path / f"{MARKUP}.jpg")
    shows(page, "#preview", "is not an image")
    assert "uniperceiver-upload" not in page.locator("#preview").inner_text()
    (tmp_path / f"{MARKUP}.png").write_bytes(bytes(3 << 20))
    page.locator("#upload input[type=file]").set_input_files(tmp_path / f"{MARKUP}.png")
    shows(page, "#upload", f"{MARKUP}.png is over 1 MB")
    assert page.locator("img[src=x]").count() == 0
    drop(page, data / "classes/red/1.png")
    page.get_by_role("tab", name="Classify").click()
    page.get_by_label("Labels").fill("dog, cat, boat")
    press(page, "Classify", "Score the labels")
    shows(page, "#scores", "each on a line of its own")


def test_every_drop_is_taken(page, data):
    red, blue, green = (data / f"classes/{name}.png" for name in ("red/1", "blue/2", "green/3"))
    drop(page, data / "classes", shown=False)
    shows(page, "#upload", "classes is a folder")
    drop(page, red)
    drop(page, blue, onto="#preview")
    assert len(page.context.pages) == 1
    drop(page, red, green)
    page.get_by_role("button", name="3.png").click()
    shows(page, "#preview figcaption", "3.png")
    held = []
    page.route("**/call", lambda route: held.append(route), times=1)
    with page.expect_request("**/call"):
        drop(page, red, shown=False)
    drop(page, blue)  # While the other is still on its way.
    with page.expect_response("**/call"):
        held[0].continue_()
    press(page, "Caption", "Write a caption")
    shows(page, "#caption", "blue")
    shows(page, "#preview figcaption", "2.png")


def test_a_double_click_runs_the_model_once_and_ordinary_characters_stay(page, app, data, tmp_path, monkeypatch):
    calls, reply = [], "one\u3000two\n\U0001f468\u200d\U0001f469\u200d\U0001f467"
    monkeypatch.setattr(app.predictor, "caption", lambda file, **_: calls.append(file) or [reply])
    drop(page, file := Path(shutil.copy(data / "classes/red/1.png", tmp_path / "at 9.41\u202fAM.png")), shown=False)
    expect(page.locator("#preview img")).to_have_attribute("alt", file.name)
    page.get_by_role("button", name="Write a caption").dblclick()
    shows(page, "#caption", "two")
    assert page.locator("#caption .text").inner_text() == reply
    press(page, "Ask", "Answer")  # It waits behind any second caption.
    shows(page, "#answer", "Type a question")
    assert len(calls) == 1


@pytest.mark.slow
def test_a_contrastive_model_opens_on_a_tab_that_it_can_serve(page, app, outside):
    with serving(app, page, Predictor.from_pretrained(outside["siglip"])):
        expect(page.get_by_role("tab", selected=True)).to_have_text("Classify")
        expect(page.get_by_role("tab", disabled=True)).to_have_text(["Caption", "Ask", "Chat", "Fields", "Search"])
        page.get_by_text("Why some tabs are off").click()
        expect(page.get_by_text("Fields: This model has no chat template")).to_be_visible()


def test_search_counts_moved_files_and_gives_the_full_path(page, app, tmp_path, monkeypatch):
    monkeypatch.setattr(app.searcher, "folder", Path("photos"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(app.folder / "photos/blue", "photos/blue")
    page.get_by_role("tab", name="Search").click()
    page.get_by_label("What to look for").fill("a wall")
    press(page, "Search", "Find by text")
    shows(page, "#hits", f"In {tmp_path / 'photos'}")
    shows(page, "#hits", "no longer in the folder: 17.")


def test_an_open_page_outlives_a_restart_and_its_file(page, app, data, tmp_path):
    drop(page, file := Path(shutil.copy(data / "classes/red/1.png", tmp_path)))
    file.unlink()
    app.stop()
    try:
        press(page, "Caption", "Write a caption")
        shows(page, "#caption", "does not answer")
    finally:
        app.start()
    press(page, "Caption", "Write a caption")
    shows(page, "#caption", "red")


def test_a_chat_model_takes_prompts_talks_and_reads_fields(page, app, data, outside):
    expect(page.get_by_label("Prompt")).to_be_hidden()
    file, predictor = data / "classes/red/1.png", Predictor.from_pretrained(outside["idefics3"])
    config = predictor.model.config
    predictor.model.config = replace(config, tasks=(*config.tasks, replace(config.tasks[0], name="mine")))
    predictor.caption, asked, chat = partial(predictor.caption, max_tokens=4), [], predictor.chat
    predictor.chat = lambda messages, task: asked.append(messages) or chat(messages, max_tokens=3)
    predictor.extract = lambda file, schema, task: [
        Extraction(dict.fromkeys(schema["properties"], MARKUP), {"/date": 0.5, "/total": 0.99}, "stop", False)
    ]
    with serving(app, page, predictor):
        drop(page, file)
        choose_task(page, "base: the model as it came, untaught")
        expected = [predictor.caption(file, prompt=prompt, task="base")[0] for prompt in (None, "why?")]
        assert expected[0] != expected[1]
        press(page, "Caption", "Write a caption")
        shows(page, "#caption", printable(expected[0]))
        page.get_by_label("Prompt").fill("why?")
        page.get_by_label("Prompt").press("Enter")
        shows(page, "#caption", printable(expected[1]))

        page.get_by_role("tab", name="Chat").click()
        for count, text in enumerate(["what is it?", MARKUP], 1):
            page.get_by_label("Message").fill(text)
            page.get_by_role("button", name="Send").dblclick()
            expect(page.locator("#dialogue .text")).to_have_count(2 * count)
            expect(page.get_by_label("Message")).to_have_value("")
        first, second = asked
        free = threading.Event()
        predictor.chat = lambda *_, **__: free.wait(60) and chat([{"role": "user", "content": "hi"}], max_tokens=3)
        for text in ("one", "two"):  # The second waits in its box, and does not take the place of the first.
            page.get_by_label("Message").fill(text)
            page.get_by_label("Message").press("Enter")
        free.set()
        expect(page.locator("#dialogue .said").last).to_have_text("one")
        expect(page.get_by_label("Message")).to_have_value("two")
        for messages in asked:
            picture, question = messages[0]["content"]
            assert (picture["image"].name, question["text"]) == (file.name, "what is it?")
            picture["image"] = file  # The server's copy is gone.
        assert [each["content"][0]["text"] for each in second[1:]] == [chat(first, max_tokens=3), MARKUP]
        press(page, "Chat", "Start anew")
        expect(page.locator("#dialogue .text")).to_have_count(0)

        press(page, "Fields", "Read the fields")
        shows(page, "#fields", "type their names")
        page.get_by_label("Fields, one on each line").fill("date\ntotal")
        press(page, "Fields", "Read the fields")
        expect(page.locator("#fields .doubtful")).to_have_text(f"date{MARKUP}50%")
        shows(page, "#fields", "unlike those that the task was taught on")


def test_it_is_private(app):
    for path, body in (("/", None), ("/call", b'{"action": "state"}')):
        assert request(app, path, body)[0] == 200
        assert request(app, path, body, {"Host": "photos.invalid"})[0] == 403
        assert request(app, path, body, {"Origin": "http://photos.invalid"})[0] == 403


def test_no_file_is_served_read_or_kept(app, data, tmp_path, monkeypatch):
    private = Path(shutil.copy(data / "classes/red/0.png", tmp_path / "private.png"))
    (uploads := tmp_path / "uploads").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(uploads))
    assert b"data:image" in upload(app, content := private.read_bytes())[1]
    for name in (str(private), "../../private.png", "..", "a\0.png", "a" * 300):
        for sent in (b"", b"no picture"):
            status, reply = upload(app, sent, name)
            assert status == 400 and str(uploads).encode() not in reply
    assert private.read_bytes() == content and not list(uploads.iterdir())
    for path in (private, "/../trial.py", "/trial.py", "/review.js", "/photos/red/1.png"):
        assert request(app, str(path))[0] == 404


def test_uploads_are_limited(app, data):
    picture = (data / "classes/red/0.png").read_bytes()
    assert upload(app, picture.ljust(1 << 20))[0] == 200
    assert upload(app, picture.ljust((1 << 20) + 1))[0] == 413
    assert request(app, "/call", iter([b"of no stated length"]))[0] == 411
    assert request(app, "/call", bytes((1 << 20) + 1))[0] == 413
    assert request(app, "/call", b"", {"Content-Length": str(1 << 30)})[0] == 413


@pytest.mark.slow
def test_the_command_without_an_index(trained):
    command = [sys.executable, "-m", "uniperceiver", "app", trained, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"Open http://(127.0.0.1:\d+)", line) for line in process.stderr)
            app = SimpleNamespace(address=next(filter(None, found))[1])
            assert b"--index FOLDER" in request(app, "/call", b'{"action": "state"}')[1]
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_mistakes_at_the_start(trained, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["app", str(trained), "--port", str(taken.getsockname()[1])]) == 1
    assert "another --port" in capsys.readouterr().err
    assert main(["app", str(trained), "--port", "0", "--index", str(trained)]) == 1
    assert "has no index" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["app", str(trained), "--port", "0"]) == 1
    assert "`app` extra" in capsys.readouterr().err
