"""What the encoder reads. Shapes: B samples, L positions, D width, H heads, T frames, S image side."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Modality = Literal["image", "text"]
Attend = Literal["full", "causal", "probe"]

SLOT, PAD = -1, -2
"""In `Segment.tokens`: the place of one of a tile's tokens, and padding."""


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy from ordinary host memory would make the host wait for the GPU."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Attributes(NamedTuple):
    """The eight flags that the `attribute` router sees, in the original's order."""

    input_has_image: bool
    input_has_text: bool
    target_has_image: bool
    target_has_text: bool
    is_image: bool
    is_text: bool
    is_target: bool
    is_causal: bool


@dataclass(frozen=True)
class Route:
    """Everything that may pick a segment's experts. It never depends on the segment's content."""

    task: str
    attributes: Attributes

    @classmethod
    def of(
        cls, task: str, modality: Modality, *, reads: tuple[Modality, ...], target: bool = False, causal: bool = False
    ) -> "Route":
        """The route of a `modality` segment in a task that `reads` those modalities and predicts text."""
        flags = ("image" in reads, "text" in reads, False, True, modality == "image", modality == "text")
        return cls(task, Attributes(*flags, is_target=target, is_causal=causal))

    @classmethod
    def of_words(cls, task: str) -> "Route":
        """The route of vocabulary entries and answers, which has the same flags in every task."""
        return cls.of(task, "text", reads=("image", "text"), target=True)

    @property
    def modality(self) -> Modality:
        return "image" if self.attributes.is_image else "text"


class EncodedImage(NamedTuple):
    """What a frozen image tower hands on. It stands in for the pixels, so that they are encoded only once."""

    pooled: Tensor
    """[B, F], before the projection."""
    keys_values: Tensor
    """[B, layers that text enters, 2, H, L, D / H]. It has no layers where no text is read with the image."""

    def to(self, device: torch.device | str) -> "EncodedImage":
        return EncodedImage(self.pooled.to(device), self.keys_values.to(device))


class States(NamedTuple):
    """A segment's hidden states where the frozen part of its tower ends: at a connector, or at the first experts."""

    states: Tensor
    """[B, L, D], or [B, T, L, D] where a connector's tower sees each frame by itself."""

    def to(self, device: torch.device | str) -> "States":
        return States(self.states.to(device))


class Tiles(NamedTuple):
    """All the pictures of each conversation, as the squares that a chat model reads. T is the most that a row has."""

    values: Tensor
    """Pixels [B, T, 3, S, S], or states [B, T, L, D] where the frozen part of the tower ends."""
    places: Tensor
    """[B, T, 4]: each tile's picture, row and column, counted from 1, and its frame in a clip. Every page and frame
    ends with a view of the whole, at row 0. Padding has picture 0."""

    @property
    def data(self) -> "Tensor | States":
        """As a segment holds them."""
        return self.values if self.values.dim() == 5 else States(self.values)

    def to(self, device: torch.device | str) -> "Tiles":
        return Tiles(self.values.to(device), self.places)

    def grids(self) -> list[list[list[tuple[int, int]]]]:
        """For each row, picture and page or frame: its rows and columns of tiles, or (0, 0) for one view."""
        found = []
        for places in self.places.tolist():
            pictures: dict[int, list[tuple[int, int]]] = {}
            for before, (picture, row, _, _) in zip([[0, 0, 0, 0], *places], places, strict=False):
                if picture and not row:
                    pictures.setdefault(picture, []).append((before[1], before[2]))
            found.append(list(pictures.values()))
        return found


Visual = Tensor | EncodedImage | States | Tiles
"""Images or clips: pixels, or what a frozen tower made of them."""


def first_tensor(data: Visual) -> Tensor:
    """A tensor with a row for each sample, on the device of the data."""
    return data if isinstance(data, Tensor) else data[0]


