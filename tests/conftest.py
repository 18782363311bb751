import os
import shutil
import tempfile
from pathlib import Path

import pytest


def pytest_configure(config):
    """The tests stay out of the user's caches. The hub client reads its variable when it is imported."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["HF_ASSETS_CACHE"] = folder.name
    os.environ.pop("UNIPERCEIVER_CACHE", None)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The folder of a cache of encoded pictures that only this test uses."""
    monkeypatch.setenv("UNIPERCEIVER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/frozen"


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `data/` (real labelled data) and `reference/` (the original's outputs)."""
    folder = os.environ.get("UNIPERCEIVER_TEST_DATA")
    if not folder:
        pytest.skip("needs real data and reference outputs: set UNIPERCEIVER_TEST_DATA to the folder that holds them")
    folder = Path(folder).resolve()
    return folder.parent if folder.name == "data" else folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The data of `projects.py`. Tests that change it take a copy."""
    import projects

    root = tmp_path_factory.mktemp("data")
    projects.write_data(root)
    return root


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """The folder of a run that has learned every kind of task on that data."""
    import projects

    folder = tmp_path_factory.mktemp("trained")
    projects.run(data, folder, projects.TASKS, "SOLVER.MAX_ITER 150 SOLVER.TASKS_PER_STEP 4 SOLVER.LOG_PERIOD 50")
    return folder / "run"


@pytest.fixture(scope="session")
def outside(tmp_path_factory):
    """By family, the folder of a small random model that transformers saved."""
    import outside_models

    return outside_models.Folders(tmp_path_factory.mktemp("outside"))


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, which can reach only this machine."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the dev extra")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        pytest.skip("needs chromium or google-chrome on PATH")
    with playwright.sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=program, args=[offline])
