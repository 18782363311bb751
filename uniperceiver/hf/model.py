"""`UniPerceiver` as a transformers model. F feature width."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from huggingface_hub import HfApi
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, ModelOutput

from uniperceiver.errors import InputError, suggest
from uniperceiver.files import read_versioned_json
from uniperceiver.generation.reply import Generation
from uniperceiver.hf.chats import IGNORED, Chats
from uniperceiver.hf.decoding import OPTIONS, Search
from uniperceiver.hf.hub import locate
from uniperceiver.hf.losses import contrastive_loss, freeze_earlier_tasks, taught_chats, taught_texts, token_loss
from uniperceiver.hf.parts import Uncropped
from uniperceiver.inference.devices import pick_device, pick_dtype
from uniperceiver.loading import model_card, storage
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.model import TaskCard
from uniperceiver.model.config import BASE
from uniperceiver.model.encoder import evaluating
from uniperceiver.model.network import media_of_pixels

Device = str | int | torch.device

_NO_LOGITS = (
    "This model gives a loss for labels, but no logits of tokens, so Trainer's label_smoothing_factor and "
    "compute_loss_func cannot be used. `uniperceiver train` has LABEL_SMOOTHING."
)

logger = logging.getLogger(__name__)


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

    def __getitem__(self, key: Any) -> Any:
        if key == "logits":
            raise InputError(_NO_LOGITS)
        return super().__getitem__(key)


class UniPerceiverModel(PreTrainedModel):
    """What `AutoModel` returns. `model` is the `UniPerceiver` itself."""

    config_class = UniPerceiverConfig
    main_input_name = "pixel_values"
    input_modalities = ("image", "video", "text")
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False

    def __init__(self, model: UniPerceiver, config: UniPerceiverConfig) -> None:
        super().__init__(config)
        self.model, self.training = model, model.training
        # Without a limit here, pipelines would set one of their own.
        self.generation_config = GenerationConfig(max_new_tokens=self._usual_limit)
        self._sharing_is_known = False
        self.register_load_state_dict_pre_hook(_add_prefix)
        self.post_init()

    def init_weights(self) -> None:
        """`post_init` calls this, but the model has its weights already."""

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @property
    def dtype(self) -> torch.dtype:
        """transformers would give that of the first parameter, which int8 may leave in bf16."""
        return self.model.dtype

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
        folder, options = locate(model, hub_options, ["*.json", "*.safetensors"])
        stored = UniPerceiverConfig(**read_versioned_json(folder / storage.CONFIG, storage.FORMAT_VERSION))
        if config is not None and config.architecture != stored.architecture:
            raise InputError(f"The architecture is fixed by the weights in {folder}. Train from them to change it.")
        precision = torch.float32 if dtype is None or dtype == "auto" else pick_dtype(dtype)
        stored.name_or_path, stored.dtype = str(model), torch.float32 if precision == torch.int8 else precision
        loaded = cls(UniPerceiver.from_pretrained(folder, device=device, dtype=precision, hub_options=options), stored)
        freeze_earlier_tasks(loaded.model)
        if (folder / GENERATION_CONFIG_NAME).is_file():
            loaded.generation_config = GenerationConfig.from_pretrained(folder)
        return loaded

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        max_shard_size: int | str | None = None,
    ) -> None:
        """With the processor saved beside it, this is a model folder like any other. The weights are one file."""
        if is_main_process:
            self.generation_config.save_pretrained(save_directory)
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

    def get_input_embeddings(self) -> NoReturn:
        raise NotImplementedError("No one module embeds a whole sequence, so neftune_noise_alpha cannot be used.")

    def _set_gradient_checkpointing(
        self, enable: bool = True, gradient_checkpointing_func: Any = None, every_n_layers: int = 1
    ) -> None:
        """The reentrant kind would pass no gradient to the tensors inside a block's arguments."""
        self.gradient_checkpointing = enable
        for layer, block in enumerate(self.model.encoder.blocks):
            vars(block).pop("forward", None)
            if enable and layer % every_n_layers == 0:
                block.forward = partial(gradient_checkpointing_func, block.forward, use_reentrant=False)

    def get_image_features(self, pixel_values: Tensor, *, task: str | None = None, **chat: Tensor) -> Tensor:
        """Unit vectors [B, F]."""
        _chats(chat)
        return self.model.get_image_features(pixel_values, task=task)

    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, task: str | None = None, **chat: Tensor
    ) -> Tensor:
        """Unit vectors [B, F]."""
        _chats(chat)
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
        uncropped: Uncropped | list[Uncropped] | None = None,
        **chat: Tensor,
    ) -> Similarities:
        """The features of images and texts and, given both, their cosines times the learned scale.

        `return_loss` adds the contrastive loss. With `labels` the result is only a loss: that of tokens, or the sum.
        `chat` holds the fields of `Chats`.
        """
        config, chats = self.model.config, _chats(chat)
        if labels is not None:
            if input_ids is None or labels.shape != input_ids.shape or (labels != input_ids)[labels != IGNORED].any():
                raise InputError(f"labels is a copy of input_ids, with {IGNORED} on what is not learned.")
            if chats is not None and chats.template_ids is None:
                parts = list(taught_chats(config, chats, input_ids, attention_mask, labels, task))
            elif pixel_values is not None and len(pixel_values) == len(labels):
                parts = [taught_texts(config, pixel_values, input_ids, attention_mask, labels, task)]
            else:
                raise InputError("A loss needs both pixel_values and input_ids, with a text for each image.")
            loss = self._checked(token_loss(self.model, parts), [card for card, _ in parts])
            if return_loss:
                loss = loss + self(pixel_values, input_ids, attention_mask, return_loss=True, task=task).loss
            return Similarities(loss)
        if chats is not None and chats.template_ids is None:
            raise InputError(_NO_LOGITS)
        if return_loss and (pixel_values is None or input_ids is None):
            raise InputError("A loss needs both pixel_values and input_ids.")
        if pixel_values is None and input_ids is None:
            raise InputError("Give pixel_values, input_ids or both, as the processor makes them.")
        card = config.card("retrieval", "image" if pixel_values is None else media_of_pixels(pixel_values), task)
        # Naming it makes texts take the route of a task for clips, when they meet clips.
        task = card.name if any(card.name == each.name for each in config.tasks) else None
        if uncropped is not None:
            batches = uncropped if isinstance(uncropped, list) else [uncropped]
            pixel_values = torch.cat([each(card.crop if task else None) for each in batches]).to(self.device)
        images = None if pixel_values is None else self.get_image_features(pixel_values, task=task)
        texts = None if input_ids is None else self.get_text_features(input_ids, attention_mask, task=task)
        if images is None or texts is None:
            return Similarities(text_embeds=texts, image_embeds=images)
        logits = self.model.similarity(images, texts, card.temperature_name)
        matched = self._checked(contrastive_loss(logits), [card]) if return_loss else None
        return Similarities(matched, logits, logits.T, texts, images)

    def _checked(self, loss: Tensor, cards: Sequence[TaskCard]) -> Tensor:
        """Refuse to train a task that has no weights of its own, and say once which tasks learn along with it."""
        config, names = self.model.config, dict.fromkeys(card.route_name for card in cards)
        if not (self.training and torch.is_grad_enabled()):
            return loss
        if config.experts.stages and not loss.requires_grad:
            raise InputError(
                f"The weights of {', '.join(names)} are frozen, since other tasks depend on them. Pass task= for one "
                f"of {', '.join(config.experts.stages[-1])}, or teach it with `uniperceiver train`, which adds "
                "experts. After model.requires_grad_(True), all tasks may change."
            )
        sharing = config.experts.stages[-1] if config.experts.stages else [card.name for card in config.tasks]
        if (others := sorted({*sharing} - {*names, BASE})) and not self._sharing_is_known:
            self._sharing_is_known = True
            logger.warning("These tasks share the weights that are trained, and change too: %s.", ", ".join(others))
        return loss

    def generate(
        self,
        pixel_values: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        generation_config: GenerationConfig | None = None,
        pad_token_id: int | None = None,
        task: str | None = None,
        **arguments: Any,
    ) -> Tensor | Generation:
        """Token ids [B, the longest] that begin with the text, if there is any.

        `arguments` are the `OPTIONS` and the fields of `Chats`. Options that are left out come from the
        `generation_config`, and then from the task. Nothing is longer than the model has positions.
        """
        given = {name: value for name in OPTIONS if (value := arguments.pop(name, None)) is not None}
        stored = {name: getattr(generation_config or self.generation_config, name) for name in OPTIONS}
        if stored["max_new_tokens"] == self._usual_limit or "max_length" in given:
            stored["max_new_tokens"] = None  # Another task has a limit of its own.
        options = {name: value for name, value in stored.items() if value is not None} | given
        search, end = Search(self.model, options, input_ids, task), self.model.config.text.end_id
        with evaluating(self.model):
            if (chats := _chats(arguments)) is not None:
                replies = search.about_tiles(chats, attention_mask)
            elif pixel_values is not None:
                replies = search.about_pixels(pixel_values, attention_mask)
            else:
                raise InputError("generate needs an image or a clip. Only a chat model replies to a text alone.")
        result = Generation.of(replies, end, 0, self.device)
        if pad_token_id is not None:
            result.sequences[(result.sequences == end).cumsum(dim=1) > 1] = pad_token_id
        if self.model.config.chat and input_ids is not None:
            front = input_ids.to(self.device).repeat_interleave(len(replies) // len(input_ids), dim=0)
            result = Generation(torch.cat([front, result.sequences], 1), F.pad(result.logprobs, (front.shape[1], 0)))
        return result if options.get("return_dict_in_generate") else result.sequences


def _chats(arguments: Mapping[str, Any]) -> Chats | None:
    for name in arguments.keys() - set(Chats._fields):
        raise InputError(f"This call takes no argument {name}. {suggest(name, OPTIONS)}")
    return Chats(**arguments) if arguments else None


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
