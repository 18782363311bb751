"""The model as users meet it: a `Network` that loads, saves and generates."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.generation.loop import Decoder
from uniperceiver.generation.reply import Generation, Reply
from uniperceiver.hub import NO_OPTIONS, HubOptions
from uniperceiver.loading import model_card, storage
from uniperceiver.loading.locating import at_revision, find_folder, lineage
from uniperceiver.model import Network, TaskCard, captions, evaluating
from uniperceiver.model.encoder import Encoder
from uniperceiver.model.network import describe_mismatches, media_of_pixels, mismatches
from uniperceiver.moe.int8 import has_int8
from uniperceiver.segments import Segment, Visual

_WORDS = "encoder.embeddings.text.words"


class UniPerceiver(Network):
    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = torch.float32,
        revision: str | None = None,
        hub_options: HubOptions = NO_OPTIONS,
    ) -> "UniPerceiver":
        """Load a model folder, a LoRA adapter or a Hugging Face id, strictly, in evaluation mode.

        With `dtype` int8, the blocks of a CPU model predict in that. With None, each task does as it was trained to.
        `hub_options`, such as `token` and `cache_dir`, apply to every download, that of a base model included.
        """
        folder = find_folder(at_revision(model, revision), hub_options)
        stored = storage.read(line := lineage(folder, hub_options))
        loaded = cls.outline(stored.config)
        if problems := mismatches(loaded.state_dict(), stored.weights):
            raise InputError(
                f"{folder / storage.WEIGHTS} does not fit {storage.CONFIG}: {describe_mismatches(problems)}."
            )
        is_wanted = any(x.dtype == "int8" for x in stored.config.tasks) if dtype is None else dtype == torch.int8
        prepared, rounds = loaded.encoder.prepared, is_wanted and torch.device(device).type == "cpu" and has_int8()
        if dtype == torch.int8 and not rounds:
            raise InputError("int8 needs a CPU with AVX2 or ARM's dot products, and GCC or Clang. Use float32.")
        prepared.int8 = None if dtype is None else dtype == torch.int8
        prepared.is_narrow = rounds and not stored.config.experts.by_token
        # These stay in their file: int8 has its own copy, and reads only a few rows of an untied word table.
        large = [name for name, role in loaded.roles.items() if role.is_base] + [_WORDS] * stored.config.text.untied
        mapped = {name for name in large if prepared.is_narrow and stored.weights[name].dtype == torch.bfloat16}
        weights = {name: x if name in mapped else x.to(torch.float32, copy=True) for name, x in stored.weights.items()}
        loaded.load_state_dict(weights, assign=True)
        loaded.to(device, None if dtype == torch.int8 else dtype).eval()
        if mapped:  # Rounding brings them into memory, where they would stay for as long as that mapping lives.
            prepared.round_ahead()
            unread = storage.read(line).weights
            for name in mapped:
                loaded.get_parameter(name).data = unread[name]
        loaded.vocabularies.adopt(stored.vocabularies)
        return loaded

    def save_pretrained(self, folder: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None) -> None:
        """Write the config, the weights, any vocabulary that has been encoded with them, and a card if there is none.

        With `base`, a model folder, only the weights that differ from it are stored, and loading needs it too.
        """
        stored = storage.Stored(self.config, self.state_dict(), self.vocabularies.current())
        storage.write(Path(folder), stored, None if base is None else lineage(find_folder(base))[-1])
        if not Path(folder, model_card.NAME).exists():
            model_card.write_model_card(Path(folder), self.config, parameters=sum(map(torch.numel, self.parameters())))

    @torch.no_grad()
    def generate(
        self,
        pixel_values: Visual,
        *,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        max_new_tokens: int | None = None,
        min_new_tokens: int | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        no_repeat_ngram_size: int | None = None,
        repetition_penalty: float | None = None,
        prompt_ids: Sequence[Sequence[int]] | None = None,
        use_cache: bool = True,
        generator: torch.Generator | None = None,
        task: str | TaskCard | None = None,
        return_dict_in_generate: bool = False,
    ) -> Tensor | Generation:
        """Caption images or clips. Options that are left out take the values stored with the caption task.

        `prompt_ids` holds the tokens of an instruction or a question for each image, without any chat template.
        Returns token ids [B, the limit], filled up with the end token; with `return_dict_in_generate`, their
        log-probabilities too. Where only its positions limit a model, the rows are as long as the longest.
        """
        card = task if isinstance(task, TaskCard) else self.config.card("caption", media_of_pixels(pixel_values), task)
        given: dict[str, Any] = {
            "beams": 1 if do_sample and num_beams is None else num_beams,
            "length_penalty": length_penalty,
            "max_tokens": max_new_tokens,
            "min_tokens": min_new_tokens,
            "sample": do_sample,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "no_repeat_ngram": no_repeat_ngram_size,
            "repetition_penalty": repetition_penalty,
        }
        decoding = replace(card.decoding, **{name: value for name, value in given.items() if value is not None})
        prefix, end = self.prefix(pixel_values, prompt_ids, card), self.config.text.end_id
        replies = [Reply(decoding, end, generator=generator) for _ in range(len(prefix[0]))]
        with evaluating(self):
            decoder = self.decoder(replace(card, decoding=decoding))
            if use_cache:
                decoder.add(prefix, replies)
                decoder.finish()
            else:
                decoder.run_uncached(prefix, replies)
        is_open = max_new_tokens is None and decoding.max_tokens == self.config.text.max_length
        result = Generation.of(replies, end, 0 if is_open else decoding.max_tokens, self.device)
        return result if return_dict_in_generate else result.sequences

    def decoder(self, card: TaskCard) -> Decoder:
        """A new decoding loop for a task. Make it and use it in evaluation mode, with gradients off."""
        if card.decoding.max_tokens > (most := self.config.text.max_length):
            raise InputError(f"This model writes at most {most} tokens, not {card.decoding.max_tokens}.")
        return Decoder(self.encoder, card.route_name, self.word_scorer(card), card.decoding.beams)

    def batch_key(self, card: TaskCard) -> tuple[object, ...]:
        """Equal for the tasks whose replies one `decoder` can write together."""
        shares = isinstance(self.encoder, Encoder) and self.encoder.prepared.shares_batches()
        own = None if shares else (card.route_name, card.temperature_name)
        return own, card.decoding.beams, self.is_int8(card.route_name)

    def prefix(self, pixels: Visual, prompt_ids: Sequence[Sequence[int]] | None, card: TaskCard) -> list[Segment]:
        """The segments of one view of each image and its prompt, which is by default that of the task."""
        image = Segment(pixels, captions.image_route(card.route_name))
        prompts = [card.prompt_ids] * max(len(image), 1) if prompt_ids is None else prompt_ids
        if prompt_ids is not None and len(prompts) != len(image):
            raise InputError(f"There are {len(prompts)} prompts for {len(image)} images.")
        texts = captions.prompt_segments(self.config, card.route_name, prompts)
        return [image, *(text[: len(image)].to(image.device) for text in texts)]
