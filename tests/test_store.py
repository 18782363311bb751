import json
import os

import pytest
import torch

from uniperceiver import InputError
from uniperceiver.cli import main
from uniperceiver.store import DiskStore, MemoryStore

ENTRY = {"x": torch.arange(1000.0)}


def test_memory_drops_the_longest_unused():
    store = MemoryStore(limit=8000)
    for key in "ab":
        store.put(key, ENTRY)
    store.get("a")
    store.put("c", ENTRY)
    assert [key for key in "abc" if store.get(key)] == ["a", "c"] and store.size == 8000


def test_the_last_run_to_end_drops_the_longest_unused(store, monkeypatch):
    monkeypatch.setenv("UNIPERCEIVER_CACHE_GB", "9e-6")
    first, second = DiskStore(), DiskStore()
    first.hold(), second.hold()
    for at, key in enumerate("abc"):
        first.put(key, ENTRY, needed=True)
        os.utime(first.path(key), (at, at))
    first.put("optional", ENTRY)
    assert first.get("a")["x"].equal(ENTRY["x"])
    first.close()
    assert len(first.files()) == 3 and main(["cache", "--clear"]) == 1
    second.close()
    assert sorted(path.stem for path in first.files()) == ["a", "c"]


def test_predictions_keep_to_the_limit(store, monkeypatch):
    monkeypatch.setenv("UNIPERCEIVER_CACHE_GB", "2e-5")
    disk = DiskStore()
    for key in range(20):
        disk.put(str(key), ENTRY)
    assert len(disk.files()) == 4


def test_the_command_shows_and_clears_only_what_is_ours(store, capsys, monkeypatch):
    DiskStore().put("a", ENTRY, needed=True)
    (store.parent / "mine.safetensors").write_text("the user's")
    assert main(["cache", "--json"]) == 0 and main(["cache", "--json", "--clear"]) == 0
    before, after = map(json.loads, capsys.readouterr().out.splitlines())
    assert (before["entries"], after["entries"]) == (1, 0) and (store.parent / "mine.safetensors").exists()
    monkeypatch.setenv("UNIPERCEIVER_CACHE_GB", "20 GB")
    with pytest.raises(InputError, match="UNIPERCEIVER_CACHE_GB is '20 GB'"):
        DiskStore()
