"""`export --format gguf`, against the transformers export and, where it is installed, against llama.cpp itself."""

import json
import shlex
import shutil
import subprocess
import time
from base64 import b64encode
from contextlib import chdir

import httpx2
import jinja2
import outside_models
import pytest
import torch
from PIL import Image
from run.test_adapt import adapt
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.testing import assert_close

from uniperceiver import InputError, Predictor, export_task
from uniperceiver.cli import main

gguf = pytest.importorskip("gguf")
PROMPT = 'say "END" {{ now }}'


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """With rows that q8_0 can hold, scaled rotary positions, and the token for a blank line that llama.cpp needs."""
    folder, scaled = tmp_path_factory.mktemp("start"), outside_models.SCALED
    model, processor = outside_models.chat("Idefics3", 3, False, hidden_size=32, head_dim=8, rope_parameters=scaled)
    outside_models.shaken(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    words = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    vocabulary["ĊĊ"] = vocabulary.pop("".join(words["model"]["merges"].pop()))
    words["model"]["merges"].append(["Ċ", "Ċ"])
    words["pre_tokenizer"]["use_regex"] = True
    (folder / "tokenizer.json").write_text(json.dumps(words))
    return folder


@pytest.fixture(scope="module")
def taught(start, data, tmp_path_factory):
    root = tmp_path_factory.mktemp("taught")
    one_expert = "MOE.NUM_EXPERTS 1 MOE.TOP_K 1"  # As adapt/fields has.
    model = adapt("captions", start, data, root, f"TASKS.caption.RESOLUTION 48 SOLVER.MAX_ITER 2 {one_expert}")
    config = json.loads((model / "config.json").read_text())
    next(card for card in config["architecture"]["tasks"] if card["name"] == "caption")["prompt"] = PROMPT
    (model / "config.json").write_text(json.dumps(config))
    assert main(["export", str(model), "--format", "gguf", "--out", str(root / "f16")]) == 0
    return root


def read(file):
    reader = gguf.GGUFReader(file)
    values = {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in reader.tensors}
    return {name: field.contents() for name, field in reader.fields.items()}, values, reader


def test_the_files_hold_the_merged_weights(taught, tmp_path):
    export_task(taught / "model", tmp_path / "plain")
    export_task(taught / "model", tmp_path / "q8_0", format="gguf", int8=True)
    assert {each.name for each in (taught / "f16").iterdir()} == {"model.gguf", "mmproj.gguf", "Modelfile"}
    plain = load_file(tmp_path / "plain/model.safetensors")
    for folder, error in ((taught / "f16", 2e-3), (tmp_path / "q8_0", 2e-2)):
        (_, text, reader), (settings, image, _) = read(folder / "model.gguf"), read(folder / "mmproj.gguf")
        assert len(text) + len(image) == len(plain) + 1 and text["rope_freqs.weight"].max() == pytest.approx(4)
        assert settings["clip.vision.preproc_image_size"] == 48
        assert ("Q8_0" in {each.tensor_type.name for each in reader.tensors}) == (folder.name == "q8_0")
        paired = [8 * head + at + half for head in range(2) for at in range(4) for half in (0, 4)]
        for found, expected in (
            (text["blk.2.attn_k.weight"], plain["model.text_model.layers.2.self_attn.k_proj.weight"][paired]),
            (text["blk.1.ffn_gate.weight"], plain["model.text_model.layers.1.mlp.gate_proj.weight"]),
            (image["v.blk.1.ffn_up.weight"], plain["model.vision_model.encoder.layers.1.mlp.fc1.weight"]),
        ):
            assert_close(found, expected, atol=error, rtol=0)


def test_the_template_spells_a_conversation_as_the_source_does(taught):
    settings, _, _ = read(taught / "f16/model.gguf")
    ours, source = jinja2.Template(settings["tokenizer.chat_template"]), jinja2.Template(outside_models.TEMPLATE)
    turns = [("system", 0, "Be brief."), ("user", 2, "why"), ("assistant", 0, "a wall"), ("user", 1, "")]
    flat = [{"role": role, "content": "<__media__>" * count + text} for role, count, text in turns]
    parts = [
        {"role": role, "content": [{"type": "image"}] * count + [{"type": "text", "text": text or PROMPT}]}
        for role, count, text in turns
    ]
    expected = source.render(messages=parts, add_generation_prompt=True).replace("<image>", "<__media__>")
    assert ours.render(messages=flat, add_generation_prompt=True) == expected
    vocabulary = Tokenizer.from_file(str(taught / "model/tokenizer.json")).get_vocab()
    assert settings["tokenizer.ggml.tokens"][: len(vocabulary)] == sorted(vocabulary, key=vocabulary.get)


def test_a_task_that_llama_cpp_would_show_other_pictures_is_refused_with_its_cure(start, data, tmp_path):
    model = adapt("captions", start, data, tmp_path / "first", "MOE.SEGMENTS text SOLVER.MAX_ITER 1")
    with pytest.raises(InputError, match="one set. It also sees one view") as refusal:
        export_task(model, tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()
    keys = shlex.split(str(refusal.value).partition(str(model))[2].partition("SOLVER.EPOCHS")[0])
    cured = adapt("captions", model, data, tmp_path / "second", f"{' '.join(keys)} SOLVER.MAX_ITER 1")
    assert export_task(cured, tmp_path / "out", format="gguf").task == "caption"
    with pytest.raises(InputError, match="--int8 applies to ONNX and GGUF"):
        export_task(cured, tmp_path / "other", format="peft", int8=True)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH")
def test_llama_cpp_gives_our_probabilities(taught, tmp_path):
    """The picture has the shape of its grid, and is so smooth that any way of resizing gives the same overview."""
    slope = Image.linear_gradient("L")
    colours = [each.resize((48, 48)) for each in (slope, slope.rotate(90), slope.rotate(180))]
    Image.merge("RGB", colours).save(file := tmp_path / "a.png")
    picture = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{b64encode(file.read_bytes()).decode()}"},
    }
    request = {"messages": [{"role": "user", "content": [picture]}], "max_tokens": 1, "logprobs": True}
    request["grammar"] = 'root ::= "a"'  # The likeliest token may be a part of a character, which it cannot send.
    files = ["-m", taught / "f16/model.gguf", "--mmproj", taught / "f16/mmproj.gguf"]
    command = ["timeout", "60", "llama-server", *files, "--host", "./a.sock", *shlex.split("-c 512 -t 1 -fa off")]
    with open(tmp_path / "log", "w") as log, chdir(tmp_path):
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            client = httpx2.Client(transport=httpx2.HTTPTransport(uds="a.sock", retries=5), base_url="http://localhost")
            assert any(client.get("/health").is_success or time.sleep(0.1) for _ in range(100))
            found = client.post("/v1/chat/completions", json=request).json()["choices"][0]["logprobs"]["content"]
        finally:
            server.terminate()
            server.wait()
    mirrored = Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    right, wrong = Predictor.from_pretrained(taught / "model").caption([file, mirrored], max_tokens=1)
    likeliest = pytest.approx(found[0]["top_logprobs"][0]["logprob"], abs=0.01)
    assert right.logprobs[0] == likeliest != wrong.logprobs[0]
