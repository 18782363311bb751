import base64
import io
import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import projects
import pytest
import tiny
import torch
from PIL import Image

from uniperceiver import Predictor, UniPerceiverProcessor
from uniperceiver.cli import main
from uniperceiver.config import load_config
from uniperceiver.fields.confidence import KnownField, KnownValues, write_known
from uniperceiver.inputs.formats import ImageFormat
from uniperceiver.model import TaskCard, captions
from uniperceiver.report.charts import MOST_POINTS, line_chart
from uniperceiver.report.experts import counting, expert_usage
from uniperceiver.report.inspection import stored_tasks, write_report
from uniperceiver.report.samples import predict_samples
from uniperceiver.run.train import build
from uniperceiver.segments import Segment
from uniperceiver.tasks import Caption, Task

CARDS = (TaskCard("caption", "caption"), TaskCard("retrieval", "retrieval"))


class Page(HTMLParser):
    """The texts in each kind of element, and every element's attributes."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.texts, self.source = [], {}, path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        self.texts.setdefault("title", []).extend(value for key, value in attributes if key == "title")

    def handle_data(self, text):
        if text.strip():
            self.texts.setdefault(self.lasttag, []).append(text)

    def pictures(self):
        urls = [attributes["src"] for name, attributes in self.elements if name == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))) for url in urls]


def inspect(tmp_path, *arguments):
    assert main(["inspect", *map(str, arguments), "--out", str(tmp_path / "out.html")]) == 0
    return Page(tmp_path / "out.html")


def jobs_of(model):
    return stored_tasks(model.config, UniPerceiverProcessor(ImageFormat(16), tokenizer=None))


def logs_only(folder, lines):
    (folder / "config.yaml").write_text("DATA: </pre><script>")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 9, "lo')
    return folder


def test_a_run_has_every_section_and_needs_nothing_else(trained, tmp_path):
    page = inspect(tmp_path, trained, "--samples", "3")
    assert {"Final scores", "Training loss, by step", "Experts", "Sample predictions"} <= set(page.texts["h2"])
    assert set(projects.TASKS) <= set(page.texts["h3"]) & set(page.texts["figcaption"])
    last = json.loads((trained / "metrics.jsonl").read_text().splitlines()[-1])
    assert f"caption: {last['loss/caption']:.4g} at step 150" in page.texts["title"]
    assert {"caption: image", "caption: text", "retrieval: target text"} <= set(page.texts["th"])
    assert len(page.pictures()) == 6 * 3 + 2 and not {"script", "link", "a"} & {name for name, _ in page.elements}
    assert not re.search(r"https?:|url\(", page.source)


def test_a_page_names_no_local_folder(trained, data, tmp_path):
    (tmp_path / "broken.jpg").write_text("no picture")
    for arguments in ([data / "classes/red/7.png", tmp_path / "broken.jpg"], ["--data-root", tmp_path / "gone"]):
        page = inspect(tmp_path, trained, *arguments)
        assert str(tmp_path.parent) not in page.source and f".../{data.name}" in page.texts["pre"][0]


def test_predictions_stand_beside_their_own_pictures(trained, data, tmp_path):
    files = [shutil.copy(data / "classes/red/7.png", tmp_path / "'&lt;.png"), data / "blue_test.mp4"]
    page, predictor = inspect(tmp_path, trained / "model", *files), Predictor.from_pretrained(trained)
    assert page.texts["b"][:2] == predictor.caption(files, task="caption") and "Final scores" not in page.texts["h2"]
    assert page.texts["b"][2] == "red ({:.0%})".format(predictor.classify(files[0])[0]["red"])
    assert [max(range(3), key=picture.getpixel((8, 8)).__getitem__) for picture in page.pictures()[:2]] == [0, 2]
    assert next(attributes["alt"] for name, attributes in page.elements if name == "img") == "'&lt;.png"


def test_a_task_that_names_no_routes_shows_those_that_it_ran(trained):
    class Own(Caption):
        routes = Task.routes

    config = load_config(trained / "config.yaml", ["MODEL.WEIGHTS", str(trained)])
    sharded, processor, (entry, *_) = build(config, training=False)
    model = sharded.model
    own = Own(entry.task.card, model.config, processor)
    with counting(model) as seen:
        predict_samples(model, own, entry.test[:1])
    assert expert_usage(model, [own], {entry.name: seen}) == expert_usage(model, [entry.task], {}) != []


def test_segment_experts_are_the_gates_decisions():
    model = tiny.model(replace(tiny.VARIANTS["top3_modality"], tasks=CARDS))
    usage = expert_usage(model, [entry.task for entry in jobs_of(model)], {})
    assert [each.task for each in usage] == ["caption", "caption", "retrieval", "retrieval"]
    for each in usage:
        for name in ("attention", "mlp", "mlp_down"):
            decision = model.encoder.gates["2"][name](each.route)
            assert [each.shares[name, 2][expert] for expert in decision.experts] == decision.weights.tolist()
            assert sum(each.shares[name, 2]) == pytest.approx(1) and (name, 1) not in each.shares


@pytest.mark.parametrize("router", ["token", "context"])
def test_token_experts_are_counted_by_modality(router, tmp_path):
    model = tiny.model(replace(tiny.CONFIG, experts=replace(tiny.CONFIG.experts, router=router), tasks=CARDS))
    words, _ = captions.teacher_forced(model.config, "caption", [[[3, 4, tiny.END]], [[5, tiny.END]]])
    image = Segment(tiny.pixels(2), captions.image_route("caption"))
    with torch.no_grad(), counting(model) as seen:
        loads = model([image, *words], None).loads
    of_image, of_text = seen[image.route], seen[words[0].route]
    assert (of_image[0].sum(), of_text[0].sum()) == (2 * 2 * 5, 2 * 5)
    assert (of_image[0] + of_text[0]).equal(loads[0].chosen) and of_text[2].equal(loads[2].chosen)
    usage = expert_usage(model, [entry.task for entry in jobs_of(model)], {"caption": seen})
    assert usage[1].shares["mlp", 2] == (of_text[2] / 10).tolist()
    write_report(tmp_path / "out.html", "model", model, None, jobs_of(model))
    assert any("name some photos" in text for text in Page(tmp_path / "out.html").texts["p"])


def test_a_token_routed_run_shows_its_loads_and_what_it_dropped(data, tmp_path):
    projects.run(data, tmp_path, ["caption", "retrieval"], "MOE.ROUTER token MOE.TOKEN.CAPACITY factor")
    page, lines = inspect(tmp_path, tmp_path / "run"), projects.logged(tmp_path)
    last = [line for line in lines if "dropped/caption/0" in line][-1]
    assert f"caption, layer 0, expert 2: {last['load/caption/0/2']:.1%}" in page.texts["title"]
    assert f"layer 0: {100 * last['dropped/caption/0']:.4g} at step {last['step']}" in page.texts["title"]
    assert {"caption: image", "caption: text", "retrieval: target text"} <= set(page.texts["th"])


def test_an_adapted_chat_model_shows_its_written_answers_and_its_experts(outside, data, tmp_path):
    keys = ["DATA", data / "questions.jsonl", "MODEL.WEIGHTS", outside["idefics3"], "OUTPUT_DIR", tmp_path / "run"]
    keys += [
        "SOLVER.MAX_ITER",
        "1",
        "SOLVER.WARMUP_ITERS",
        "0",
        "TASKS.vqa.DECODE.MAX_TOKENS",
        "3",
    ]
    assert main(["train", "--config-file", "adapt/answers", *map(str, keys)]) == 0
    page = inspect(tmp_path, tmp_path / "run", "--samples", "1")
    (answer,) = Predictor.from_pretrained(tmp_path / "run").answer(data / "classes/red/7.png", "what colour is it?")
    assert page.texts["b"][-1] == answer and {"vqa: image", "vqa: text"} <= set(page.texts["th"])
    assert any("of rank" in cell for cell in page.texts["td"])
    before, after = (json.loads((tmp_path / f"run/{x}eval.json").read_text())["vqa"] for x in ("before/", ""))
    cells = page.texts["td"]
    assert cells[cells.index("accuracy") :][1:3] == [f"{each['accuracy']:.1f}" for each in (before, after)]
    assert cells[:2] == ["Started from", ".../idefics3"] and {"Before", "After"} <= set(page.texts["th"])
    assert any(re.fullmatch(r"vqa: loss: \S+ at step 0", title) for title in page.texts["title"])
    assert inspect(tmp_path, outside["idefics3"], data / "classes/red/7.png").pictures()


def test_fields_of_ones_own_files_are_shown_with_known_values_as_extract_gives_them(outside, data, tmp_path):
    predictor, file = Predictor.from_pretrained(outside["idefics3"]), data / "classes/red/7.png"
    schema = {"type": "object", "properties": {"shop": {"enum": ["red", "rod"]}}, "required": ["shop"]}
    model, card = predictor.model, replace(predictor.fields_task(schema, None).card, name="fields")
    model.config = replace(model.config, tasks=(*model.config.tasks, card))
    model.save_pretrained(tmp_path / "model")
    predictor.processor.save_pretrained(tmp_path / "model")
    write_known(tmp_path, [KnownValues("fields", (), (KnownField("shop", ("reod",), 0.1),))])
    assert Predictor.from_pretrained(tmp_path / "model").extract(file)[0].fields == {"shop": "reod"}
    assert "reod" in inspect(tmp_path, tmp_path / "model", file).texts["b"]


def test_a_folded_model_lists_its_dense_weights(tmp_path):
    experts = replace(tiny.CONFIG.experts, router="modality", folded=("text", "image"))
    model = tiny.model(replace(tiny.CONFIG, experts=experts, tasks=CARDS[:1]))
    write_report(tmp_path / "out.html", "model", model, None, jobs_of(model))
    cells = Page(tmp_path / "out.html").texts["td"]
    assert cells[-6:] == ["caption", "image", "1", "caption", "text", "0"]
    assert any(cell.startswith("folded into 2 dense weights") for cell in cells)


def test_an_unfinished_run_shows_its_loads_and_curves(tmp_path, capsys):
    def line(step, share):
        loads = {"load/a b/2/0": share, "load/a b/2/1": 1 - share, "dropped/a b/2": share / 10}
        return {"step": step, "loss": None, "loss/a b": 1 / step, "val/a b/top1": 50.0, "val/a b/n": 7, **loads}

    page = inspect(tmp_path, logs_only(tmp_path, [line(1, 0.5), line(2, 0.75)]))
    assert "no model yet" in capsys.readouterr().err and page.texts["pre"] == ["DATA: </pre><script>\n"]
    expected = {"a b, layer 2, expert 1: 25.0%", "layer 2: 1.5 at step 2", "layer 2: 7.5 at step 2"}
    assert expected | {"top1: 50 at step 2", "a b: 0.5 at step 2"} <= set(page.texts["title"])
    assert not any(title.startswith("n: ") for title in page.texts["title"])


@pytest.mark.parametrize("values", [[0.0], [2.5] * 3, [-3.0] * 2, [1e-9, 2e-9], [1e30, -1.0], list(range(5000))])
def test_curves_stay_inside_their_chart(values):
    chart = line_chart("t", {"": list(enumerate(values, 1))})
    points = [tuple(map(float, pair.split(","))) for pair in re.search('points="(.*?)"', chart)[1].split()]
    assert 0 < len(points) <= MOST_POINTS and all(48 <= x <= 346 and 10 <= y <= 168 for x, y in points)
    assert (points[-1][1] < points[0][1]) == (values[-1] > values[0])


def test_moved_data_cost_only_the_samples(trained, data, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(data), str(tmp_path / "gone")))
    assert main(["inspect", str(run)]) == 0
    page = Page(run / "report.html")
    assert "--data-root" in capsys.readouterr().err and "Experts" in page.texts["h2"] and not page.pictures()
    moved = shutil.copytree(data, tmp_path / "moved")
    (moved / "blue_test.mp4").write_bytes(b"no video")
    page = inspect(tmp_path, run, "--data-root", moved)
    assert "1 of 3 samples of video_caption left out" in capsys.readouterr().err and "video_caption" in page.texts["h3"]


def test_on_a_phone_with_one_unreadable_photo(trained, data, tmp_path, browser):
    run = shutil.copytree(trained, tmp_path / ("a_long_name_" * 6), ignore=shutil.ignore_patterns("checkpoints"))
    with open(run / "metrics.jsonl", "a") as log:
        log.write(json.dumps({"step": 151, "val/caption/CIDEr": 480.0, "val/caption/BLEU-4": 31.0}) + "\n")
    (tmp_path / "broken.jpg").write_text("no picture")
    inspect(tmp_path, run, data / "classes/red/7.png", tmp_path / "broken.jpg", data / "classes/blue/7.png")
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((tmp_path / "out.html").as_uri())
    page.get_by_text("config.yaml").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert max(page.locator(".curves").evaluate_all("all => all.map(x => x.getBoundingClientRect().right)")) <= 390
    assert page.locator("h3:text-is('caption') + .row .sample").count() == 2
    assert "broken.jpg" in page.get_by_text("1 of 3 samples of caption left out").inner_text()
    with_cider = page.locator("figure", has_text="CIDEr").text_content()
    assert "480 at step 151" in with_cider and "BLEU" not in with_cider
    assert "LOSS_WEIGHT" in page.get_by_text("The total loss is").inner_text()


def test_validation_loss_has_its_own_axis_and_the_first_validation_stands_for_before(tmp_path, browser):
    lines = [{"step": 1, "start/a/accuracy": 5.0, "val/a/accuracy": 80.0, "val/a/loss": 0.18}]
    (logs_only(tmp_path, [*lines, {"step": 2, "val/a/loss": 0.3}]) / "eval.json").write_text(
        '{"a": {"accuracy": 79.0}}'
    )
    inspect(tmp_path, tmp_path)
    page = browser.new_page()
    page.goto((tmp_path / "out.html").as_uri())
    assert page.locator("[aria-label='a: loss'] polyline").bounding_box()["height"] > 100
    assert page.locator("figure tr").all_inner_texts() == ["\tBefore, in validation\tAfter", "accuracy\t5.0\t79.0"]


def test_a_tall_scan_can_be_read_and_the_page_says_how_many_it_shows(trained, data, tmp_path, browser):
    for number in range(3):
        Image.new("RGB", (460, 1100), "red").save(tmp_path / f"{number}.png")
    inspect(tmp_path, trained / "model", tmp_path, "--samples", "2")
    page = browser.new_page()
    page.goto((tmp_path / "out.html").as_uri())
    assert page.get_by_text("These are 2 of 3.").count()
    picture = page.locator(".sample img").first
    assert picture.bounding_box()["height"] > 400 and picture.evaluate("x => x.naturalWidth") == 460
    picture.click()
    assert picture.bounding_box()["width"] > 700
    inspect(tmp_path, trained, "--samples", "1")
    page.reload()
    predicted, reference = page.locator(".sample").first.locator("tr").all()
    assert predicted.inner_text().startswith("Predicted\t") and reference.inner_text().startswith("Reference\t")


def test_mistakes_are_named(trained, tmp_path, capsys):
    (logs_only(tmp_path, []) / "eval.json").write_text("[")
    for message, arguments in {
        "does not exist": [tmp_path / "nothing"],
        "eval.json is damaged": [tmp_path],
        "ends in .html": [trained, "--out", tmp_path / "config.yaml"],
        "at least 0": [trained, "--samples", "-1"],
        "held-out data of a run": [trained / "model", "--data-root", tmp_path],
        "missing.png": [trained, tmp_path / "missing.png"],
    }.items():
        assert main(["inspect", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
