import json

import pytest
import tiny
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, UniPerceiver, fold
from uniperceiver.cli import main
from uniperceiver.inference import folding
from uniperceiver.model import captions
from uniperceiver.model.folding import fold_routes
from uniperceiver.segments import Route

ROUTES = [captions.image_route("caption"), captions.word_route("caption"), Route.of_words("caption")]


@pytest.mark.parametrize("name", [name for name, each in tiny.VARIANTS.items() if not each.experts.by_token])
def test_folded_equals_routed(name, tmp_path):
    model = tiny.model(tiny.VARIANTS[name])
    fold_routes(model, ROUTES, ()).save_pretrained(tmp_path)
    folded = UniPerceiver.from_pretrained(tmp_path)
    assert not any(".gates." in name for name in folded.state_dict())
    found, expected = (
        each.generate(tiny.pixels(3), num_beams=2, return_dict_in_generate=True) for each in (folded, model)
    )
    assert_close(found, expected)


def test_routes_that_the_router_cannot_tell_apart_share_weights():
    assert fold_routes(tiny.model(tiny.VARIANTS["top3_modality"]), ROUTES, ()).config.experts.folded == (
        "image",
        "text",
    )


def test_a_token_router_is_refused_with_the_reason():
    model = tiny.model(tiny.VARIANTS["context"])
    with pytest.raises(InputError, match="each token's content"):
        fold_routes(model, ROUTES, ())


def test_every_task_predicts_as_before(trained, data, tmp_path):
    fold(trained, tmp_path / "all")
    files, results = [data / "classes/red/7.png", data / "blue_test.mp4"], []
    for each in map(Predictor.from_pretrained, (trained, tmp_path / "all")):
        results.append(
            [
                *each.caption(files),
                *each.answer(files, "what is it?"),
                *each.classify(files),
                *each.match(files, ["a red wall"]),
                *each.fill("the sky is [MASK]"),
                *each.classify_text("a u was fun"),
            ]
        )
    assert results[1] == [each if isinstance(each, str) else pytest.approx(each, abs=1e-5) for each in results[0]]


def test_the_command_keeps_only_the_chosen_tasks(trained, data, tmp_path, capsys):
    out, picture = str(tmp_path / "small"), str(data / "classes/red/7.png")
    assert main(["fold", str(trained), "--out", out, "--tasks", "caption", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["routes"], printed["tasks"]) == (2, ["caption"]) and printed["bytes_after"] < printed[
        "bytes_before"
    ]
    assert main(["caption", out, picture]) == 0 and "red" in capsys.readouterr().out.split("png")[1]
    assert main(["match", out, picture, "--texts", "a"]) == 1 and "folded for caption" in capsys.readouterr().err
    assert main(["fold", str(trained), "--out", out]) == 1 and "already exists" in capsys.readouterr().err
    assert main(["fold", str(trained), "--out", out + "2", "--tasks", "captoin"]) == 1
    assert "Did you mean caption?" in capsys.readouterr().err


def test_out_may_be_a_link_or_the_current_folder(trained, tmp_path, monkeypatch):
    for name in ("real", "here"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("real")
    fold(trained, tmp_path / "link", ["caption"])
    monkeypatch.chdir(tmp_path / "here")
    fold(trained, ".", ["caption"])
    assert sorted(path.parent.name for path in tmp_path.glob("*/config.json")) == ["here", "link", "real"]


def test_a_result_that_differs_is_not_kept(trained, tmp_path, monkeypatch):
    def spoiled(*arguments):
        model = fold_routes(*arguments)
        model.get_parameter("encoder.blocks.0.towers.shared.out.experts.0.weight").data *= 2
        return model

    monkeypatch.setattr(folding, "fold_routes", spoiled)
    with pytest.raises(InputError, match="differs"):
        fold(trained, tmp_path / "out")
    assert not list(tmp_path.iterdir())
