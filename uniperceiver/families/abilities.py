"""What a pretrained model can do with no training, as the task cards that `--as base` picks."""

from dataclasses import replace

from uniperceiver.errors import InputError
from uniperceiver.families.family import ImageTower, Pretrained, TextTower
from uniperceiver.families.towers import join_towers
from uniperceiver.inputs.tiles import most_detail
from uniperceiver.model import BASE, Clips, Decoding, TaskCard

CAPTION_PROMPT = "Describe this photo in one short sentence."
CLASS_PROMPT = "What is this a photo of? Answer with one word or a short phrase."


def contrastive_model(image: ImageTower, text: TextTower) -> Pretrained:
    if text.tokenizer is None:
        raise InputError(f"{text.name} has no tokenizer files. Save the model's processor into that folder.")
    start = join_towers(image, text)
    cards = contrastive_cards(start)
    return replace(start, config=replace(start.config, tasks=cards, temperatures=tuple(card.kind for card in cards)))


def contrastive_cards(start: Pretrained) -> tuple[TaskCard, ...]:
    """Its tower has seen only stills, so the features of a clip's frames are averaged."""
    length, crop, clips = start.config.text.max_length, start.image_format.crop, Clips(views=4)
    return (
        TaskCard(BASE, "retrieval", max_length=length, crop=crop, clips=clips),
        TaskCard(BASE, "classification", template="This is a photo of {}.", max_length=length, crop=crop, clips=clips),
    )


def chat_cards(start: Pretrained) -> tuple[TaskCard, ...]:
    """Questions may be about small print, so they get tiles. A caption or a class needs only the whole picture."""
    assert start.tokenizer is not None
    length, format = start.config.text.max_length, start.image_format
    prompts = {"caption": CAPTION_PROMPT, "vqa": "", "classification": CLASS_PROMPT}
    return tuple(
        TaskCard(
            BASE,
            kind,
            max_length=length,
            clips=Clips(frames=4),
            decoding=Decoding(max_tokens=length),
            prompt=prompt,
            prompt_ids=tuple(start.tokenizer.encode(prompt)),
            resolution=most_detail(format) if kind == "vqa" else 0,
        )
        for kind, prompt in prompts.items()
    )
