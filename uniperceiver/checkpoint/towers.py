"""A new model from pretrained towers."""

from dataclasses import replace

from uniperceiver.errors import InputError
from uniperceiver.families.table import load_towers
from uniperceiver.families.towers import contrastive_cards
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor


def from_towers(
    *, image: str | None = None, text: str | None = None, image_size: int | None = None, seed: int = 0
) -> tuple[UniPerceiver, UniPerceiverProcessor]:
    """A model in evaluation mode, and its processor, from the sources that `load_towers` takes.

    What the sources lack is drawn from `seed`. With no `text`, the tokenizer reads bytes.
    """
    start = load_towers(image=image, text=text, image_size=image_size)
    config, tokenizer = start.config, start.tokenizer
    if "logit_scales.retrieval" in start.weights:
        config = replace(config, tasks=contrastive_cards(start))
    if tokenizer is None:
        if text is not None:
            raise InputError(f"{text} has no tokenizer files. Save the model's tokenizer into that folder.")
        tokenizer = TextTokenizer.train([], 259)
        end, marker = tokenizer.format.end_id, tokenizer.format.marker_id
        config = replace(config, text=replace(config.text, vocab_size=len(tokenizer), end_id=end, marker_id=marker))
    return UniPerceiver(config, start.weights, seed).eval(), UniPerceiverProcessor(start.image_format, tokenizer)
