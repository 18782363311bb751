"""The review page in a headless browser, with a server in this process."""

import http.client
import json
import shutil
import threading
from contextlib import ExitStack, contextmanager

import pytest
from PIL import Image

from uniperceiver.cli import main
from uniperceiver.data import Source, read_records
from uniperceiver.fields.confidence import DOUBTFUL
from uniperceiver.listening import listen
from uniperceiver.review.job import Job
from uniperceiver.review.session import Review
from uniperceiver.review.suggester import Suggester, Suggestion

pytest.importorskip("uvicorn", reason="needs the app extra")

MARKUP = "<img src=x onerror=document.title=1>"
FIELDS = Job.typed("fields", ["shop", "path"])


@pytest.fixture
def folder(data, tmp_path):
    (tmp_path / "scans").mkdir()
    for number, colour in enumerate(["red", "green", "blue"] * 3):
        shutil.copy(data / f"classes/{colour}/{number % 8}.png", tmp_path / f"scans/{colour}{number}.png")
    return tmp_path / "scans"


@pytest.fixture
def reading(monkeypatch):
    """A model whose suggestions are known, and which waits while this event is clear."""

    def suggest(self, file, labels):
        assert may_read.wait(60)
        if file.stem == "broken":  # The real model says why.
            return read(self, file, labels)
        return Suggestion({"shop": MARKUP, "path": file.stem}, {"/shop": 0.99, "/path": 0.3})

    read = Suggester.__call__
    (may_read := threading.Event()).set()
    monkeypatch.setattr(Suggester, "__call__", suggest)
    yield may_read
    may_read.set()


@contextmanager
def serving(model, folder, job, port=0, keys=()):
    from uniperceiver.app.review import build_server

    review = Review(str(model), sorted(folder.iterdir()), folder.parent / "labels.jsonl", keys=keys)
    with listen("127.0.0.1", port) as listener, review.opened(job), build_server("127.0.0.1", review) as server:
        review.port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield review
        finally:
            server.should_exit = True
            thread.join(60)


@pytest.fixture
def tab(browser):
    def open_tab(review):
        page = stack.enter_context(browser.new_page(viewport={"width": 1200, "height": 700}))
        page.on("pageerror", errors.append)
        page.goto(f"http://127.0.0.1:{review.port}")
        return page

    errors = []
    with ExitStack() as stack:
        yield open_tab
    assert errors == []


def expect(locator, seconds=30):
    from playwright.sync_api import expect

    expect.set_options(timeout=1000 * seconds)
    return expect(locator)


def look(page):
    """As long as a person must, at the least. Returns the picture's name."""
    expect(page.locator("#pages img").first).to_have_js_property("complete", True)
    expect(page.locator("#pages img[src]").first).to_be_visible()
    expect(page.locator("#notes")).not_to_contain_text("is reading")
    page.wait_for_timeout(300)
    return page.locator("#title").inner_text()


def press(page, key, labelled):
    page.keyboard.press(key)
    expect(page.locator("#counts")).to_contain_text(f"{labelled} labelled")


def rows(folder):
    return [json.loads(line) for line in (folder.parent / "labels.jsonl").read_text().splitlines()]


