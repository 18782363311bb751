"""The architecture, as plain frozen values. Our own models, published ones and pretrained towers all fit it."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from uniperceiver.errors import InputError, suggest
from uniperceiver.layers.head import Pool
from uniperceiver.model.cards import Media, TaskCard
from uniperceiver.moe.capacity import Priority
from uniperceiver.moe.mlp import Activation
from uniperceiver.segments import Modality, Route

_RELATED = {
    "classification": "retrieval",
    "retrieval": "classification",
    "vqa": "caption",
    "text_classification": "masked_words",
}


@dataclass(frozen=True)
class TowerConfig:
    """One set of block weights, with the head that follows them."""

    mlp_ratio: float = 4.0
    activation: Activation = "gelu"
    norm_eps: float = 1e-5
    layer_scale: float = 0.0
    """The initial layer scale; 0 for none."""
    final_norm: bool = True
    projection: bool = True
    norm_after_pool: bool = False
    """Whether a mean is taken before the final norm, as timm's `fc_norm` does."""
    gated_mlp: bool = False
    sub_norm: bool = False
    """A norm over the MLP's inner width."""
    activation_dropout: float = 0.0


@dataclass(frozen=True)
class ImageConfig:
    size: int = 224
    patch: int = 16
    max_frames: int = 8
    position_scale: float = 1.0
    """Stretches the sine table that positions start from."""
    normalize_memory: bool = False
    """Whether text reads this tower's keys and values normalised per head."""
    tower: TowerConfig | None = None
    """Its own weights, in which images see no text. None uses the shared ones."""
    first_layer: int = 0
    lead_tokens: int = 1
    embed_norm: bool = True
    pool: Pool = "lead"
    feature_dropout: float = 0.0
    """Dropout on the pooled feature, before its projection."""


@dataclass(frozen=True)
class TextConfig:
    vocab_size: int = 49411
    max_length: int = 512
    end_id: int = 49407
    marker_id: int = 49410
    """The probe and the mask, and what `next_token` captions start from."""
    lead_id: int = 0
    """The token that opens a sequence when `ModelConfig.lead` is `token`."""
    causal: bool = False
    """Whether every text is read left to right, as a causal language model needs."""
    tower: TowerConfig | None = None
    first_layer: int = 0
    target_first_layer: int = 0
    """Where target texts enter, if that is later. At `depth` they are pooled straight from their embeddings."""
    lead_tokens: int = 1
    embed_norm: bool = True
    pool: Pool = "lead"
    feature_dropout: float = 0.0


@dataclass(frozen=True)
class TokenConfig:
    """What only the `token` and `context` routers have."""

    mlp_ratio: float = 0.0
    """Each expert's inner width over the model's; 0 for that of a dense MLP."""
    shared_experts: int = 0
    shared_gate: bool = False
    noise: float = 0.0
    random_routing: bool = False
    capacity: Literal["dropless", "factor", "global", "padded"] = "dropless"
    capacity_factor: float = 1.0
    min_capacity: int = 4
    priority: Priority = "auto"
    padding_period: int = 20
    padding_history: int = 5


@dataclass(frozen=True)
class ExpertConfig:
    """The gated experts of the shared tower."""

    router: Literal["none", "attribute", "modality", "task", "token", "context"] = "none"
    num_experts: int = 8
    top_k: int = 2
    layers: tuple[int, ...] = ()
    attention: bool = True
    mlp: bool = True
    share_mlp_decision: bool = True
    gate_activation: bool = False
    noise: float = 1.0
    merge_in_half: bool = False
    tasks: tuple[str, ...] = ()
    """The names that the `task` router knows."""
    token: TokenConfig = TokenConfig()
    folded: tuple[str, ...] = ()
    """In a folded model, the `route_key` of each dense weight that has taken the place of the gates and experts."""

    @property
    def by_token(self) -> bool:
        return self.router in ("token", "context")

    def route_key(self, route: Route) -> str:
        """Equal for the routes that this router cannot tell apart."""
        if self.router == "task":
            return f"{route.task}:{'target' if route.attributes.is_target else 'input'}"
        return route.modality if self.router == "modality" else "".join(str(int(flag)) for flag in route.attributes)


