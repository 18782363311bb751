import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from mock_hub import mock_hub

from uniperceiver.hub import hub_error


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
    with mock_hub(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture(params=["folder", "file", "wrapped"])
def message(request):
    def fetch(name, **options):
        with pytest.raises(Exception) as caught:  # noqa: B017
            if request.param == "folder":
                snapshot_download(name, **options)
            else:
                hf_hub_download(name, "config.json", **options)
        wrapped = OSError("As transformers and timm raise them.")
        wrapped.__cause__ = caught.value
        text = str(hub_error(name, wrapped if request.param == "wrapped" else caught.value))
        assert text.startswith(f"{name} is not a folder, and ") and "\n" not in text
        return text

    return fetch


def test_each_refusal_is_told_apart(hub, message):
    hub.refusals = {"a/gated": (403, "GatedRepo"), "a/old": (404, "RevisionNotFound"), "a/down": (500, "")}
    assert "gated. Ask for access at https://huggingface.co/a/gated" in message("a/gated")
    assert "no such model. Check the spelling" in message("a/typo")
    assert "no such branch" in message("a/old", revision="v9")
    assert "answered 500: Internal Server Error. Try again later." in message("a/down")
    assert "looks like owner/name" in message("a/b c")


def test_no_network_is_not_a_typo(hub, message, monkeypatch):
    assert message("a/b", local_files_only=True).endswith("not in the cache of downloads.")
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached: check the network" in message("a/b")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "Unset HF_HUB_OFFLINE" in message("a/b")
