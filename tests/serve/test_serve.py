"""The API, through the real `openai` client, against what the commands give."""

import io
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from PIL import Image
from run.test_chat_runs import run, write_rows

from uniperceiver import Predictor
from uniperceiver.cli import main
from uniperceiver.fields.confidence import KnownField, KnownValues
from uniperceiver.generation.grammar import Follower
from uniperceiver.generation.loop import Decoder
from uniperceiver.model.cards import Calibration
from uniperceiver.tasks.frozen import Frozen

for module in ("fastapi", "prometheus_client", "openai"):
    pytest.importorskip(module, reason="needs the serve and dev extras")
import httpx2  # noqa: E402
import openai  # noqa: E402
import pydantic  # noqa: E402
from serving import about, client_for, data_address, serving, wait_until  # noqa: E402

TASKS = ("caption", "vqa", "fields")
SCHEMA = {"type": "object", "properties": {"tidy": {"type": "boolean"}}, "required": ["tidy"]}
ENDLESS = {"model": "base", "messages": [{"role": "user", "content": "a wall"}], "temperature": 2, "seed": 0}


@pytest.fixture(scope="module")
def taught(outside, tmp_path_factory):
    """A chat model with three tasks, one of which has experts for the text alone, and six pictures."""
    root, model = tmp_path_factory.mktemp("served"), outside["idefics3"]
    rows = {
        "captions": [{"image": f"{at}.png", "caption": f"a wall {at}"} for at in range(4)],
        "answers": [{"image": f"{at}.png", "question": "what", "answer": "red"} for at in range(4)],
        "fields": [{"image": f"{at}.png", "fields": {"shop": "red", "open": at > 1}} for at in range(4)],
    }
    for (recipe, own), task in zip(rows.items(), TASKS, strict=True):
        keys = "SOLVER.MAX_ITER 2 SOLVER.BASE_LR 0.05 SOLVER.EVAL_PERIOD 0 DATALOADER.CACHE_IMAGES false"
        keys += f" TASKS.{task}.VAL_FRACTION 0 TASKS.{task}.DECODE.MAX_TOKENS {24 if task == 'fields' else 8}"
        run(recipe, model, write_rows(root / "data", own), root / recipe, keys)
        model = root / recipe / "model"
    return model, [root / f"data/{at}.png" for at in range(6)]


@pytest.fixture(scope="module")
def predictor(taught):
    return Predictor.from_pretrained(taught[0], device="cpu")


@pytest.fixture(scope="module")
def client(taught):
    with serving(Predictor.from_pretrained(taught[0], device="cpu"), body=1, pixels=1, pages=3) as client:
        yield client


@pytest.fixture(scope="module")
def expected(taught, predictor):
    """By task and picture, what the commands give for that picture alone."""
    ways = {
        "caption": lambda file: predictor.caption(file, task="caption"),
        "vqa": lambda file: predictor.answer(file, "what", task="vqa"),
        "fields": predictor.extract,
    }
    return {(task, file): way(file)[0] for task, way in ways.items() for file in taught[1]}


def ask(client, stream, **request):
    """The text, the finish reason and the usage, and the last object that has a choice."""
    if not stream:
        whole = client.chat.completions.create(**request)
        type(whole).model_validate(whole.to_dict())  # The client itself checks no types.
        return whole.choices[0].message.content, whole.choices[0].finish_reason, whole.usage, whole
    *chunks, counts = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert not counts.choices and [each.choices[0].finish_reason for each in chunks[:-1]] == [None] * len(chunks[1:])
    type(counts).model_validate(chunks[-1].to_dict())
    text = "".join(each.choices[0].delta.content for each in chunks)
    return text, chunks[-1].choices[0].finish_reason, counts.usage, chunks[-1]


def check(client, expected, task, file, stream):
    text, reason, usage, last = ask(client, stream, model=task, messages=about(file, "what" * (task == "vqa")))
    wanted = expected[task, file]
    assert reason == wanted.finish_reason and last.familiar is wanted.familiar
    if task == "fields":
        assert last.confidence == pytest.approx(wanted.confidence, abs=1e-3)
        assert text.startswith('{"shop": ') and (reason == "length" or json.loads(text) == wanted.fields)
    else:
        assert text == wanted and usage.completion_tokens == len(wanted.logprobs)