@dataclass(frozen=True)
class PromptConfig:
    """Parameters added for prompt tuning. Lengths are in positions."""

    input_length: int = 0
    """Deep prompts: extra keys and values in every layer."""
    target_length: int = 0
    shared: bool = False
    """Whether targets use the inputs' deep prompts."""
    target_tokens: int = 0
    """Vectors that follow the lead of every target."""
    classes: int = 0
    """The number of classes that `label` and `fc` cover."""
    label: bool = False
    """A vector per class that follows the lead of its name."""
    fc: bool = False
    """A linear classifier added to the similarities."""
    marker: bool = False
    """A vector added to the marker token."""


@dataclass(frozen=True)
class ModelConfig:
    width: int = 768
    depth: int = 12
    heads: int = 12
    feature_width: int = 0
    """The width of the space where inputs meet targets; 0 for `width`."""
    shared: TowerConfig = TowerConfig()
    image: ImageConfig = ImageConfig()
    text: TextConfig = TextConfig()
    experts: ExpertConfig = ExpertConfig()
    prompts: PromptConfig = PromptConfig()
    lead: Literal["learned", "marker", "token"] = "learned"
    """What opens a sequence: its modality's learned rows, the marker with no position, or `text.lead_id`."""
    share_embed_norm: bool = False
    captions: Literal["probe", "next_token"] = "next_token"
    vocabulary: Literal["tied", "encoded"] = "tied"
    temperatures: tuple[str, ...] = ("caption", "classification", "retrieval")
    initial_temperature: float = 0.07
    max_logit_scale: float = 100.0
    dropout: float = 0.0
    drop_path: float = 0.0
    constant_drop_path: bool = False
    """Whether every layer has the full rate, rather than a ramp from 0."""
    tasks: tuple[TaskCard, ...] = ()

    def check(self) -> None:
        """Refuse values that do not fit together."""
        image, text, experts, prompts = self.image, self.text, self.experts, self.prompts
        sizes = [self.width, self.heads, image.size, image.patch, image.max_frames, text.vocab_size, text.max_length]
        lengths = [self.feature_width, image.lead_tokens, text.lead_tokens, text.end_id, text.marker_id, text.lead_id]
        lengths += [prompts.input_length, prompts.target_length, prompts.target_tokens, prompts.classes]
        counts = [self.depth, experts.num_experts, experts.top_k]
        if min(sizes + counts) < 1 or min(lengths) < 0 or max(sizes + lengths) > 2**22 or max(counts) > 1024:
            raise InputError("Impossible model: one of its sizes is below 1, or far too large.")
        rules = [
            (all(0 < self.tower(side).mlp_ratio < 1000 for side in ("image", "text")), "an MLP has no usable width"),
            (all(re.fullmatch(r"[\w-]+", name) for name in self.temperatures),
             "the name of a TEMPERATURE may hold only letters, digits, _ and -"),
            (self.width % self.heads == 0, f"the width {self.width} is not a multiple of the {self.heads} heads"),
            (image.size >= image.patch, f"the image size {image.size} is below the patch size {image.patch}"),
            (experts.router == "none" or experts.top_k <= experts.num_experts,
             f"top-k is {experts.top_k}, with only {experts.num_experts} experts"),
            (not (experts.by_token and (experts.folded or not experts.mlp)),
             f"the {experts.router} router needs MLP experts, and cannot be folded"),
            (0 <= experts.token.mlp_ratio < 1000 and 0 <= experts.token.shared_experts <= 1024,
             "a token expert has no usable width"),
            (all(0 <= layer < self.depth for layer in experts.layers),
             f"the expert layers {list(experts.layers)} must lie between 0 and {self.depth - 1}"),
            (0 <= image.first_layer < self.depth and 0 <= text.first_layer < self.depth,
             f"a modality's first layer must lie between 0 and {self.depth - 1}"),
            (text.target_first_layer <= self.depth, f"targets cannot enter after layer {self.depth}"),
            (max(text.end_id, text.marker_id, text.lead_id) < text.vocab_size,
             "the end, marker or lead token is not in the vocabulary"),
            (text.pool not in ("lead_mean", "attention"), f"text cannot be pooled by {text.pool}"),
            (image.tower is not None or (image.pool not in ("lead_mean", "attention") and not image.normalize_memory),
             "pooling by lead_mean or attention, and normalised memory, need an image tower of its own"),
            (all(side.lead_tokens or "lead" not in side.pool for side in (image, text)),
             "a modality with no lead token cannot be pooled at its lead"),
            (not (text.causal or text.target_first_layer == self.depth) or text.pool != "lead",
             "the lead does not see a text that is causal or skips every layer; pool by last or mean"),
            (not self.share_embed_norm or (image.embed_norm and text.embed_norm),
             "sharing the embedding norm needs both modalities to have one"),
            (not (self.prompts.label or self.prompts.fc) or self.prompts.classes > 0,
             "label and FC prompts need a classification task"),
        ]  # fmt: skip
        for modality in ("image", "text"):
            fits = self.tower(modality).projection or self.pooled_width(modality) == (self.feature_width or self.width)
            rules.append((fits, f"{modality} features need a projection to reach the feature width"))
        for holds, problem in rules:
            if not holds:
                raise InputError(f"Impossible model: {problem}.")

    def side(self, modality: str) -> ImageConfig | TextConfig:
        return self.image if modality == "image" else self.text

    def tower_name(self, modality: str) -> str:
        return "shared" if self.side(modality).tower is None else modality

    def tower(self, modality: str) -> TowerConfig:
        return self.side(modality).tower or self.shared

    def pooled_width(self, modality: str) -> int:
        return self.width * (2 if self.side(modality).pool == "lead_mean" else 1)

    def first_layer(self, route: Route) -> int:
        first = self.side(route.modality).first_layer
        return (
            max(first, self.text.target_first_layer)
            if route.attributes.is_target and route.attributes.is_text
            else first
        )

    def modalities_in(self, layer: int) -> list[Modality]:
        both: tuple[Modality, ...] = ("image", "text")
        return [modality for modality in both if self.side(modality).first_layer <= layer]

    def has_experts(self, layer: int) -> bool:
        shared = any(self.tower_name(modality) == "shared" for modality in self.modalities_in(layer))
        return shared and self.experts.router != "none" and layer in self.experts.layers

    def prompted_labels(self) -> tuple[str, ...]:
        """The classes that the label and FC prompts belong to, where their names are known."""
        return next((card.labels for card in self.tasks if card.class_prompts), ())

    def card(self, kind: str, media: Media = "image", name: str | None = None) -> TaskCard:
        """The best way that this model has to do a `kind` of task on `media`, or to do it as the task `name` would.

        Images and clips stand in for one another, and a related task lends its route and temperature. A model that
        was trained on none of these still gets a card, so that it can be tried zero-shot.
        """
        if name is None:
            candidates = [card for card in self.tasks if card.kind in (kind, _RELATED.get(kind))]
        elif not (candidates := [card for card in self.tasks if card.name == name]):
            raise InputError(f"The model has no task called {name!r}. {suggest(name, (c.name for c in self.tasks))}")
        if not candidates:
            return TaskCard(kind, kind, media, max_length=self.text.max_length)
        best = min(candidates, key=lambda card: (card.kind != kind, card.media != media))
        if best.kind == kind:
            return best
        unlabelled = replace(best, labels=(), label_texts=(), template="{}", class_prompts=False)
        return replace(unlabelled, kind=kind, temperature=best.temperature_name)
