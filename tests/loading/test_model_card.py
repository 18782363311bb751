from dataclasses import replace

import pytest
import tiny
import yaml
from huggingface_hub import ModelCard

from uniperceiver.loading.model_card import TaskData, write_model_card, write_task_card
from uniperceiver.loading.storage import Reference
from uniperceiver.model import TaskCard

CARDS = (TaskCard("old", "vqa"), TaskCard("words", "caption"), TaskCard("pets", "classification", labels=("a", "b")))
SCORES = {"words": {"CIDEr": 69.512, "BLEU-4": float("nan"), "n": 1000}, "pets": {"top1": 99.0, "n": 50}}


def card(folder, source="pets", run_config="SEED: 3\n", scores=SCORES):
    data = {"words": TaskData("flickr/captions.json", 6000, 1000), "pets": TaskData(source, 450, 50)}
    config = replace(tiny.CONFIG, tasks=CARDS)
    write_model_card(folder, config, parameters=1234567, run_config=run_config, data=data, scores=scores)
    return (folder / "README.md").read_text(encoding="utf-8")


def test_the_hub_client_reads_the_task_and_the_scores(tmp_path):
    front = ModelCard(card(tmp_path)).data
    assert (front.library_name, front.pipeline_tag) == ("uniperceiver", "image-to-text")
    assert [
        (each.task_type, each.dataset_name, each.metric_type, each.metric_value) for each in front.eval_results
    ] == [
        ("image-to-text", "flickr/captions.json", "CIDEr", 69.51),
        ("image-classification", "pets", "top1", 99.0),
    ]


def test_it_gives_the_data_the_config_and_the_scores(tmp_path):
    text = card(tmp_path)
    assert "| words | caption (image) | flickr/captions.json | 6,000 | 1,000 |" in text
    assert "| old | vqa (image) | that of the starting model |" in text
    assert "| pets | top1 99.0, n 50 |" in text and "1,234,567" in text and "```yaml\nSEED: 3\n```" in text
    assert "2 of 4, chosen by the attribute router, in layers 0, 2" in text


def test_a_model_with_no_scores_claims_none(tmp_path):
    text = card(tmp_path, scores={})
    assert "not been scored" in text and not ModelCard(text).data.eval_results


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/home/alice/secret project/pets.csv", ".../pets.csv"),
        ("/home/alice", "..."),
        ("~alice/secret/pets", ".../pets"),
        ("../../alice/secret/pets/", ".../pets"),
        (r"C:\Users\alice\secret\pets.csv", ".../pets.csv"),
        ("/mnt/" + "alice secret " * 20 + "/pets", ".../pets"),
    ],
)
def test_paths_outside_the_project_are_cut(tmp_path, path, shown):
    def config(value):
        task = {"DATA": value, "MEDIA": "photos/small", "LABELS": ["/m/01", "é"]}
        return {"DATA_ROOT": value, "MODEL": {"INIT": {"IMAGE": "facebook/dinov2-small"}}, "TASKS": {"pets": task}}

    text = card(tmp_path, path, yaml.safe_dump(config(path), allow_unicode=True))
    assert "alice" not in text and "secret" not in text and f"| {shown} | 450 |" in text
    assert yaml.safe_load(text.split("```yaml\n")[1].split("```")[0]) == config(shown)


def test_text_stays_text(tmp_path):
    body = ModelCard(card(tmp_path, "<b>a|b\n[c](d)", 'TEMPLATE: "``` {}"\n')).text
    assert r"| \<b\>a\|b \[c\](d) |" in body and "````yaml\nTEMPLATE: '``` {}'\n````" in body


def test_saving_writes_a_card_and_keeps_one_that_is_there(tmp_path):
    model = tiny.model(replace(tiny.CONFIG, tasks=CARDS[1:]))
    model.save_pretrained(tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.pipeline_tag == "image-to-text"
    (tmp_path / "README.md").write_text("mine")
    model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize(("start", "base"), [("google/siglip", "google/siglip"), ("/home/alice/models/siglip", None)])
def test_the_card_of_one_task_names_its_starting_model(tmp_path, start, base):
    reference = Reference(start, base and "c" * 40, "")
    write_task_card(
        tmp_path, replace(CARDS[1], prompt="Say <what> it is."), reference, "peft", [], chat=True, activated=False
    )
    found = ModelCard.load(tmp_path / "README.md")
    assert (found.data.base_model, found.data.library_name) == (base, "peft")
    assert "alice" not in found.content and r"Say \<what\> it is." in found.text


def test_the_card_of_a_chat_model_describes_each_tower_and_ability(tmp_path):
    tasks = (TaskCard("base", "vqa"), TaskCard("base", "classification"), TaskCard("words", "caption"))
    write_model_card(tmp_path, replace(tiny.CHAT, tasks=tasks), parameters=1)
    found = ModelCard.load(tmp_path / "README.md")
    assert found.data.tags == ["uniperceiver", "image-to-text", "image-text-to-text", "image-classification"]
    assert "image: 1 of width 12, with 3 heads; text: 2 of width 16, with 4 heads" in found.text
    assert "2 of 4, of rank 2" in found.text and 'classify("a.jpg", ["cat", "dog"])' in found.text
