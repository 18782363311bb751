"""`UniPerceiver` as a transformers model. F feature width."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
import torch.nn.functional as F
from huggingface_hub import HfApi
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from uniperceiver.errors import InputError
from uniperceiver.files import read_versioned_json
from uniperceiver.generation.reply import Generation
from uniperceiver.hf.decoding import OPTIONS, decoding_for, limited
from uniperceiver.hf.hub import cache_options, locate
from uniperceiver.hf.losses import caption_loss, contrastive_loss
from uniperceiver.hf.prompts import answer_prompts, continue_prompts, read_prompts
from uniperceiver.inference.devices import pick_device, pick_dtype
from uniperceiver.loading import model_card, storage
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model.network import media_of_pixels

Device = str | int | torch.device


class UniPerceiverConfig(PreTrainedConfig):
    """What `AutoConfig` returns. `architecture` is the `ModelConfig`, as plain values."""

    model_type = "uniperceiver"


@dataclass
class Similarities(ModelOutput):
    """As CLIP names them. What needs an input that was not given is None."""

    loss: Tensor | None = None
    logits_per_image: Tensor | None = None
    logits_per_text: Tensor | None = None
    text_embeds: Tensor | None = None
    image_embeds: Tensor | None = None


class UniPerceiverModel(PreTrainedModel):
    """What `AutoModel` returns. `model` is the `UniPerceiver` itself."""

    config_class = UniPerceiverConfig
    main_input_name = "pixel_values"
    input_modalities = ("image", "video", "text")

    def __init__(self, model: UniPerceiver, config: UniPerceiverConfig) -> None:
        super().__init__(config)
        self.model, self.training = model, model.training
        # Without a limit here, pipelines would set one of their own.
        self.generation_config = GenerationConfig(max_new_tokens=self._usual_limit)
        self.register_load_state_dict_pre_hook(_add_prefix)
        self.post_init()

    def init_weights(self) -> None:
        """`post_init` calls this, but the model has its weights already."""

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @property
    def _usual_limit(self) -> int:
        return self.model.config.cards("caption")[0].decoding.max_tokens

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
        stored.name_or_path, stored.dtype = str(model), precision
        options = cache_options(hub_options)
        return cls(UniPerceiver.from_pretrained(folder, device=device, dtype=precision, hub_options=options), stored)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        max_shard_size: int | str | None = None,
    ) -> None:
        """With the processor saved beside it, this is a model folder like any other. The weights are one file."""
        if is_main_process:
            weights = {name.removeprefix("model."): value for name, value in (state_dict or {}).items()}
            (UniPerceiver(self.model.config, weights) if weights else self.model).save_pretrained(save_directory)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """As in transformers, which keeps a repository's card. A repository with none gets this model's."""
        hub = HfApi(token=options.get("token"))
        repo_id = hub.create_repo(repo_id, private=options.get("private"), exist_ok=True).repo_id
        to_main = not options.get("create_pr") and options.get("revision") in (None, "main")
        if to_main and not hub.file_exists(repo_id, model_card.NAME):
            with TemporaryDirectory() as folder:
                model_card.write_model_card(Path(folder), self.model.config, parameters=self.num_parameters())
                hub.upload_file(
                    path_or_fileobj=Path(folder, model_card.NAME), path_in_repo=model_card.NAME, repo_id=repo_id
                )
        return super().push_to_hub(repo_id, **options)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        words = self.model.encoder.embeddings.text.words if exclude_embeddings else None
        counted = (each for each in self.parameters() if each is not words)
        return sum(each.numel() for each in counted if each.requires_grad or not only_trainable)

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
        labels: Tensor | None = None,
        return_loss: bool = False,
        task: str | None = None,
    ) -> Similarities:
        """The features of images and texts and, given both, their cosines times the learned scale.

        `return_loss` adds the contrastive loss. With `labels` the result is only a loss: that of captions, or the sum.
        """
        if labels is not None or return_loss:
            if pixel_values is None or input_ids is None:
                raise InputError("A loss needs both pixel_values and input_ids.")
            if labels is not None:
                card = self.model.config.card("caption", media_of_pixels(pixel_values), task)
                loss = caption_loss(self.model, card, pixel_values, input_ids, attention_mask, labels)
                if return_loss:
                    loss = loss + self(pixel_values, input_ids, attention_mask, return_loss=True, task=task).loss
                return Similarities(loss)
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
        return Similarities(contrastive_loss(logits) if return_loss else None, logits, logits.T, texts, images)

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
        min_new_tokens: int | None = None,
        min_length: int | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        no_repeat_ngram_size: int | None = None,
        repetition_penalty: float | None = None,
        num_return_sequences: int | None = None,
        return_dict_in_generate: bool | None = None,
        generation_config: GenerationConfig | None = None,
        pad_token_id: int | None = None,
        task: str | None = None,
    ) -> Tensor | Generation:
        """Write about images or clips, as token ids [B, the longest] that begin with the text, if there is any.

        Options that are left out come from the `generation_config`, and then from the caption task. `max_length` and
        `min_length` count the text too, and nothing is longer than the model has positions.
        """
        given = {name: value for name, value in locals().items() if name in OPTIONS and value is not None}
        stored = {name: getattr(generation_config or self.generation_config, name) for name in OPTIONS}
        if stored["max_new_tokens"] == self._usual_limit or max_length is not None:
            stored["max_new_tokens"] = None  # Another task has a limit of its own.
        options = {name: value for name, value in stored.items() if value is not None} | given
        config, count = self.model.config, options.get("num_return_sequences", 1)
        card = config.card("caption", media_of_pixels(pixel_values), task)
        card = replace(card, decoding=decoding_for(card.decoding, options))
        prompts = read_prompts(input_ids, attention_mask, len(pixel_values), config)
        prompts = [prompt for prompt in prompts for _ in range(count)]
        pixels, longest = pixel_values.repeat_interleave(count, dim=0), config.text.max_length
        if config.chat is None:
            result = continue_prompts(self.model, pixels, prompts, lambda n: limited(card, options, n, longest, n))
        else:
            text = 0 if input_ids is None else input_ids.shape[1]
            result = answer_prompts(self.model, pixels, prompts, limited(card, options, text, longest, 0))
            if input_ids is not None:
                front = input_ids.repeat_interleave(len(pixels) // len(input_ids), dim=0)
                result = Generation(torch.cat([front, result.sequences], dim=1), F.pad(result.logprobs, (text, 0)))
        if pad_token_id is not None:
            after_end = (result.sequences.flip(1) != config.text.end_id).cumsum(dim=1).flip(1) == 0
            result.sequences[after_end & (after_end.cumsum(dim=1) > 1)] = pad_token_id
        return result if options.get("return_dict_in_generate") else result.sequences


def _add_prefix(_: nn.Module, weights: dict[str, Tensor], prefix: str, *_rest: Any) -> None:
    """`Trainer` resumes from the saved file, whose names are those of the `UniPerceiver`."""
    for name in [name for name in weights if name.startswith(prefix) and not name.startswith(f"{prefix}model.")]:
        weights[f"{prefix}model.{name.removeprefix(prefix)}"] = weights.pop(name)


def _one_device(device_map: Device | dict[str, Device] | None) -> torch.device:
    places = set(device_map.values()) if isinstance(device_map, dict) else {"cpu" if device_map is None else device_map}
    if len(places) != 1:
        raise InputError("The model lives on one device: pass device_map='cpu', 'cuda:0' or 'auto'.")
    (place,) = places
    return pick_device(None if place == "auto" else f"cuda:{place}" if isinstance(place, int) else place)
