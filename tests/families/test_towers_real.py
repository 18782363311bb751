"""Towers against the published models, which are downloaded. With -s, the largest differences are printed."""

import pytest
import torch
import transformers as hf
from PIL import Image
from tiny import hidden_states

from uniperceiver.checkpoint.towers import from_towers
from uniperceiver.model import captions
from uniperceiver.segments import Route, Segment

pytestmark = pytest.mark.slow

IMAGE = Route.of("retrieval", "image", reads=("image",))
TEXT = Route.of("retrieval", "text", reads=("image",), target=True)
TEXTS = ["A brown dog runs through the grass.", "Two children, laughing!"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def photos(shared):
    return [Image.open(path).convert("RGB") for path in sorted(shared.glob("data/coco_sample/val2017/*.jpg"))[:4]]


def close(what, ours, theirs, tolerance=1e-4):
    print(f"{what}: {(ours - theirs).abs().max():.1e} on values up to {theirs.abs().max():.0f}")
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def states(model, segment):
    return model.encoder.head(segment.modality).norm(hidden_states(model, [segment])[-1])


def prepared(name, processor, photos, **sizes):
    """Our pixels, once they are shown to be the source's."""
    ours = processor(images=photos)["pixel_values"]
    theirs = hf.AutoImageProcessor.from_pretrained(name, backend="pil", **sizes)(photos, return_tensors="pt")
    close(f"{name} pixels", ours, theirs.pixel_values)
    return ours


def test_vit_and_gpt2_in_one_model(photos):
    vit, gpt2 = "google/vit-base-patch16-224", "openai-community/gpt2"
    model, processor = from_towers(image=vit, text=gpt2)
    image = Segment(prepared(vit, processor, photos), IMAGE)
    hidden = hf.ViTModel.from_pretrained(vit, add_pooling_layer=False)(image.data).last_hidden_state
    close("ViT states", states(model, image), hidden)
    close("ViT pooled", model.encode([image], project=False), hidden[:, 0])

    source, given = hf.GPT2LMHeadModel.from_pretrained(gpt2), processor(text=TEXTS)
    tokens, real = given["input_ids"], given["attention_mask"].bool()
    assert tokens[0].tolist() == [*hf.AutoTokenizer.from_pretrained(gpt2)(TEXTS[0]).input_ids, 50256]
    text, hidden = Segment(tokens, TEXT, real=real), source.transformer(tokens).last_hidden_state
    close("GPT-2 states", states(model, text)[real], hidden[real])
    close("GPT-2 pooled", model.encode([text], project=False), hidden[[0, 1], real.sum(dim=1) - 1])
    words, _ = captions.teacher_forced(model.config, "caption", [[tokens[0].tolist()]])
    logits = source(tokens[:1].roll(1, dims=1)).logits[0]
    # They reach 160, where fp32 has steps of 1.5e-5.
    close("GPT-2 logits", model.word_logits(words, model.config.card("caption")), logits, tolerance=3e-4)


@pytest.mark.parametrize("size", [None, 112])
def test_dinov2_with_a_word_table(photos, size):
    dinov2, minilm = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
    model, processor = from_towers(image=dinov2, text=minilm, image_size=size)
    sizes = {"size": {"shortest_edge": 128}, "crop_size": 112} if size else {}
    # An odd margin has no middle. transformers rounds it down, and torchvision and we round it to even.
    short = 128 if size else 256
    photos = [photo for photo in photos if max(photo.size) * short // min(photo.size) % 4 != 3]
    image = Segment(prepared(dinov2, processor, photos, **sizes), IMAGE)
    source = hf.AutoModel.from_pretrained(dinov2)
    close("DINOv2 pooled", model.encode([image], project=False), source(image.data).pooler_output)
    assert model.encoder.embeddings.text.words.equal(hf.AutoModel.from_pretrained(minilm).get_input_embeddings().weight)
    close("DINOv2 states", states(model, image), source(image.data).last_hidden_state)


def test_siglip_gives_its_similarities(photos):
    name = "google/siglip-base-patch16-224"
    model, processor = from_towers(image=name, text=name)
    pixels, given = prepared(name, processor, photos), processor(text=TEXTS)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(name)
    assert given["input_ids"].tolist() == tokenizer(TEXTS, padding="max_length").input_ids
    assert processor.tokenizer.encode("black/white <dog>") == processor.tokenizer.encode("blackwhite dog")
    source = hf.AutoModel.from_pretrained(name)
    theirs = source(input_ids=given["input_ids"], pixel_values=pixels)
    images, texts = model.get_image_features(pixels), model.get_text_features(**given)
    close("SigLIP image states", states(model, Segment(pixels, IMAGE)), theirs.vision_model_output.last_hidden_state)
    close("SigLIP text", model.encode([Segment(given["input_ids"], TEXT)]), theirs.text_model_output.pooler_output)
    close("SigLIP cosines", images @ texts.T, theirs.image_embeds @ theirs.text_embeds.T)
    close("SigLIP logits", model.similarity(images, texts, "retrieval") + source.logit_bias, theirs.logits_per_image)