def plain(client, method, path, **options):
    key = {"Authorization": f"Bearer {client.api_key}"} | options.pop("headers", {})
    return httpx2.request(
        method, str(client.base_url).removesuffix("/v1/") + path, headers=key, trust_env=False, **options
    )


def metric(client, name):
    return float(re.search(rf"^{re.escape(name)} (.*)", plain(client, "GET", "/metrics").text, re.M)[1])


@contextmanager
def held_steps(monkeypatch):
    """Each step of the engine waits for a permit. Yields what gives permits, and the number of replies in each step."""
    permits, batches, step = threading.Semaphore(0), [], Decoder.step

    def held(decoder):
        batches.append(len(decoder.replies))
        assert permits.acquire(timeout=30)
        return step(decoder)

    with monkeypatch.context() as patched:
        patched.setattr(Decoder, "step", held)
        try:
            yield permits, batches
        finally:
            permits.release(10_000)


@pytest.mark.parametrize("stream", [False, True])
def test_each_task_gives_what_its_command_does_alone_and_in_a_crowd(client, expected, stream):
    assert len({str(each) for each in expected.values()}) > 6
    for task, file in list(expected)[::6]:
        check(client, expected, task, file, stream)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda pair: check(client, expected, *pair, stream), sorted(expected, key=lambda x: x[1])))


def test_the_base_model_captions_chats_and_extracts(client, predictor, taught):
    first, second = taught[1][:2]
    assert {each.id for each in client.models.list()} == {"base", *TASKS}
    found = ask(client, False, model="base", messages=about(first), max_completion_tokens=5)[0]
    assert found == predictor.caption(first, max_tokens=5, task="base")[0]
    reply = client.chat.completions.create(model="base", messages=about(first, "what"), max_tokens=3).choices[0].message
    turns = [*about(first, "what"), reply.model_dump(), *about(second, "and this")]
    found = ask(client, True, model="base", messages=[{"role": "developer", "content": "Hi."}, *turns], max_tokens=6)[0]
    assert found == predictor.chat([{"role": "system", "content": "Hi."}, *turns], max_tokens=6, task="base")
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA, "strict": True}}
    text, _, _, whole = ask(client, False, model="base", messages=about(first), response_format=wanted)
    (own,) = predictor.extract(first, SCHEMA, task="base")
    assert json.loads(text) == own.fields and whole.confidence == pytest.approx(own.confidence, abs=1e-4)
    tidy = pydantic.create_model("Room", tidy=bool)
    with client.chat.completions.stream(model="base", messages=about(first), response_format=tidy) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, tidy)
    asked = {"model": "base", "messages": about(first, "JSON"), "max_tokens": 4}
    assert ask(client, False, **asked, response_format={"type": "json_object"})[0].startswith("{")


def test_a_picture_that_was_seen_lately_is_not_encoded_again(taught, monkeypatch):
    encoded, encode, (first, second) = [], Frozen._through_tower, taught[1][:2]
    monkeypatch.setattr(Frozen, "_through_tower", lambda own, some, *x: encoded.extend(some) or encode(own, some, *x))
    dialogue = [*about(first, "what"), {"role": "assistant", "content": "red"}, *about(second, "and this")]
    with serving(Predictor.from_pretrained(taught[0], device="cpu", dtype="float32")) as client:
        for task, messages in (("caption", about(first)), ("fields", about(first)), ("vqa", dialogue)):
            ask(client, False, model=task, messages=messages, max_tokens=2, extra_body={"resolution": 48})
    assert len(encoded) == 2


def test_known_values_reach_the_text_streamed_or_not(taught, monkeypatch):
    predictor, file = Predictor.from_pretrained(taught[0], device="cpu"), taught[1][0]
    short = {"type": "object", "properties": {"shop": {"enum": ["red", "rod"]}}, "required": ["shop"]}
    known = KnownValues("fields", (), (KnownField("shop", ("reod",), 0.1),), Calibration())
    monkeypatch.setattr("uniperceiver.inference.loaded.read_known", lambda *_: {"fields": known})
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": short}}
    with serving(predictor) as client:
        texts = [ask(client, x, model="fields", messages=about(file), response_format=wanted)[0] for x in (False, True)]
    assert (
        [json.loads(each) for each in texts] == [predictor.extract(file, short)[0].fields] * 2 == [{"shop": "reod"}] * 2
    )