def test_from_typed_names_through_decisions_to_a_restart(outside, folder, reading, tab):
    (folder / "broken.png").write_text("no picture")
    with serving(outside["idefics3"], folder, None) as review:
        page = tab(review)
        page.get_by_label("Names").fill("shop\npath")
        page.get_by_role("button", name="Begin").click()
        first = look(page)
        expect(page.get_by_label("shop")).to_have_value(MARKUP)
        expect(page.locator(".doubtful textarea")).to_have_count(2)  # However sure an untaught model is.
        review.suggester.doubtful = DOUBTFUL
        page.reload()
        first = look(page)
        expect(page.locator(".doubtful textarea")).to_be_focused()
        page.get_by_label("shop").fill("Corner Bakery")
        press(page, "Enter", 1)
        (row,) = rows(folder)
        assert row["image"] == first and row["fields"] == {"shop": "Corner Bakery", "path": first[6:-4]}
        assert row["status"] == {"/shop": "corrected", "/path": "accepted"}

        second = look(page)
        page.get_by_label("shop").fill("cor")
        expect(page.get_by_role("button", name="Corner Bakery")).to_be_visible()
        page.keyboard.press("ArrowDown")
        page.get_by_label("path").fill("")
        page.keyboard.press("Enter")
        press(page, "Enter", 2)  # One too many accepts nothing that was not looked at.
        skipped = look(page)
        assert [each["fields"] for each in rows(folder)[1:]] == [{"shop": "Corner Bakery", "path": None}]
        page.keyboard.press("Control+.")
        expect(page.get_by_text("Bring back 1 skipped")).to_be_visible()
        expect(page.get_by_text("Files that cannot be read: 1")).to_be_visible()
        assert len({first, second, skipped, look(page)}) == 4

    page.get_by_label("shop").fill("typed while it was away")
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("does not answer")
    with serving(outside["idefics3"], folder, None, review.port) as review:
        press(page, "Enter", 3)
        assert rows(folder)[2]["fields"]["shop"] == "typed while it was away"
        page.reload()
        assert look(page) not in (first, second, skipped)
        for left in (2, 1):
            press(page, "Control+,", left)
        assert look(page) == second and len(rows(folder)) == 1
        expect(page.get_by_label("shop")).to_have_value("Corner Bakery")
        press(page, "Enter", 2)
        assert rows(folder)[1]["status"] == {"/shop": "corrected", "/path": "corrected"}
    records = read_records(Source(folder.parent / "labels.jsonl"))
    assert [(each.file, each.fields) for each in records] == [
        (folder.parent / x["image"], x["fields"]) for x in rows(folder)
    ]
    assert page.title() == "uniperceiver review"


@pytest.mark.slow
def test_two_tabs_lose_nothing_and_a_late_suggestion_spares_what_was_typed(outside, folder, reading, tab):
    for file in sorted(folder.iterdir())[2:]:
        file.unlink()
    reading.clear()
    with serving(outside["idefics3"], folder, FIELDS) as review:
        one, two = tab(review), tab(review)
        expect(one.locator("#notes")).to_contain_text("is reading")
        one.keyboard.press("Enter")
        two.get_by_label("shop").fill("mine")
        reading.set()
        assert look(one) != look(two) and not review.labels.rows
        expect(two.get_by_label("shop")).to_have_value("mine")
        expect(two.locator(".hint:visible")).to_have_count(1)
        two.get_by_label("path").press("ArrowDown")
        expect(two.get_by_label("path")).to_have_value(look(two)[6:-4])
        press(one, "Enter", 1)
        assert look(one) == look(two)  # It is the only one left.
        press(one, "Enter", 2)
        two.keyboard.press("Enter")
        expect(two.locator("#problem")).to_contain_text("Another tab has labelled")
        assert rows(folder)[1]["fields"]["shop"] == MARKUP
        two.keyboard.press("Enter")
        expect(two.locator("#notes")).to_contain_text("No pictures are left.")
        assert [each["fields"]["shop"] for each in rows(folder)] == [MARKUP, "mine"]


def test_pages_zoom_and_a_long_form_with_a_list(outside, tmp_path, monkeypatch, tab):
    (folder := tmp_path / "scans").mkdir()
    sheets = [Image.new("RGB", (300, 600), colour) for colour in ("red", "blue")]
    sheets[0].save(folder / "a.tiff", save_all=True, append_images=sheets[1:])
    line = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
    schema = {"type": "object", "properties": {"lines": {"type": "array", "items": line}}, "required": ["lines"]}
    lines = [{"count": at} for at in range(6)]
    monkeypatch.setattr(Suggester, "__call__", lambda *_: Suggestion({"lines": lines}))
    with serving(outside["idefics3"], folder, Job("fields", json.dumps(schema))) as review:
        page = tab(review)
        assert look(page) == "scans/a.tiff (2 pages)"
        expect(page.locator("#pages img[src]")).to_have_count(2)
        picture = page.locator("#pages img").first
        assert 600 < picture.bounding_box()["height"] < 700
        picture.click()
        assert picture.bounding_box()["height"] > 1500
        page.keyboard.press("Enter")
        expect(page.get_by_label("count").last).to_be_in_viewport()
        assert not review.labels.rows
        page.get_by_role("button", name="Remove").first.click()
        page.get_by_role("button", name="Add to lines").click()
        page.keyboard.type("many\n")
        expect(page.locator("#problem")).to_contain_text("does not fit the schema")
        page.get_by_label("count").last.fill("12")
        press(page, "Enter", 1)
    assert rows(folder)[0]["fields"] == {"lines": [*lines[1:], {"count": 12}]}


