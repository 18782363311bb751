"""The architecture, as plain frozen values. Our own models, the original's and pretrained ones all fit it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from uniperceiver.errors import InputError, suggest
from uniperceiver.layers.head import Pool
from uniperceiver.model.cards import Media, TaskCard
from uniperceiver.moe.capacity import Priority
from uniperceiver.moe.mlp import Activation
from uniperceiver.segments import Modality, Route

BASE = "base"
"""The task name under which a starting model's own abilities stay available."""
MODALITIES: tuple[Modality, ...] = ("image", "text")

_RELATED = {
    "classification": "retrieval",
    "retrieval": "classification",
    "vqa": "caption",
    "fields": "vqa",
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
    width: int = 0
    """0 for that of the model. So are `heads`."""
    heads: int = 0
    kv_heads: int = 0
    """Heads of keys and values, each shared by a group of queries; 0 for as many as `heads`."""
    head_width: int = 0
    """0 for `width` / `heads`."""
    norm: Literal["layer", "rms"] = "layer"
    bias: bool = True
    rotary: tuple[float, ...] = ()
    """The frequencies of rotary positions, `head_width` / 2 of them. With none, positions come from a table."""


class Shape(NamedTuple):
    """A tower's sizes, with the defaults filled in."""

    width: int
    heads: int
    kv_heads: int
    head_width: int

    @property
    def qkv(self) -> tuple[int, int, int]:
        """The rows of the queries, keys and values in the packed projection."""
        return self.heads * self.head_width, self.kv_heads * self.head_width, self.kv_heads * self.head_width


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
    connector: int = 0
    """Above 0, the tower ends where text begins, and squares of this many patches a side become text tokens."""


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
    untied: bool = False
    """Whether words are scored by a table of their own, rather than by their embeddings."""


@dataclass(frozen=True)
class ChatConfig:
    """The chat template's ids for one exchange: opening, (before_image, image, after_image) per frame, prompt, closing.

    With these a model can be asked without its tokenizer. The template's last token is `TextConfig.marker_id`,
    from which every answer starts.
    """

    opening: tuple[int, ...] = ()
    before_image: tuple[int, ...] = ()
    after_image: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    reply_prefix: str = ""
    """What the template puts before the text of an answer, such as a space."""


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
    """The gated experts."""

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
    base: bool = False
    """Whether experts are differences from a weight that all routes share, with a `TableGate`. False gives the
    paper's whole experts and gate, which models stored without this field have."""
    rank: int = 0
    """Above 0, they are low-rank differences."""
    towers: tuple[str, ...] = ("shared",)
    """The towers that have experts."""
    stages: tuple[tuple[str, ...], ...] = ()
    """The tasks that were taught to a starting model, run by run. Each run adds gates and `num_experts` experts, and
    a task of no run uses the base weights alone. With no stages, one set of experts serves all tasks."""
    text_only: tuple[str, ...] = ()
    """The tasks that leave the segment of their pictures to the base weights."""
    ranks: tuple[int, ...] = ()
    """That of each stage's experts. Those that are not listed have `rank`."""
    apart: tuple[int, ...] = ()
    """The stages that have no gates on the experts of earlier ones."""

    @property
    def by_token(self) -> bool:
        return self.router in ("token", "context")

    @property
    def merges(self) -> bool:
        return self.router != "none" and not self.by_token

    @property
    def has_base(self) -> bool:
        return self.base or self.rank > 0

    @property
    def total(self) -> int:
        """The experts of one projection, over all stages."""
        return self.num_experts * max(len(self.stages), 1)

    def rank_of(self, stage: int) -> int:
        return self.ranks[stage] if stage < len(self.ranks) else self.rank

    def stages_of(self, task: str) -> list[int]:
        """The stages whose gates decide for a task."""
        return [stage for stage, tasks in enumerate(self.stages) if task in tasks] if self.stages else [0]

    def apply_to(self, route: Route) -> bool:
        """False for a route that uses the base weights alone."""
        return bool(self.stages_of(route.task)) and not (route.modality == "image" and route.task in self.text_only)

    def route_key(self, route: Route) -> str:
        """Equal for the routes that get the same weights."""
        if not self.apply_to(route):
            return BASE
        if self.router == "task":
            return f"{route.task}:{'target' if route.attributes.is_target else 'input'}"
        return f"{route.task}:" * bool(self.stages) + (
            route.modality if self.router == "modality" else "".join(str(int(flag)) for flag in route.attributes)
        )

    def folded_key(self, route: Route, tower: str) -> str:
        """What `folded` calls the weights of a route in a tower."""
        return self.route_key(route) if tower == "shared" else f"{tower}/{self.route_key(route)}"

    def folded_in(self, tower: str) -> list[str]:
        """The entries of `folded` that belong to a tower, in the order of its weights."""
        return [
            key for key in self.folded if tower == next((t for t in MODALITIES if key.startswith(f"{t}/")), "shared")
        ]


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
    chat: ChatConfig | None = None
    """For a model that follows instructions. It writes its answers, where others choose among given ones."""

    def side(self, modality: str) -> ImageConfig | TextConfig:
        return self.image if modality == "image" else self.text

    def tower_name(self, modality: str) -> str:
        return "shared" if self.side(modality).tower is None else modality

    def tower(self, modality: str) -> TowerConfig:
        return self.side(modality).tower or self.shared

    def shape(self, modality: str) -> Shape:
        tower = self.tower(modality)
        width, heads = tower.width or self.width, tower.heads or self.heads
        return Shape(width, heads, tower.kv_heads or heads, tower.head_width or width // heads)

    @property
    def features(self) -> int:
        """The width of the space where inputs meet targets."""
        return self.feature_width or self.width

    @property
    def text_reads_images(self) -> bool:
        """False for towers that never meet, as CLIP's, which only compare their pooled features."""
        return bool(self.image.connector) or self.shape("image")[2:] == self.shape("text")[2:]

    @property
    def tile_tokens(self) -> int:
        """How many tokens a connector makes of one square."""
        return (self.image.size // self.image.patch // self.image.connector) ** 2

    def generates(self, kind: str) -> bool:
        """Whether a kind of task is done token by token. A chat model answers and classifies in that way too."""
        return kind == "caption" or (self.chat is not None and kind in ("vqa", "classification", "fields"))

    def pooled_width(self, modality: str) -> int:
        return self.shape(modality).width * (2 if self.side(modality).pool == "lead_mean" else 1)

    def first_layer(self, route: Route) -> int:
        first, flags = self.side(route.modality).first_layer, route.attributes
        return max(first, self.text.target_first_layer) if flags.is_target and flags.is_text else first

    def runs_on(self, modality: Modality, layer: int) -> Modality:
        """Whose weights a modality uses in a layer. Past a connector, an image is in the text tower."""
        return "text" if self.image.connector and layer >= self.text.first_layer else modality

    def modalities_in(self, layer: int) -> list[Modality]:
        """Those whose towers have this layer."""
        entered = [modality for modality in MODALITIES if self.side(modality).first_layer <= layer]
        return [modality for modality in entered if self.runs_on(modality, layer) == modality]

    def has_experts(self, layer: int, modality: Modality | None = None) -> bool:
        """Whether that modality's tower, or any, has experts in a layer."""
        experts, present = self.experts, [each for each in self.modalities_in(layer) if modality in (None, each)]
        routed = experts.router != "none" and layer in experts.layers
        return routed and any(self.tower_name(each) in experts.towers for each in present)

    def expert_tower(self, route: Route, layer: int) -> str | None:
        """The name of the tower in which a route meets experts in a layer, if it does."""
        tower = self.runs_on(route.modality, layer)
        return self.tower_name(tower) if self.first_layer(route) <= layer and self.has_experts(layer, tower) else None

    def serves(self, route: Route) -> bool:
        """False for a route whose weights a folded model has left out."""
        towers = filter(None, (self.expert_tower(route, layer) for layer in range(self.depth)))
        return not self.experts.folded or all(self.experts.folded_key(route, t) in self.experts.folded for t in towers)

    def states_layer(self, modality: Modality) -> int | None:
        """The layer that `States` enter: the tower's first with experts, or else that after an image's connector."""
        after = self.text.first_layer if modality == "image" and self.image.connector else None
        return next((layer for layer in range(self.depth) if self.has_experts(layer, modality)), after)

    def prompted_labels(self) -> tuple[str, ...]:
        """The classes that the label and FC prompts belong to, where their names are known."""
        return next((card.labels for card in self.tasks if card.class_prompts), ())

    def card(
        self, kind: str, media: Media = "image", name: str | None = None, labels: Collection[str] | None = None
    ) -> TaskCard:
        """The best way that this model has to do a `kind` of task on `media`, or to do it as the task `name` would.

        Of several tasks that would answer differently, the `labels` that are asked about must single one out.
        """
        cards, by_task = self.cards(kind, media, name), self.experts.router == "task" or bool(self.experts.stages)
        if labels:
            knowing = [card for card in cards if set(labels) <= set(card.labels)]
            cards = [card for card in knowing if set(labels) == set(card.labels)] or knowing or cards
        ways = {(by_task and card.route_name, card.prompt, None if labels else card.labels) for card in cards}
        if len(ways) > 1 and cards[0].name != BASE:
            raise InputError(
                f"The model has several tasks for {kind}: {', '.join(card.name for card in cards)}. "
                "Choose one with --as, or with task= in Python."
            )
        return cards[0]

    def cards(self, kind: str, media: Media = "image", name: str | None = None) -> list[TaskCard]:
        """The tasks that suit best, the newest first.

        Images and clips stand in for one another, and a related task lends its route and temperature. A model that
        was trained on none of these still gets a card, so that it can be tried zero-shot.
        """
        if name is None:
            candidates = [card for card in self.tasks if card.kind in (kind, _RELATED.get(kind))]
        elif not (candidates := [card for card in self.tasks if card.name == name]):
            raise InputError(f"The model has no task called {name!r}. {suggest(name, (c.name for c in self.tasks))}")
        if not candidates:
            return [TaskCard(kind, kind, media, max_length=self.text.max_length)]

        def distance(card: TaskCard) -> tuple[bool, ...]:
            return card.kind != kind, card.kind != _RELATED.get(kind), card.name == BASE, card.media != media

        def lent(card: TaskCard) -> TaskCard:
            unlabelled = replace(
                card, labels=(), label_texts=(), template="{}", class_prompts=False, prompt="", prompt_ids=()
            )
            return replace(unlabelled, kind=kind, temperature=card.temperature_name)

        least = min(map(distance, candidates))
        return [card if card.kind == kind else lent(card) for card in candidates if distance(card) == least]

    def check(self) -> None:
        """Refuse values that do not fit together."""
        image, text, experts, prompts = self.image, self.text, self.experts, self.prompts
        sizes = [self.width, self.heads, image.size, image.patch, image.max_frames, text.vocab_size, text.max_length]
        lengths = [self.feature_width, image.lead_tokens, text.lead_tokens, text.end_id, text.marker_id, text.lead_id]
        lengths += [prompts.input_length, prompts.target_length, prompts.target_tokens, prompts.classes]
        counts = [self.depth, experts.num_experts, experts.top_k]
        if min(sizes + counts) < 1 or min(lengths) < 0 or max(sizes + lengths) > 2**22 or max(counts) > 1024:
            raise InputError("Impossible model: one of its sizes is below 1, or far too large.")
        towers = [self.tower("image"), self.tower("text")]
        if any(not 0 <= size <= 2**22 for t in towers for size in (t.width, t.heads, t.kv_heads, t.head_width)):
            raise InputError("Impossible model: one of a tower's sizes is negative, or far too large.")
        shapes, rotary = [self.shape("image"), self.shape("text")], any(tower.rotary for tower in towers)
        rules = [
            (all(0 < self.tower(side).mlp_ratio < 1000 for side in ("image", "text")), "an MLP has no usable width"),
            (all(re.fullmatch(r"[\w-]+", name) for name in self.temperatures),
             "the name of a TEMPERATURE may hold only letters, digits, _ and -"),
            *((tower.head_width or shape.width % shape.heads == 0,
               f"the width {shape.width} is not a multiple of the {shape.heads} heads")
              for tower, shape in zip(towers, shapes, strict=True)),
            (all(shape.heads % shape.kv_heads == 0 for shape in shapes), "the key-value heads do not divide the heads"),
            (not towers[0].rotary and 2 * len(towers[1].rotary) in (0, shapes[1].head_width),
             "rotary positions belong to a text tower, with a frequency for each pair of a head's values"),
            (not rotary or (self.captions == "next_token" and self.lead == "learned"),
             "rotary positions need CAPTIONS next_token and LEAD learned"),
            (not image.connector or (image.tower and text.tower and image.first_layer < text.first_layer
                                     and image.size // image.patch % image.connector == 0),
             f"a connector needs two towers, and a side of patches that {image.connector} divides"),
            (self.chat is None or image.connector, "a chat template needs a connector"),
            (shapes[0] == shapes[1] and shapes[0].width == self.width and not image.connector
             or not (prompts.input_length or prompts.target_length or self.share_embed_norm or self.lead != "learned"),
             "deep prompts, a shared embedding norm and LEAD need towers of one shape that share attention"),
            (experts.router != "context" or all(shape.qkv[2] == shape.width for shape in shapes),
             "the context router needs values as wide as the model"),
            (not (experts.by_token and (experts.rank or experts.towers != ("shared",))),
             f"the {experts.router} router works in the shared tower only, with RANK 0"),
            (all(0 < rank <= 4096 for rank in experts.ranks), f"stages cannot have the ranks {list(experts.ranks)}"),
            (0 <= experts.rank <= 4096 and (experts.rank or experts.folded or not experts.stages),
             f"experts cannot have the rank {experts.rank}"),
            (image.size >= image.patch, f"the image size {image.size} is below the patch size {image.patch}"),
            (experts.router == "none" or experts.top_k <= experts.num_experts,
             f"top-k is {experts.top_k}, with only {experts.num_experts} experts"),
            (not (experts.merges and experts.has_base and experts.gate_activation),
             "MOE.GATE_ACTIVATION belongs to the paper's gate, which needs MOE.BASE false and no MOE.RANK"),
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
        for modality in ("text",) if image.connector else ("image", "text"):
            fits = self.tower(modality).projection or self.pooled_width(modality) == self.features
            rules.append((fits, f"{modality} features need a projection to reach the feature width"))
        for holds, problem in rules:
            if not holds:
                raise InputError(f"Impossible model: {problem}.")