def test_logprobs_seeds_and_stops(client, predictor, taught):
    file = taught[1][0]
    asked = {"model": "base", "messages": about(file, "what"), "max_tokens": 30}
    sampled = asked | {"temperature": 1.5, "top_p": 0.9, "seed": 7}
    options = {"max_tokens": 30, "task": "base"}
    own = predictor.answer(file, "what", temperature=1.5, top_p=0.9, generator=torch.manual_seed(7), **options)[0]
    assert ask(client, False, **sampled)[0] == ask(client, True, **sampled)[0] == own
    assert own != ask(client, False, **sampled | {"seed": 8})[0]
    assert ask(client, False, **asked, top_p=1)[0] == predictor.answer(file, "what", **options)[0]
    fields = {"model": "fields", "messages": about(file), "temperature": 2}
    first, again, other = (ask(client, False, **fields, seed=seed)[0] for seed in (1, 1, 2))
    assert first == again != other
    stop = re.search("[ -~]+", own[4:])[0]
    (cut, reason, usage, _), streamed = (ask(client, x, **sampled, stop=["never", stop]) for x in (False, True))
    assert (cut, reason, usage) == streamed[:3] and (cut, reason) == (own.partition(stop)[0], "stop")
    assert usage.completion_tokens < len(own.logprobs)

    asked |= {"logprobs": True, "top_logprobs": 3, "temperature": 0, "top_p": 1, "n": 1, "presence_penalty": 0}
    entries = client.chat.completions.create(**asked).choices[0].logprobs.content
    own = predictor.answer(file, "what", **options)[0]
    assert [each.logprob for each in entries] == pytest.approx(
        own.logprobs[: len(own.logprobs) - (own.finish_reason == "stop")], abs=1e-4
    )
    assert all(x.top_logprobs[0].logprob == pytest.approx(x.logprob) and len(x.top_logprobs) == 3 for x in entries)
    chunks = client.chat.completions.create(**asked, stream=True)
    assert [x.token for chunk in chunks for x in chunk.choices[0].logprobs.content] == [x.token for x in entries]


def encoded(format, size, pages=1):
    image, file = Image.new("1", size), io.BytesIO()
    image.save(file, format, **({"save_all": True, "append_images": [image] * (pages - 1)} if pages > 1 else {}))
    return file.getvalue()


def bad_requests(file):
    """Each with its status, and a part of its message."""
    unenforceable = {"name": "a", "schema": {"properties": {"a": {"type": "string", "pattern": "("}}}}
    return [
        ({"model": "captoin"}, 404, "Did you mean caption"),
        ({"tools": [{"type": "function"}]}, 400, "tools: This server does not support"),
        ({"n": 2}, 400, "n: "),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"model": "fields", "stop": "}"}, 400, "takes no stop"),
        ({"response_format": {"type": "json_schema", "json_schema": unenforceable}}, 400, "cannot be enforced"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, 400, "must end with a message from the user"),
        ({"messages": about(str(file))}, 400, "opens no address and no path"),
        ({"messages": about(file.as_uri())}, 400, "opens no address and no path"),
        ({"messages": about("data:image/png;base64,a")}, 400, "not valid base64"),
        ({"messages": about(str(file).encode())}, 400, "is damaged, or is none of"),
        ({"messages": about(file.read_bytes()[:200])}, 400, "damaged or cut off"),
        ({"messages": about(encoded("PNG", (1001, 1000)))}, 413, "over 1 megapixels"),
        ({"messages": about(encoded("TIFF", (8, 8), 4))}, 413, "3 pictures or pages"),
        ({"messages": about(file, "why " * 600)}, 413, "600 tokens"),
        ({"messages": about(file, "a" * 250_001)}, 413, "250,001 characters"),
        ({"extra_body": {"a": [[]] * 130_000}}, 413, "commas and brackets"),
        ({"messages": about(encoded("TIFF", (8, 8), 3)), "extra_body": {"resolution": 192}}, 413, "600 tokens"),
    ]