@pytest.mark.slow
def test_classes_from_nothing_to_a_trained_model(outside, folder, tab):
    with serving(outside["siglip"], folder, Job.typed("classification", ["red", "green"])) as review:
        page = tab(review)
        page.get_by_role("button", name="Train").click()
        expect(page.locator("#problem")).to_contain_text("at least 5")
        for count in range(1, 9):
            colour = look(page)[6:-5]
            if colour in review.classes():
                page.keyboard.press(str(review.classes().index(colour) + 1))
            else:
                page.get_by_label("A new class").fill(colour)
            press(page, "Enter", count)
        assert [each["label"] for each in rows(folder)] == [each["image"][6:-5] for each in rows(folder)]
        page.get_by_role("button", name="Train").click()
        expect(page.locator("#progress")).to_be_visible()
        process = review.training.process
        page.get_by_role("button", name="Stop training").click()
        page.get_by_role("button", name="Train", exact=True).click()
        assert process.poll() is not None
        expect(page.locator("#model"), 300).to_contain_text("round_1")
        run = folder.parent / "labels.review/round_1"
        scores = [json.loads((run / each).read_text())["classification"] for each in ("before/eval.json", "eval.json")]
        assert ("no better" in page.locator("#model").inner_text()) == (scores[1]["top1"] <= scores[0]["top1"])
        assert review.suggester.doubtful == DOUBTFUL
        assert page.locator("#rounds td").all_inner_texts()[:4] == [
            "round_1",
            "8",
            *(f"{x['top1']:.1f}" for x in scores),
        ]
    with serving(outside["siglip"], folder, None) as review:
        look(page := tab(review))
        press(page, "Enter", 9)
    assert rows(folder)[-1]["suggested_by"] == "round_1" and rows(folder)[-1]["status"] == "accepted"


def test_it_is_as_private_as_the_app(outside, folder, reading, data):
    def request(path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", review.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, body and json.dumps({"tab": "a", **body}), headers)
        with connection.getresponse() as response:
            return response.status

    with serving(outside["idefics3"], folder, FIELDS) as review:
        asked = {"action": "page", "name": "scans/red0.png", "page": 0}
        assert request("/call", asked) == request("/") == 200
        assert request("/call", asked, Origin="http://photos.invalid") == request("/", Host="photos.invalid") == 403
        assert request("/call", asked | {"name": str(data / "classes/red/0.png")}) == 400
        assert request("/scans/red0.png") == request("/review.py") == 404
        assert request("/call", {"action": "accept"}) == 400


def test_mistakes_at_the_start(outside, folder, capsys):
    out, other = folder.parent / "labels.jsonl", folder.parent / "other.jsonl"
    out.write_text(text := '{"image": "scans/red0.png", "fields": {"shop": "a"}}\n')
    other.write_text(text + "{")
    for message, (model, *arguments) in {
        "is not a folder": ["idefics3", out, "--out", out],
        "ends in .jsonl": ["idefics3", folder, "--out", "labels.csv"],
        "other.jsonl, line 2": ["idefics3", folder, "--out", other],
        "two or more classes": ["idefics3", folder, "--out", out, "--labels", "a"],
        "has no label for scans/red0.png": ["idefics3", folder, "--out", out, "--labels", "a", "b"],
        "has the fields shop, and not shop, date": ["idefics3", folder, "--out", out, "--fields", "shop", "date"],
        "SOLVER.EPOCHS": ["idefics3", folder, "--out", out, "--train", "SOLVER.EPOCH", "1"],
        "no chat template": ["siglip", folder, "--out", out],
    }.items():
        assert main(["review", *map(str, [outside[model], *arguments]), "--port", "0"]) == 1
        assert message in capsys.readouterr().err
    assert out.read_text() == text
