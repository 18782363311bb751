"""Schemas, constrained decoding, confidence and scores."""

import json
import math
import random
from dataclasses import replace

import jsonschema
import pytest
from PIL import Image

from uniperceiver import InputError, Predictor
from uniperceiver.fields.confidence import Extraction, Reading, extraction, fit_calibration, fit_known
from uniperceiver.fields.schema import conform, infer_schema, read_schema
from uniperceiver.fields.scores import field_scores, judge
from uniperceiver.fields.values import leaves, parse
from uniperceiver.generation.reply import Reply
from uniperceiver.inputs.conversation import Conversation
from uniperceiver.model.encoder import evaluating

PICTURES = [Image.new("RGB", size, colour) for size, colour in [((20, 50), "red"), ((9, 9), "blue"), ((30, 9), "gold")]]
SIMPLE = [
    {"type": "string", "maxLength": 6},
    {"type": "string"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": ["number", "null"], "minimum": 0, "maximum": 9},
    {"type": "boolean"},
    {"enum": ["a red", 'a "wall"', 7, None]},
    {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
    {"const": "é/~"},
]


def random_schema(draw, depth=0):
    kind = draw.random() if depth else 0
    if kind < 0.2 and depth < 3:
        keys = draw.sample(["a", "total", "a/b", "größe", "x y", "items", "0"], draw.randint(1, 3))
        properties = {key: random_schema(draw, depth + 1) for key in keys}
        return {"type": "object", "properties": properties, "required": [key for key in keys if draw.random() < 0.8]}
    if kind < 0.4 and depth < 3:
        return {"type": "array", "items": random_schema(draw, depth + 1), "maxItems": 2}
    return draw.choice(SIMPLE)


def inferred(*objects):
    return infer_schema([(f"line {number}", each) for number, each in enumerate(objects, 1)])


@pytest.fixture(scope="module")
def predictor(outside):
    return Predictor.from_pretrained(outside["idefics3"], device="cpu")


def test_every_output_validates_or_says_that_it_was_cut(predictor):
    endings = []
    for seed in range(25):
        schema = random_schema(random.Random(seed))
        for found in predictor.extract(PICTURES[:2], schema, max_tokens=70):
            endings.append(found.finish_reason)
            assert found.confidence.keys() == leaves(found.fields).keys()
            assert all(0 <= each <= 1 for each in found.confidence.values())
            if found.finish_reason == "stop":
                jsonschema.validate(found.fields, schema)
    assert set(endings) == {"stop", "length"} and endings.count("stop") > 25


def test_forcing_tokens_and_batching_change_nothing(predictor):
    schema = {"properties": {"what colour is it": SIMPLE[0], "a red wall": SIMPLE[2], "z": SIMPLE[5]}}
    task = predictor.fields_task(schema | {"required": list(schema["properties"])}, None, max_tokens=80)
    asked, tiles = [Conversation.about(None, task.card.prompt)] * 3, [task.visuals.views(each) for each in PICTURES]
    with evaluating(predictor.model):
        forced = task.replies(predictor.model, tiles, asked)
        task.new_reply = lambda _: Reply(task.card.decoding, forced[0].end, [task.grammar.follower()])
        alone = [task.replies(predictor.model, [each], asked[:1])[0] for each in tiles]
    for a, b in zip(forced, alone, strict=True):
        assert a.tokens == b.tokens and a.logprobs == pytest.approx(b.logprobs, abs=1e-4) and a.finish_reason == "stop"


@pytest.mark.parametrize("rule", [{"not": {"type": "string"}}, {"type": "array", "uniqueItems": True}])
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_keyword(predictor, rule):
    with pytest.raises(InputError, match=list(rule)[-1]):
        predictor.extract(PICTURES[0], {"properties": {"a": rule}})


def test_no_schema_and_no_object(predictor, tmp_path):
    with pytest.raises(InputError, match="--schema"):
        predictor.extract(PICTURES[0])
    (tmp_path / "s.json").write_text('{"total": "string"}', encoding="utf-16")
    with pytest.raises(InputError, match="s.json must describe an object"):
        read_schema(tmp_path / "s.json")


def test_an_inferred_schema_takes_all_its_data():
    objects = [
        {"id": "007", "paid": True, "lines": [{"name": "nut", "count": 2}], "sum": 3},
        {"sum": 2.5, "id": "", "lines": [], "note": {"by": "me"}},
        {"lines": [{"count": 1}]},
    ]
    schema = inferred(*objects)
    assert [each["type"][0] for each in schema["properties"].values()] == [
        "string",
        "boolean",
        "array",
        "number",
        "object",
    ]
    written = [conform(each, schema, schema) for each in objects]
    for each in written:
        jsonschema.validate(each, schema)
    assert json.dumps(written[1]) == '{"id": null, "paid": null, "lines": [], "sum": 2.5, "note": {"by": "me"}}'
    assert written[0]["id"] == "007" and written[2]["lines"] == [{"name": None, "count": 1}]


def test_two_types_and_two_spellings_are_named_with_their_lines():
    with pytest.raises(InputError, match=r"/a/\*/n is a string in line 2 but a number in line 1"):
        inferred({"a": [{"n": 1}]}, {"a": [{"n": "1"}]})
    for other in ("Address", "adress"):
        with pytest.raises(InputError, match=f"'address' in line 1 .* '{other}' in line 3"):
            inferred({"address": "a"}, {"address": "b"}, {other: "c"})
    assert len(inferred({"line_number1": "a"}, {"line_number2": "b"}, {"tax": 1, "Tax": 2})["properties"]) == 4


def test_cells_take_the_types_of_a_given_schema():
    number = {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}
    schema = {"$defs": {"n": {"type": "number"}}, "properties": {"n": number, "s": {"type": "string"}, "b": SIMPLE[4]}}
    assert conform({"b": "TRUE", "s": "007", "n": "1.50"}, schema, schema) == {"n": 1.5, "s": "007", "b": True}


def test_unions_whole_floats_and_optional_keys_as_pydantic_and_pandas_write_them():
    card, cash = ({"properties": {key: {"type": ["integer", "null"]}}} for key in ("last4", "change"))
    schema = read_schema({"properties": {"paid": {"anyOf": [card, cash]}, "note": {"type": ["string", "null"]}}})
    assert json.dumps(conform({"paid": {"change": 3.0}}, schema, schema)) == '{"paid": {"change": 3}, "note": null}'
    assert len(inferred(*[{"cgst_amount": 1}, {"igst_amount": 2}] * 5)["properties"]) == 2


@pytest.mark.parametrize("rule", [{"properties": ["x"]}, {"type": "array", "items": {}, "maxItems": "3"}])
def test_a_malformed_schema_is_an_input_error(predictor, rule):
    with pytest.raises(InputError, match=list(rule)[-1]):
        predictor.extract(PICTURES[0], {"properties": {"a": rule}})


def test_a_document_that_is_too_long_stops_no_other(predictor, tmp_path):
    page, path = Image.new("RGB", (9, 9)), tmp_path / "long.tiff"
    page.save(path, save_all=True, append_images=[page] * 99)
    with pytest.raises(InputError, match="long.tiff: A prompt has") as error:
        predictor.extract([PICTURES[1], path], {"properties": {"a": SIMPLE[4]}})
    assert error.value.results[0].finish_reason == "stop"


def test_every_prefix_of_a_text_gives_only_whole_values():
    whole = {"a": 'x ": [\\"é', "b": [12, {"c/d": None}, []], "e": {}, "f": -1.5e-3}
    text = json.dumps(whole, ensure_ascii=False).encode()
    fields, spans = parse(text)
    assert fields == whole and [text[x.start : x.stop] for x in spans[1:]] == [
        b"12,",
        b"null",
        b"[]",
        b"{}",
        b"-0.0015}",
    ]
    for length in range(len(text)):
        assert all(leaves(whole)[at] == value for at, value in leaves(parse(text[:length])[0]).items())


def test_scores():
    found = [
        Extraction({"a": "Big  SHOP", "n": 2.0, "l": ["x"]}, {"/a": 0.95, "/n": 0.95, "/l/0": 0.95}, "stop"),
        Extraction({"a": None, "n": 1, "l": []}, {"/a": 0.55, "/n": 0.55, "/l": 0.5}, "stop"),
    ]
    truths = [{"a": "bigshop", "n": 2, "l": ["x"]}, {"a": None, "n": True, "l": ["y"]}]
    scores = field_scores([judge(*each) for each in zip(found, truths, strict=True)])
    expected = {"accuracy": 400 / 6, "exact": 50, "accuracy/a": 100, "accuracy/n": 50, "accuracy/l/*": 50}
    assert scores == pytest.approx(expected | {"surest_half": 100, "calibration_error": 100 * (0.15 + 0.1) / 6})


def test_calibration_corrects_an_overconfident_model():
    def documents(seed):
        draw = random.Random(seed)
        for odds in (draw.uniform(-2, 8) for _ in range(1500)):
            is_right = draw.random() < 1 / (1 + math.exp(1 - odds / 2))
            yield Reading({"a": "x"}, {"/a": -math.log1p(math.exp(-odds))}, "stop"), {"a": "x" if is_right else "y"}

    def error(calibration):
        return field_scores([judge(extraction(x, calibration), truth) for x, truth in documents(1)])[
            "calibration_error"
        ]

    fitted = fit_calibration(*zip(*documents(0), strict=True))
    assert error(fitted) < 3 < 10 < error(replace(fitted, terms=("log-odds",), weights=(1.0,)))


def test_only_fields_that_gain_are_replaced_by_known_values():
    taught = [{"shop": "Corner Bakery", "date": "01/02/2020"}, {"shop": "Iron Works", "date": "03/02/2020"}]
    read = [("Corner Bakry", "01/03/2020"), ("Iron Worcs", "04/02/2020"), ("New Place", "03/02/2021")]
    readings = [Reading({"shop": shop, "date": date}, {"/shop": -1, "/date": -1}, "stop") for shop, date in read]
    truths = [
        {"shop": x, "date": date}
        for x, (_, date) in zip(["Corner Bakery", "Iron Works", "New Place"], read, strict=True)
    ]
    known = fit_known(readings, truths, taught)
    assert [each.name for each in known] == ["shop"]
    assert [extraction(each, fit_calibration(readings, truths, known), known).fields for each in readings] == truths
