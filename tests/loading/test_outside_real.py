"""Real hub models, which are downloaded, against transformers. With -s, the largest differences are printed."""

import pytest
import torch
import transformers as hf
from outside_models import chat_inputs, cosines
from PIL import Image

from uniperceiver import Predictor
from uniperceiver.checkpoint.towers import from_towers
from uniperceiver.model import captions
from uniperceiver.segments import Segment, States

pytestmark = pytest.mark.slow

QUESTIONS = ["What is this?", "Is there a person in this photo, or an animal?", "What colour stands out the most?"]


@pytest.fixture
def photos(shared):
    with torch.no_grad():
        yield [Image.open(path).convert("RGB") for path in sorted(shared.glob("data/coco_sample/val2017/*.jpg"))[:10]]


@pytest.mark.parametrize("name", ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"])
def test_siglip_cosines(photos, name, monkeypatch):
    if "siglip2" not in name:  # Its own tokenizer class needs sentencepiece, and the plain one reads the same file.
        monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", hf.PreTrainedTokenizerFast.from_pretrained)
    texts = ["a brown dog runs through the grass", "a kitchen with a table", "two children laughing"]
    expected = cosines(hf.AutoModel.from_pretrained(name), name, photos[:3], texts)
    found = Predictor.from_pretrained(name).match(photos[:3], [text.title() for text in texts])
    difference = (torch.tensor([list(row.values()) for row in found]) - expected).abs().max()
    print(f"{name} cosines: {difference:.1e}")
    assert difference < 1e-4


def test_smolvlm_logits_captions_and_answers(photos):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    ours, processor = Predictor.from_pretrained(name), hf.AutoProcessor.from_pretrained(name, backend="pil")
    source = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model, card, route = ours.model, ours.model.config.card("caption"), captions.image_route("base")
    pixels = ours.processor(images=photos)["pixel_values"]
    torch.testing.assert_close(
        pixels, torch.cat([chat_inputs(processor, [each], "").pixel_values[0] for each in photos])
    )
    # Each side runs its image tower once for all prompts, since that takes most of the time.
    states = model.encoder.encode_image(Segment(pixels, route)).states
    features = source.model.get_image_features(pixels[:, None]).pooler_output

    for prompts in ([card.prompt] * 10, (QUESTIONS * 4)[:10]):
        ids, expected, worst = [ours.processor.tokenizer.encode(each) for each in prompts], [], 0
        for row, prompt in enumerate(prompts):
            given = chat_inputs(processor, photos[:1], prompt).input_ids
            vectors = source.get_input_embeddings()(given)
            vectors[given == source.config.image_token_id] = features[row]
            result = source.generate(
                inputs_embeds=vectors, max_new_tokens=64, output_logits=True, return_dict_in_generate=True
            )
            expected.append(processor.decode(result.sequences[0], skip_special_tokens=True).strip())
            image = Segment(States(states[[row]]), route)
            assert ours.processor.batch_decode(model.generate(image.data, prompt_ids=[ids[row]])) == expected[-1:]
            words, _ = captions.teacher_forced(model.config, "base", [result.sequences.tolist()])
            logits = model.word_logits(
                [image, *captions.prompt_segments(model.config, "base", [ids[row]]), *words], card
            )
            worst = max(worst, (logits - torch.cat(result.logits)).abs().max())
        print(f"logits: {worst:.1e}", *expected, sep="\n  ")
        assert worst < 1e-3
        assert ours.processor.batch_decode(model.generate(States(states), prompt_ids=ids)) == expected
    assert ours.answer(photos[:2], prompts[:2]) == expected[:2]


def test_smollm2_as_a_text_tower():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, processor = from_towers(text=name)
    ids = processor.tokenizer.encode("A brown dog runs through the grass.")
    source = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    words, _ = captions.teacher_forced(model.config, "caption", [[ids]])
    with torch.no_grad():
        difference = (
            (model.word_logits(words, model.config.card("caption")) - source(words[0].data).logits[0]).abs().max()
        )
    print(f"{name} logits: {difference:.1e}")
    assert difference < 1e-3