@dataclass(frozen=True)
class Segment:
    """A run of positions of one modality. Video is the image modality with several frames.

    A `full` position sees every `full` position of the sequence. A `causal` one also sees the causal positions of its
    group up to its own. A `probe` sees those strictly before its own, and itself; nothing else sees a probe.
    """

    data: Visual
    """Token ids [B, L], or normalised pixels [B, 3, S, S] or [B, T, 3, S, S], or what frozen layers made of
    either. Once embedded, vectors [B, L, D]."""
    route: Route
    attend: Attend = "full"
    real: Tensor | None = None
    """The padding mask [B, L], false on padding. By default there is none."""
    positions: Tensor | None = None
    """[B, L] token positions or [B, T] frame positions. By default they count from 0."""
    groups: Tensor | None = None
    """[B, L]. Texts packed behind one image, and beams, are groups that do not see one another."""
    read: Tensor | None = None
    """[B, L], true where a prediction is made. A sequence with none is pooled to one feature."""
    classes: Tensor | None = None
    """[B], the class that each target text names, which picks its label prompt."""
    tokens: Tensor | None = None
    """[B, L]: the text in which a connector's tiles stand, with `SLOT` and `PAD`. By default each frame is one view,
    as the chat template shows it."""
    tiles: Tensor | None = None
    """[B, T], false on the blank frames that fill up a row, which the tower then skips."""

    @property
    def modality(self) -> Modality:
        return self.route.modality

    def __len__(self) -> int:
        return self.batch

    @property
    def batch(self) -> int:
        """The number of rows. Unlike `len`, it stays symbolic while a graph is traced."""
        return first_tensor(self.data).shape[0]

    @property
    def length(self) -> int:
        """The number of positions of a text, or of any segment that has been embedded."""
        data = self.data
        return data.keys_values.shape[-2] if isinstance(data, EncodedImage) else first_tensor(data).shape[1]

    @property
    def device(self) -> torch.device:
        return first_tensor(self.data).device

    def __getitem__(self, rows: slice | Tensor) -> "Segment":
        return self._map(lambda tensor: tensor[rows])

    def to(self, device: torch.device | str) -> "Segment":
        """`read` and `tiles` stay where they are: counting them on a GPU would make the host wait."""
        return replace(self._map(lambda tensor: to_device(tensor, device)), read=self.read, tiles=self.tiles)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Segment":
        changed: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, EncodedImage | States):
                changed[field.name] = type(value)(*map(change, value))
            elif isinstance(value, Tensor):
                changed[field.name] = change(value)
        return replace(self, **changed)


class Whole(NamedTuple):
    """What a rank must know of the batch of which it has some rows."""

    rows: tuple[int, ...]
    """How many each rank has."""
    predictions: int
    labels: Tensor


@dataclass(frozen=True)
class Batch:
    """Input sequences, the targets that they are compared with, and the right answers."""

    inputs: tuple[Segment, ...]
    targets: Segment | None
    """A text per candidate. None stands for the `tied` word table."""
    labels: Tensor
    """[B] target indices or [B, targets] probabilities; [B, L] indices where a segment has `read`."""
    paired: bool = False
    """Whether target i belongs to input i, as in retrieval, rather than to all inputs."""
    offsets: Tensor | None = None
    """[targets], added to the logits to correct for candidates that were sampled."""
    whole: Whole | None = None

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, rows: slice | Tensor) -> "Batch":
        return replace(
            self,
            inputs=tuple(segment[rows] for segment in self.inputs),
            targets=self.targets[rows] if self.paired and self.targets is not None else self.targets,
            labels=self.labels[rows],
        )

    @property
    def routes(self) -> list[Route]:
        return [segment.route for segment in (*self.inputs, self.targets) if segment is not None]

    @property
    def predictions(self) -> int:
        reads = [segment.read for segment in self.inputs if segment.read is not None]
        return sum(int(read.sum()) for read in reads) if reads else len(self)

    def answers(self) -> Tensor:
        """The labels with one row per prediction, in the order of the model's features."""
        reads = [segment.read for segment in self.inputs if segment.read is not None]
        if not reads:
            return self.labels
        places = torch.cat(reads, dim=1).flatten().nonzero()[:, 0]
        return self.labels.flatten(0, 1).index_select(0, to_device(places, self.labels.device))

    def split(self, parts: int) -> list["Batch"]:
        """Microbatches of near-equal size, some of them empty if there are too few rows."""
        return [self[rows] for rows in share_out(len(self), parts)]

    def to(self, device: torch.device | str) -> "Batch":
        return replace(
            self,
            inputs=tuple(segment.to(device) for segment in self.inputs),
            targets=None if self.targets is None else self.targets.to(device),
            labels=to_device(self.labels, device),
            offsets=None if self.offsets is None else to_device(self.offsets, device),
            whole=None if self.whole is None else self.whole._replace(labels=to_device(self.whole.labels, device)),
        )


def share_out(count: int, parts: int) -> list[slice]:
    """Near-equal runs of `count` rows."""
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
