"""The manual's examples, run as a reader would type them, in a folder with a briefly trained demo."""

import csv
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import projects
import pytest

from uniperceiver.cli import main
from uniperceiver.cli.parser import parse
from uniperceiver.config import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
TUTORIAL = ROOT / "docs/tutorial.md"
SHORT = ["SOLVER.MAX_ITER", "2", "TASKS.caption.DECODE.MAX_TOKENS", "3"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def commands(page):
    """The arguments of each command, except for synopses."""
    lines = (line for block in blocks(page, "(?:sh|console)") for line in block.replace("\\\n", "").splitlines())
    found = (re.search(r"(?:^|^\$ |-m )uniperceiver (.*)", line) for line in lines)
    return [shlex.split(each[1], comments=True) for each in found if each and " [--" not in each[1]]


@each_page
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_readme_lists_every_page():
    assert all(f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8") for page in PAGES[1:])


def test_each_public_name_exists():
    section = (ROOT / "docs/prediction.md").read_text(encoding="utf-8").partition("## What is public")[2]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| ")][1:]
    assert len(rows) > 10
    for place, names in rows:
        module = import_module(".".join(["uniperceiver", *re.findall("`(.*)`", place)]))
        assert [name for name in re.findall(r"`(\w+)`", names) if not hasattr(module, name)] == []


def test_every_command_parses_and_its_shipped_config_loads():
    parsed = [parse(arguments) for page in PAGES for arguments in commands(page)]
    shipped = [each for each in parsed if "." not in (getattr(each, "config_file", None) or ".")]
    assert len(shipped) > 5 and all(load_config(each.config_file, each.overrides).TASKS for each in shipped)


@pytest.fixture(scope="module")
def reader(data, tmp_path_factory):
    pytest.importorskip("sklearn")
    folder = tmp_path_factory.mktemp("reader")
    assert main(["train", "--config-file", "demo", *SHORT, "OUTPUT_DIR", str(folder / "runs/demo")]) == 0
    for name in ("a.jpg", "new.jpg", "photo.jpg", "my_photos/1.png", "photos/1.png"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(data / "classes/red/0.png", folder / name)
    shutil.copy(data / f"{next(iter(projects.COLOURS))}_test.mp4", folder / "b.mp4")
    (folder / "photos/captions.csv").write_text("image,caption,split\n1.png,a red wall,train\n")
    return folder


@pytest.mark.parametrize(
    "name",
    ["data", pytest.param("deployment", marks=pytest.mark.slow), "huggingface", "inspecting", "prediction", "search"],
)
def test_examples_on_the_demo_run(reader, monkeypatch, name):
    """Those of the other pages need downloads or data, or have tests of their own."""
    monkeypatch.chdir(reader)
    page = ROOT / f"docs/{name}.md"
    usable = [
        arguments
        for arguments in commands(page)
        if arguments[0] not in ("app", "train") and arguments[1].startswith(("runs/demo", "photos/", "captioner"))
    ]
    assert usable or blocks(page, "python")
    for arguments in usable:
        assert main(arguments) == 0, arguments
    for block in blocks(page, "python"):
        exec(block, {})


def test_the_readme_has_the_whole_tutorial():
    steps = commands(TUTORIAL)
    assert steps and [each for each in commands(PAGES[0]) if each in steps] == steps
    assert blocks(PAGES[0], "python") == blocks(TUTORIAL, "python")


@contextmanager
def started(arguments):
    """A command that serves, on a free port until Ctrl-C. Gives its address."""
    assert f"http://127.0.0.1:{parse(arguments).port}" in TUTORIAL.read_text(encoding="utf-8")
    command = [sys.executable, "-m", "uniperceiver", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        (watchdog := threading.Timer(300, process.kill)).start()
        try:
            yield next(found[0] for line in process.stderr if (found := re.search(r"http://[\d.:]+", line)))
            process.send_signal(signal.SIGINT)
            said = process.communicate()[1]
            assert process.returncode == 0, said
        finally:
            watchdog.cancel()
            process.kill()


@pytest.mark.slow
def test_the_tutorial_leads_from_scans_to_a_served_model(outside, data, tmp_path, monkeypatch):
    """A tiny random model stands in for SmolVLM, and learns one set of values by heart."""
    httpx2, *_ = map(pytest.importorskip, ("httpx2", "openai", "fastapi", "prometheus_client"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    scans, model = shutil.copytree(data / "classes/red", tmp_path / "scans"), str(outside["idefics3"])
    Path("new_scans").mkdir()
    shutil.copy(data / "classes/red/0.png", "new_scans/001.jpg")
    review, train, extract, serve = commands(TUTORIAL)
    values = {"company": "red", "date": "green", "total": "blue"}

    assert review[1] == load_config(parse(train).config_file).MODEL.WEIGHTS
    with started([review[0], model, *review[2:]]) as address:

        def call(action, **more):
            body = {"action": action, "tab": "one", **more}
            return httpx2.post(f"{address}/call", json=body, timeout=60).raise_for_status().json()

        page = call("state")
        assert list(page["job"]["blank"]) == list(values)
        while page["picture"]:
            page = call("accept", name=page["picture"]["name"], value=values, suggested=None, by="start", again=False)
    assert page["status"]["labelled"] == len(list(scans.iterdir()))

    keys = "SOLVER.MAX_ITER 120 SOLVER.BASE_LR 0.02 SOLVER.EVAL_PERIOD 120 TASKS.fields.DECODE.MAX_TOKENS 64"
    assert main([*train, "MODEL.WEIGHTS", model, *keys.split()]) == 0
    assert main(extract) == 0
    (row,) = csv.DictReader(Path("results.csv").read_text(encoding="utf-8-sig").splitlines())
    assert {name: row[name] for name in values} == values and "familiar" in row

    (client,), names = blocks(TUTORIAL, "python"), {}
    with started(serve) as address:
        exec(client.replace(f"http://127.0.0.1:{parse(serve).port}", address), names)
    assert json.loads(names["reply"].choices[0].message.content) == values
    confidence = {f"/{name}": float(row[f"confidence/{name}"]) for name in values}
    assert names["reply"].confidence == pytest.approx(confidence, abs=1e-3)
