"""Published configs, shrunk by overrides, on real data in the published layouts."""

import json
import pickle
import shutil

import pytest
import torch

from uniperceiver import InputError, Predictor, UniPerceiver
from uniperceiver.config import load_config, train
from uniperceiver.families.original.preprocessing import original_tokenizer
from uniperceiver.families.original.weights import read_original_weights

BASE = "reference/published_configs/BERT_L12_H768_experiments"
# The size of the reference checkpoints.
SHRUNK = """
MODEL.BERT.HIDDEN_SIZE 32  MODEL.BERT.INTERMEDIATE_SIZE 128  MODEL.BERT.NUM_ATTENTION_HEADS 4
MODEL.BERT.NUM_HIDDEN_LAYERS 4  MODEL.IMG_INPUT_SIZE 32  MODEL.PATCH_SIZE 8  DATALOADER.TRAIN_BATCH_SIZE 4
SOLVER.MAX_ITER 2  LR_SCHEDULER.WARMUP 1  SOLVER.AMP_FP16 False  MODEL.DEVICE cpu
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_PATH", str(tmp_path))
    return tmp_path / "open_source_dataset"


@pytest.fixture
def run(shared, tmp_path):
    def run(file, case, overrides="", eval_only=False):
        weights = ["MODEL.WEIGHTS", shared / "reference" / case / "checkpoint.pth"] if case else []
        paths = ["TOKENIZER.BPE", shared / "data/clip_bpe", "OUTPUT_DIR", tmp_path / "run", *weights]
        config = load_config(shared / BASE / file, [*SHRUNK.split(), *map(str, paths), *overrides.split()])
        (scores,) = train(config, eval_only=eval_only).values()
        return scores

    return run


def put(path, content):
    """Write text or bytes, or copy a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    else:
        shutil.copyfile(content, path)


def target_set(shared, names):
    tokenizer = original_tokenizer(shared / "data/clip_bpe")
    return pickle.dumps({"data": [torch.tensor([*tokenizer.encode(x), 49407]) for x in names], "modality": "text"})


@pytest.fixture
def coco(shared, root):
    for part, folder, rows in [
        ("train113k", "train2017", slice(12)),
        ("val5k", "val2017", slice(3)),
        ("test5k", "val2017", slice(3, 9)),
    ]:
        source = json.loads((shared / f"data/coco_sample/annotations/captions_{folder}.json").read_text())
        images = [{"id": x["id"], "file_path": folder, "file_name": x["file_name"]} for x in source["images"][rows]]
        notes = [note for note in source["annotations"] if note["image_id"] in {image["id"] for image in images}]
        content = json.dumps({"images": images, "annotations": notes})
        put(root / f"mscoco_dataset/new_annotations/captions_{part}.json", content)
        for name in (f"{folder}/{image['file_name']}" for image in images):
            put(root / "mscoco_dataset/coco_origin" / name, shared / "data/coco_sample" / name)


@pytest.fixture
def imagenet(shared, root):
    for part, count in [("train", 3), ("val", 2)]:
        lines = []
        for label, folder in enumerate(sorted((shared / "data/imagenette" / part).iterdir())[:3]):
            for file in sorted(folder.iterdir())[:count]:
                put(root / "imagenet" / part / folder.name / file.name, file)
                lines.append(f"{folder.name}/{file.name} {label}\n")
        put(root / f"imagenet/meta/{part}.txt", "".join(lines))


def test_caption_fine_tuning(run, coco, tmp_path):
    scores = run("moe_finetuning/mscoco_caption_finetuning.yaml", "moe", "SOLVER.WRITE_PERIOD 1")
    assert scores["n"] == 6 and "CIDEr" in scores
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) >= 2


def test_zero_shot_retrieval(run, coco, root):
    (root / "mscoco_dataset/new_annotations/captions_train113k.json").unlink()
    scores = run("zeroshot_config/mscoco_retrieval.yaml", "dense", eval_only=True)
    assert (scores["n"], scores["t2i_R@10"]) == (6, 100)


