"""What a pretrained model can do with no training, as the task cards that `--as base` picks."""

from uniperceiver.families.pretrained import Pretrained
from uniperceiver.model import Clips, Decoding, TaskCard
from uniperceiver.model.config import BASE

CAPTION_PROMPT = "Describe this photo in one short sentence."
CLASS_PROMPT = "What is this a photo of? Answer with one word or a short phrase."


def contrastive_cards(start: Pretrained) -> tuple[TaskCard, ...]:
    """Its tower has seen only stills, so the features of a clip's frames are averaged."""
    length, crop, clips = start.config.text.max_length, start.image_format.crop, Clips(views=4)
    return (
        TaskCard(BASE, "retrieval", max_length=length, crop=crop, clips=clips),
        TaskCard(BASE, "classification", template="This is a photo of {}.", max_length=length, crop=crop, clips=clips),
    )


def chat_cards(start: Pretrained) -> tuple[TaskCard, ...]:
    assert start.tokenizer is not None
    length = min(start.config.text.max_length, 512)
    prompts = {"caption": CAPTION_PROMPT, "vqa": "", "classification": CLASS_PROMPT}
    return tuple(
        TaskCard(
            BASE,
            kind,
            max_length=length,
            clips=Clips(frames=4),
            decoding=Decoding(max_tokens=min(length, 64)),
            prompt=prompt,
            prompt_ids=tuple(start.tokenizer.encode(prompt)),
        )
        for kind, prompt in prompts.items()
    )
