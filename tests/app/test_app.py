"""The app as its command starts it, through HTTP and in a headless browser."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from uniperceiver import Predictor
from uniperceiver.cli import main
from uniperceiver.search import Searcher, update_index

pytest.importorskip("gradio", reason="needs the app extra")
pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and file names")

MARKUP = "<img src=x onerror=document.title=1> **b** ${7*7} {{value}} &amp;"


@contextmanager
def running(folder, *arguments):
    (folder / "tmp").mkdir()
    # Settings meant for other Gradio apps must not open this one up.
    environment = os.environ | {"TMPDIR": str(folder / "tmp"), "GRADIO_ALLOWED_PATHS": str(folder)}
    command = [sys.executable, "-m", "uniperceiver", "app", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            printed = ""
            while not (address := re.search(r"Open http://(\S+)", printed)):
                line = process.stderr.readline()
                assert line, printed
                printed += line
            yield SimpleNamespace(address=address[1], process=process, folder=folder)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def app(trained, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    photos = shutil.copytree(data / "classes", folder / "photos")
    (photos / "red/0.png").rename(photos / f"{MARKUP}.png")
    shutil.copy(data / "red_test.mp4", photos)
    update_index(trained, photos)
    with running(folder, trained, "--index", photos, "--max-upload", 1) as app:
        yield app


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the dev extra")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        pytest.skip("needs chromium or google-chrome on PATH")
    with playwright.sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=program, args=[offline])


@pytest.fixture
def page(browser, app):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"http://{app.address}")
    yield page
    title = page.title()
    page.close()
    assert title == "uniperceiver"  # MARKUP would change it.
    assert [url for url in requests if not url.startswith((f"http://{app.address}/", "data:", "blob:"))] == []


def shows(page, selector, text):
    from playwright.sync_api import expect

    expect(page.locator(selector)).to_contain_text(text, timeout=30_000)


def drop(page, file):
    if (clear := page.locator("#upload").get_by_label("Clear")).count():
        clear.click()
        page.locator("#preview :is(img, .up-problem)").wait_for(state="detached")
    page.locator("#upload input[type=file]").set_input_files(file)


def press(page, tab, button):
    page.get_by_role("tab", name=tab).click()
    page.get_by_role("button", name=button, exact=True).click()


def request(app, path, body=None, headers=None):
    connection = http.client.HTTPConnection(app.address, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    with connection.getresponse() as response:
        return response.status, response.read()


def upload(app, content):
    body = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n' + content + b"\r\n--x--\r\n"
    return request(app, "/gradio_api/upload", body, {"Content-Type": "multipart/form-data; boundary=x"})


@pytest.mark.parametrize("name", ["classes/green/7.png", "blue_test.mp4"])
def test_caption_classify_and_ask(page, trained, data, name):
    file, predictor = data / name, Predictor.from_pretrained(trained)
    drop(page, file)
    page.locator("#preview img").wait_for()
    press(page, "Caption", "Write a caption")
    shows(page, "#caption", predictor.caption(file)[0])
    press(page, "Classify", "Score the labels")
    best, share = max(predictor.classify(file)[0].items(), key=lambda item: item[1])
    shows(page, "#scores .up-score:first-child", f"{best}{share:.1%}")
    page.get_by_label("Labels").fill(f"red\n\n{MARKUP}")
    press(page, "Classify", "Score the labels")
    shows(page, "#scores", MARKUP)
    page.get_by_role("tab", name="Ask").click()
    page.get_by_label("Question").fill("what colour is it?")
    press(page, "Ask", "Answer")
    shows(page, "#answer", predictor.answer(file, "what colour is it?")[0])
    page.locator("#upload").get_by_label("Clear").click()
    page.locator("#answer .up-text").wait_for(state="detached")


def test_search(page, app, data):
    photos = app.folder / "photos"
    searcher = Searcher.open(photos)
    page.get_by_role("tab", name="Search").click()
    page.get_by_label("What to look for").fill("a red wall")
    press(page, "Search", "Find by text")
    shows(page, "#hits", f"{MARKUP}.png")
    shows(page, "#hits", "red_test.mp4 (clip)")
    names = page.locator("#hits img").evaluate_all("images => images.map(each => each.naturalWidth && each.alt)")
    assert names == [hit.file.name for hit in searcher.by_text("a red wall", 12)]
    drop(page, data / "classes/blue/2.png")
    page.locator("#preview img").wait_for()
    press(page, "Search", "Find files like the upload")
    shows(page, "#hits figure:first-child", "1.000 blue/2.png")


def test_mistakes_are_explained(page, tmp_path):
    press(page, "Caption", "Write a caption")
    shows(page, "#caption", "Drop in a photo or a clip first.")
    (tmp_path / f"{MARKUP}.jpg").write_text("not a picture")
    drop(page, tmp_path / f"{MARKUP}.jpg")
    shows(page, "#preview", "is not an image")
    assert "uniperceiver-uploads" not in page.locator("#preview").inner_text()
    (tmp_path / f"{MARKUP}.png").write_bytes(bytes(3 << 20))
    drop(page, tmp_path / f"{MARKUP}.png")
    shows(page, "body", "The file is over 1 MB")
    assert page.locator("img[src=x]").count() == 0


def test_it_is_private(app):
    assert app.address.startswith("127.0.0.1:")
    status, config = request(app, "/config")
    assert status == 200 and json.loads(config)["analytics_enabled"] is False
    assert request(app, "/config", headers={"Host": "photos.invalid"})[0] == 403
    assert request(app, "/config", headers={"Origin": "http://photos.invalid"})[0] == 403


def test_no_file_is_served_or_taken_unless_uploaded(app, data):
    private = shutil.copy(data / "classes/red/0.png", app.folder / "private.png")
    (uploaded,) = json.loads(upload(app, private.read_bytes())[1])

    def use(path):
        body = {"data": [{"path": str(path), "meta": {"_type": "gradio.FileData"}}], "fn_index": 0, "session_hash": "a"}
        return request(app, "/gradio_api/queue/join", json.dumps(body), {"Content-Type": "application/json"})[0]

    assert use(uploaded) == 200
    for path in (private, f"{uploaded}/../../../../private.png", f"http://{app.address}/favicon.ico"):
        assert use(path) == 403
        for route in ("/gradio_api/file=", "/gradio_api/file/", "/static/", "/assets/"):
            assert request(app, f"{route}{path}")[0] in (403, 404)


def test_uploads_are_limited(app):
    assert upload(app, bytes(1 << 20))[0] == 200
    assert upload(app, bytes((1 << 20) + 5000))[0] == 413
    assert request(app, "/gradio_api/upload", iter([b"of no stated length"]))[0] == 411
    assert request(app, "/gradio_api/queue/join", bytes((1 << 20) + 1))[0] == 413


@pytest.mark.slow
def test_without_an_index_and_leaving_no_uploads(trained, tmp_path):
    with running(tmp_path, trained) as app:
        assert b"--index FOLDER" in request(app, "/config")[1]
        (uploaded,) = json.loads(upload(app, b"something")[1])
        assert os.path.exists(uploaded)
        app.process.send_signal(signal.SIGTERM)
        assert app.process.wait(60) == 0
        assert not os.path.exists(uploaded)


def test_mistakes_at_the_start(trained, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["app", str(trained), "--port", str(taken.getsockname()[1])]) == 1
    assert "another --port" in capsys.readouterr().err
    assert main(["app", str(trained), "--port", "0", "--index", str(trained)]) == 1
    assert "has no index" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["app", str(trained), "--port", "0"]) == 1
    assert "`app` extra" in capsys.readouterr().err