def refuse(client, file, changes, status, words, stream=False):
    with pytest.raises(openai.APIStatusError) as refusal:
        client.chat.completions.create(**{"model": "caption", "messages": about(file)} | changes, stream=stream)
    assert refusal.value.status_code == status and words in refusal.value.body["message"], refusal.value.body
    assert refusal.value.type == "invalid_request_error"


def test_bad_requests_are_refused_by_name(client, taught):
    for number, bad in enumerate(bad_requests(taught[1][0])):
        refuse(client, taught[1][0], *bad, stream=number % 2 == 0)
    path = "/v1/chat/completions"
    assert plain(client, "POST", path, content=b"{", headers={"Content-Type": "application/json"}).status_code == 400
    assert (
        plain(client, "POST", path, content=json.dumps(ENDLESS), headers={"Content-Type": "text/plain"}).status_code
        == 400
    )
    assert plain(client, "POST", path, content=b" " * (2**20 + 1)).status_code == 413
    assert plain(client, "POST", path, content=iter([b"{}"])).status_code == 411
    assert plain(client, "GET", "/v1/files").json()["error"]["message"] == "Not Found"


def test_only_those_with_the_key_and_no_other_site_get_in(predictor, capsys):
    with serving(predictor, "secret") as client:
        assert client.models.retrieve("vqa").id == "vqa"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="secreT").models.list()
        statuses = [plain(client, "GET", x, headers={"Authorization": ""}).status_code for x in ("/health", "/metrics")]
        assert statuses == [200, 401]
        for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "null"}):
            assert plain(client, "GET", "/v1/models", headers=headers).status_code == 403
        page = plain(client, "GET", "/docs").text
        assert "max_completion_tokens" in page and "/v1/classify" in page and not re.search("//|<script", page)
    assert main(["serve", "nowhere", "--host", "0.0.0.0"]) == 1 and "needs a key" in capsys.readouterr().err


def test_tasks_share_a_batch_and_a_client_that_hangs_up_frees_its_place(taught, monkeypatch):
    predictor = Predictor.from_pretrained(taught[0], device="cpu", dtype="float32")
    with serving(predictor, requests=2) as client, held_steps(monkeypatch) as (permits, batches):
        first = client.chat.completions.create(**ENDLESS, stream=True)
        with ThreadPoolExecutor() as pool:
            second = pool.submit(ask, client, False, model="fields", messages=about(taught[1][0]))
            wait_until(lambda: metric(client, "uniperceiver_requests_accepted") == 2)
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(**ENDLESS)
            wait_until(lambda: 2 in batches or permits.release())
            first.close()
            wait_until(lambda: metric(client, "uniperceiver_requests_accepted") == 1)
            with pytest.raises(openai.APITimeoutError):
                client.with_options(timeout=0.2).chat.completions.create(**ENDLESS)
            wait_until(lambda: metric(client, "uniperceiver_requests_accepted") == 1)
            before = len(batches)
            permits.release(1000)
            assert second.result()[0].startswith("{")
        wait_until(lambda: metric(client, "uniperceiver_replies_running") == 0)
        assert set(batches[before + 1 :]) == {1} and len(batches) - before < 24


def test_a_reply_that_fails_spoils_no_other_and_logs_no_text(client, expected, taught, monkeypatch, caplog, capsys):
    def failing(_, written, logits):
        if len(written[0]) > 9:
            raise RuntimeError("laitnedifnoc"[::-1])  # The log shows this line.
        return logits

    monkeypatch.setattr(Follower, "__call__", failing)
    with ThreadPoolExecutor(8) as pool:
        spoiled = [pool.submit(ask, client, x, model="fields", messages=about(taught[1][0])) for x in (False, True)]
        list(pool.map(lambda file: check(client, expected, "vqa", file, True), taught[1]))
    assert all(isinstance(x.exception(), openai.APIError) and "RuntimeError" in str(x.exception()) for x in spoiled)
    assert "RuntimeError" in caplog.text and "confidential" not in caplog.text + capsys.readouterr().err