def test_prompt_tuning_on_imagenet(shared, run, root, imagenet, tmp_path):
    put(root / "imagenet_class_name_CLIP_with_endoftext.pkl", target_set(shared, ["tench", "crane", "crane", "kite"]))
    overrides = "MODEL.FC_PROMPT_OUT 4 DATALOADER.DATA_PERCENTAGE 1.0"
    assert run("moe_prompt_tuning/in1k_prompt_tuning_0.01data_lr1e-4.yaml", "moe_ds", overrides)["n"] == 6
    model = UniPerceiver.from_pretrained(tmp_path / "run/model")
    (card,) = model.config.tasks
    assert card.labels == ("tench", "crane", "crane (2)", "kite") and card.label_texts[2] == "crane"
    before = read_original_weights(shared / "reference/moe_ds/checkpoint.pth", model.config, allow_new=True)
    changed = {name for name, value in before.items() if not value.equal(model.get_parameter(name))}
    assert changed and all("norm" in name and "gates" not in name for name in changed)
    assert model.fc_prompt.weight.any()


def test_a_text_file_replaces_the_target_set(shared, run, root, imagenet):
    file, overrides = "zeroshot_config/in1k_training.yaml", f"TASKS.imagenet.LABEL_SET {root / 'names.txt'}"
    with pytest.raises(InputError, match="LABEL_SET.*text file"):
        run(file, "dense", eval_only=True)
    put(root / "names.txt", "tench\nspringer\n")
    with pytest.raises(InputError, match=r"val.txt, line 5.*none of the 2 classes"):
        run(file, "dense", overrides, eval_only=True)
    put(root / "names.txt", "tench\nspringer\ncassette player\n")
    assert run(file, "dense", overrides, eval_only=True)["n"] == 6


def test_kinetics(shared, run, root, tmp_path):
    folders, database = sorted((shared / "data/weizmann/videos").iterdir())[:2], {}
    for label, folder in zip(["b move", "a move"], folders, strict=True):
        for subset, file in zip(["training", "validation"], sorted(folder.iterdir()), strict=False):
            put(root / "K400_official" / subset / label / file.name, file)
            database[file.name] = {"subset": subset, "annotations": {"label": label}}
    put(root / "K400_official/annotation.json", json.dumps({"database": database}))
    put(root / "K400_official/category_mapping.txt", "a_move\t1\nb_move\t0\n")
    put(root / "k400_class_name_CLIP_with_endoftext.pkl", target_set(shared, ["bending", "jumping"]))
    assert run("zeroshot_config/k400_eval.yaml", "dense", "DATALOADER.FRAMES_PER_CLIP 2")["n"] == 2
    assert Predictor.from_pretrained(tmp_path / "run").model.config.tasks[0].labels == ("bending", "jumping")


def test_flickr30k_from_scratch(shared, run, root):
    files = sorted((shared / "data/coco_sample/val2017").iterdir())
    for part, some in [("train", files[:4]), ("val_set0", files[4:6]), ("test_set0", files[6:9])]:
        rows = [{"id": at, "img_path": x.name, "sentences": [f"photo {at}", "a thing"]} for at, x in enumerate(some)]
        put(root / f"flickr30k/all_data_final_{part}_2014.jsonline", "\n".join(map(json.dumps, rows)))
        for file in some:
            put(root / "flickr30k_images/flickr30k_images/flickr30k_images" / file.name, file)
    assert run("moe_finetuning/flickr30k_retrieval_finetuning.yaml", None)["n"] == 3


def test_msvd(shared, run, root):
    files = sorted((shared / "data/msvd/videos").glob("*.avi"))[:2]
    for file in files:
        put(root / "msvd_dataset/YouTubeClips" / file.name, file)
    content = {
        "images": [{"id": at, "file_name": file.stem} for at, file in enumerate(files)],
        "annotations": [{"id": at, "image_id": at, "caption": "a man is cooking"} for at in range(2)],
    }
    put(root / "msvd_dataset/new_annotations/caption_msvd_test_cocostyle.json", json.dumps(content))
    assert run("zeroshot_config/msvd_caption.yaml", "dense", eval_only=True)["n"] == 2


@pytest.mark.parametrize("name", ["SST-2", "MRPC", "RTE"])
def test_glue(shared, run, root, name):
    for part in ("train", "dev"):
        lines = (shared / f"data/glue/{name}/{part}.tsv").read_text(encoding="utf-8-sig").splitlines()
        put(root / f"bert_pretrain_data/glue_data/{name}/processed/{part}.tsv", "\n".join(lines[1:11]))
    file = "moe_finetuning/GLUE_finetuning_experiments/GLUE_SST2_mlm_finetune.yaml"
    assert run(file, "moe", f"DATASETS.DATASET_NAME {name}")["n"] == 10
