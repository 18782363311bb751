"""`UniPerceiver` with the arguments and results of a transformers model. F feature width."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from uniperceiver.errors import InputError
from uniperceiver.files import read_versioned_json
from uniperceiver.hf.hub import locate
from uniperceiver.hf.prompts import continue_prompts, read_prompts
from uniperceiver.inference.devices import pick_device, pick_dtype
from uniperceiver.model import TaskCard, UniPerceiver, storage
from uniperceiver.model.generation import Generation
from uniperceiver.model.uniperceiver import media_of_pixels

Device = str | int | torch.device

logger = logging.getLogger(__name__)


class UniPerceiverConfig(PreTrainedConfig):
    """What `AutoConfig` returns. `architecture` is the `ModelConfig`, as plain values."""

    model_type = "uniperceiver"


@dataclass
class Similarities(ModelOutput):
    """As CLIP names them. What needs an input that was not given is None."""

    logits_per_image: Tensor | None = None
    logits_per_text: Tensor | None = None
    text_embeds: Tensor | None = None
    image_embeds: Tensor | None = None


class UniPerceiverModel(nn.Module):
    """What `AutoModel` returns. `model` is the `UniPerceiver` itself."""

    config_class = UniPerceiverConfig

    def __init__(self, model: UniPerceiver, config: UniPerceiverConfig) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.training = model.training

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        config: UniPerceiverConfig | None = None,
        dtype: str | torch.dtype | None = None,
        torch_dtype: str | torch.dtype | None = None,
        device_map: Device | dict[str, Device] | None = None,
        **hub_options: Any,
    ) -> Self:
        """In evaluation mode, and by default in float32 on the CPU. `device_map` names one device, or is `auto`."""
        device, dtype = _one_device(device_map), dtype or torch_dtype
        folder = locate(model, hub_options, ["*.json", "*.safetensors"])
        stored = UniPerceiverConfig(**read_versioned_json(folder / storage.CONFIG, storage.FORMAT_VERSION))
        if config is not None and config.architecture != stored.architecture:
            raise InputError(f"The architecture is fixed by the weights in {folder}. Train from them to change it.")
        precision = torch.float32 if dtype is None or dtype == "auto" else pick_dtype(dtype)
        return cls(UniPerceiver.from_pretrained(folder, device=device, dtype=precision), stored)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """With the processor saved beside it, this is a model folder like any other."""
        self.model.save_pretrained(Path(save_directory))

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    def num_parameters(self, only_trainable: bool = False) -> int:
        return sum(each.numel() for each in self.parameters() if each.requires_grad or not only_trainable)

    def get_image_features(self, pixel_values: Tensor, *, task: str | None = None) -> Tensor:
        """Unit vectors [B, F]."""
        return self.model.get_image_features(pixel_values, task=task)

    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, task: str | None = None
    ) -> Tensor:
        """Unit vectors [B, F]."""
        return self.model.get_text_features(input_ids, attention_mask, task=task)

    def forward(
        self,
        pixel_values: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        task: str | None = None,
    ) -> Similarities:
        """The features of images and texts and, given both, their cosines times the learned scale."""
        if pixel_values is None and input_ids is None:
            raise InputError("Give pixel_values, input_ids or both, as the processor makes them.")
        card = self.model.config.card(
            "retrieval", "image" if pixel_values is None else media_of_pixels(pixel_values), task
        )
        if any(card.name == each.name for each in self.model.config.tasks):
            task = card.name  # So that texts take the route of a task for clips, when they meet clips.
        images = None if pixel_values is None else self.get_image_features(pixel_values, task=task)
        texts = None if input_ids is None else self.get_text_features(input_ids, attention_mask, task=task)
        if images is None or texts is None:
            return Similarities(text_embeds=texts, image_embeds=images)
        logits = self.model.similarity(images, texts, card.temperature_name)
        return Similarities(logits, logits.T, texts, images)

    def generate(
        self,
        pixel_values: Tensor,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        max_new_tokens: int | None = None,
        max_length: int | None = None,
        min_new_tokens: int = 0,
        min_length: int = 0,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        num_return_sequences: int = 1,
        return_dict_in_generate: bool = False,
        task: str | None = None,
    ) -> Tensor | Generation:
        """Caption images or clips, as token ids [B, the longest]. Each begins with its text, if `input_ids` has any.

        Options that are left out take the values stored with the caption task. `max_length` and `min_length` count
        that text too, and no caption is longer than the model has positions.
        """
        config = self.model.config
        card = config.card("caption", media_of_pixels(pixel_values), task)
        sample = card.decoding.sample if do_sample is None else do_sample
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        if not sample and (unused := [name for name, value in sampling.items() if value is not None]):
            logger.warning("Without do_sample=True, generate does not use %s.", ", ".join(unused))
        if num_return_sequences < 1 or (num_return_sequences > 1 and not sample):
            raise InputError(f"num_return_sequences is {num_return_sequences}: it is 1, or more with do_sample=True.")
        given: dict[str, Any] = {"sample": sample, "beams": num_beams, "length_penalty": length_penalty}
        given |= {**sampling, "beams": 1 if num_beams is None else num_beams} if sample else {}
        decoding = replace(card.decoding, **{name: value for name, value in given.items() if value is not None})

        def card_after(prompt: int) -> TaskCard:
            new = decoding.max_tokens if max_new_tokens is None else max_new_tokens
            most = max_length if max_new_tokens is None and max_length is not None else prompt + new
            most, least = min(most, config.text.max_length), max(min_length, prompt + min_new_tokens)
            if most <= prompt:
                raise InputError(f"A limit of {most} tokens leaves no room after a text of {prompt}.")
            return replace(card, decoding=replace(decoding, max_tokens=most, min_tokens=least))

        prompts = read_prompts(input_ids, attention_mask, len(pixel_values), config.text)
        prompts = [prompt for prompt in prompts for _ in range(num_return_sequences)]
        pixels = pixel_values.repeat_interleave(num_return_sequences, dim=0)
        result = continue_prompts(self.model, pixels, prompts, card_after)
        return result if return_dict_in_generate else result.sequences


def _one_device(device_map: Device | dict[str, Device] | None) -> torch.device:
    places = set(device_map.values()) if isinstance(device_map, dict) else {"cpu" if device_map is None else device_map}
    if len(places) != 1:
        raise InputError("The model lives on one device: pass device_map='cpu', 'cuda:0' or 'auto'.")
    (place,) = places
    return pick_device(None if place == "auto" else f"cuda:{place}" if isinstance(place, int) else place)