def test_a_contrastive_model_embeds_and_classifies(outside, taught):
    predictor, files = Predictor.from_pretrained(outside["siglip"], device="cpu"), taught[1][:2]
    with serving(predictor) as client:
        found = client.embeddings.create(model="base", input=["a wall", data_address(files[0]), "data: red"]).data
        texts, pictures = predictor.embed(texts=["a wall", "data: red"]), predictor.embed(files[0])
        torch.testing.assert_close(
            torch.tensor([x.embedding for x in found]), torch.cat([texts[:1], pictures, texts[1:]])
        )
        assert client.embeddings.create(model="base", input="a wall", encoding_format="float").data[
            0
        ].embedding == pytest.approx(found[0].embedding, abs=1e-5)
        body = {"model": "base", "input": [data_address(each) for each in files], "labels": ["red", "a wall"]}
        rows = plain(client, "POST", "/v1/classify", json=body).json()["data"]
        assert [row["scores"] for row in rows] == predictor.classify(files, body["labels"])
        assert plain(client, "POST", "/v1/classify", json=body | {"input": str(files[0])}).status_code == 400
        with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
            client.chat.completions.create(model="base", messages=about(files[0]))


@pytest.mark.slow
def test_a_model_with_no_chat_template_serves_its_tasks(trained, data):
    predictor, file = Predictor.from_pretrained(trained, device="cpu"), data / "classes/green/7.png"
    with serving(predictor) as client:
        assert ask(client, True, model="caption", messages=about(file))[0] == predictor.caption(file)[0]
        assert ask(client, True, model="vqa", messages=about(file, "what colour is it?"))[0] == "green"
        assert ask(client, False, model="classification", messages=about(file))[0] == "green"
        body = {"model": "text_classification", "input": ["a u was fun", "a u was dull"]}
        rows = plain(client, "POST", "/v1/classify", json=body).json()["data"]
        assert [row["scores"] for row in rows] == predictor.classify_text(body["input"])
        refuse(client, file, {"messages": about(file, "what")}, 400, "never seen a prompt")
        refuse(client, file, {"messages": about(data / "red_test.mp4")}, 400, "is none of")
        refuse(client, file, {"model": "classification", "logprobs": True}, 400, "logprobs has no effect")


@contextmanager
def command(model):
    arguments = [sys.executable, "-m", "uniperceiver", "serve", str(model), "--port", "0", "--device", "cpu"]
    limits = ["--max-pixels", "1", "--max-pages", "3"]
    environment = os.environ | {"UNIPERCEIVER_API_KEY": "secret"}
    with subprocess.Popen([*arguments, *limits], stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = next(found[1] for line in process.stderr if (found := re.search(r"(http://\S+)/v1", line)))
            yield process, client_for(address, "secret")
        finally:
            process.kill()


@pytest.mark.slow
def test_500_requests_lose_nothing_and_sigterm_finishes_what_was_accepted(taught, expected):
    pairs, bad = list(expected), bad_requests(taught[1][0])

    def one(number):
        draw = random.Random(number)
        if number % 10 == 0:
            refuse(client, taught[1][0], *draw.choice(bad))
        elif number % 10 == 1:
            client.chat.completions.create(**ENDLESS, stream=True).close()
        else:
            check(client, expected, *draw.choice(pairs), draw.random() < 0.5)

    with command(taught[0]) as (process, client), ThreadPoolExecutor(16) as pool:
        sizes = []
        for start in range(0, 500, 100):
            list(pool.map(one, range(start, start + 100)))
            wait_until(lambda: metric(client, "uniperceiver_replies_running") == 0)
            sizes.append(metric(client, "process_resident_memory_bytes") / 1e6)
        print("MB after each hundred:", sizes)
        assert sizes[-1] - sizes[1] < 20 and metric(client, "uniperceiver_requests_accepted") == 0
        whole = ask(client, False, **ENDLESS, max_tokens=100)[0]
        streams = [client.chat.completions.create(**ENDLESS, max_tokens=100, stream=True) for _ in range(3)]
        process.send_signal(signal.SIGTERM)
        assert ["".join(x.choices[0].delta.content for x in each) for each in streams] == [whole] * 3
        assert process.wait(30) == 0 and process.stderr.read() == ""
