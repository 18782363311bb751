"""What every task is, and what it has in a run."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from uniperceiver import comm
from uniperceiver.data import Need, Record, Source, read_records
from uniperceiver.data.sampling import Pool
from uniperceiver.data.table import RecordTable
from uniperceiver.errors import InputError
from uniperceiver.inputs.augment import Augment
from uniperceiver.inputs.media_files import is_video
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import Features, Media, ModelConfig, TaskCard
from uniperceiver.parallel import together
from uniperceiver.progress import track
from uniperceiver.segments import Batch, Route, Segment
from uniperceiver.tasks.frozen import Frozen
from uniperceiver.tasks.visuals import TileLoader, Visual, VisualLoader

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Cache:
    """What is kept of the work of frozen layers."""

    frozen: Frozen | None = None
    images: Mapping[str, VisualLoader] = field(default_factory=dict)
    """In a run, by task name: a loader that gives what a frozen tower made of each file, in place of its pixels."""

    def texts(self, texts: Segment) -> Segment:
        return texts if self.frozen is None else self.frozen.texts(texts)

    def pictures(self, image: Segment) -> Segment:
        return image if self.frozen is None else self.frozen.pictures(image)

    def apply(self, batch: Batch) -> Batch:
        targets = None if batch.targets is None else self.texts(batch.targets)
        return replace(batch, inputs=(self.pictures(batch.inputs[0]), *batch.inputs[1:]), targets=targets)


@dataclass(frozen=True)
class TaskOptions:
    """How a task is trained and scored. Unlike its card, this is not stored with the model."""

    label_smoothing: float = 0.0
    augment: Augment = Augment()
    mixup: float = 0.0
    cutmix: float = 0.0
    mix_probability: float = 1.0
    mix_switch: float = 0.5
    random_frame_offset: bool = False
    candidates: int = 1024
    captions_per_image: int = 5
    mask_rate: float = 0.15
    max_answers: int = 3000
    eval_batch_size: int = 32
    extra_metrics: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    """Times 100 where papers print them so, and `n`, the number of samples."""
    predictions: list[dict[str, Any]] = field(default_factory=list)
    summary: str = ""
    """What a person should know besides the scores."""
    raw: Sequence[Any] = ()
    """The model's outputs before they were judged, from a task that is calibrated on them."""


def media_of(records: Sequence[Record]) -> Media:
    """`video` if any record names one."""
    files = [file for record in records for file in record.files]
    return "video" if any(map(is_video, files)) else "image" if files else "text"


class Task(ABC):
    """Subclasses say which records they need, make a `Batch` of them, and evaluate.

    `batch` runs in loader processes and draws from the ambient generators, which the caller has seeded.
    """

    need: ClassVar[Need]
    main_metric: ClassVar[str]
    """The metric, higher for better, by which the best model is kept."""
    reads_image_with_text: ClassVar[bool] = False
    """Whether text attends to the image, rather than meeting only its pooled feature."""
    replies_in_words: ClassVar[bool] = False

    def __init__(
        self, card: TaskCard, config: ModelConfig, processor: UniPerceiverProcessor, options: TaskOptions | None = None
    ) -> None:
        self.card, self.config, self.tokenizer = card, config, processor.tokenizer
        self.options = options or TaskOptions()
        self.visuals = VisualLoader(processor.image_format, card, self.options.augment)
        if self.replies_in_words and config.chat:
            most = config.text.max_length // config.tile_tokens
            self.visuals = TileLoader(processor.image_format, card, self.options.augment, most)
        self.group: comm.Group = None
        """The ranks that share out an evaluation."""
        self.cache = Cache()

    def for_evaluation(self, group: comm.Group, cache: Cache) -> Self:
        """A copy whose `evaluate` shares out its batches over `group`, and reads from the `cache` what that holds."""
        task = copy.copy(self)
        task.group, task.cache, task.visuals = group, cache, cache.images.get(self.card.name, self.visuals)
        return task

    def through_tower(self, visuals: Sequence[Visual]) -> list[Visual]:
        """With the frozen tower's output in place of pixels, as far as this task can start from that."""
        frozen, reads, layer = self.cache.frozen, self.reads_image_with_text, self.config.states_layer("image") or 0
        if frozen is None or (reads and layer > self.config.text.first_layer):
            return list(visuals)
        return frozen.visuals(visuals, self.card.route_name, with_keys=reads)

    @classmethod
    def read(cls, source: Source) -> list[Record]:
        return read_records(source, cls.need)

    @classmethod
    def find_labels(cls, records: Sequence[Record], options: TaskOptions) -> tuple[str, ...]:
        """The classes or answers to choose among, where the config lists none."""
        if cls.need not in ("label", "labelled_text"):  # Captioned data may have a column of labels too.
            return ()
        return tuple(sorted({record.label for record in records if record.label is not None}))

    @classmethod
    def texts(cls, card: TaskCard, records: Sequence[Record]) -> Iterator[str]:
        """The text that a new tokenizer learns from."""
        for record in records:
            yield from (*record.captions, *record.texts, *record.answers, record.question or "")
        # Labels come up in every step, so they deserve short spellings however rare they are in the rest.
        yield from [card.template, *(card.label_texts or card.labels)] * 100

    def samples(self, records: Sequence[Record]) -> Sequence[Record]:
        """What training draws its batches from."""
        return records

    @abstractmethod
    def batch(self, records: Sequence[Record], visuals: Visual | None) -> Batch:
        """A training batch, with a row per record. `visuals` has one view of each record's file, if they have files.

        In a distributed run, the views of other ranks' rows are blank.
        """

    @property
    def mixed_rows(self) -> int:
        """How many neighbouring rows `mix` blends."""
        return 1

    def mix(self, batch: Batch, keys: Sequence[tuple[object, ...]]) -> Batch:
        """Augment across samples. There is a key for the randomness of each run of `mixed_rows` rows."""
        return batch

    @property
    def has_routes(self) -> bool:
        """A user's own task need not define `routes`."""
        return type(self).routes is not Task.routes

    def routes(self) -> list[Route]:
        """All that its predictions use, for folding."""
        raise InputError(f"The task {self.card.name} cannot be folded: {type(self).__name__} does not define `routes`.")

    def loss(self, model: UniPerceiver, features: Features, batch: Batch) -> Tensor:
        """The mean over the batch's predictions."""
        classes = None if batch.targets is None else batch.targets.classes
        logits = model.similarity(
            features.inputs, features.targets, self.card.temperature_name, classes, self.card.name
        )
        logits = logits if batch.offsets is None else logits + batch.offsets
        return F.cross_entropy(logits, batch.answers(), label_smoothing=self.options.label_smoothing)

    @abstractmethod
    def evaluate(self, model: UniPerceiver, records: Sequence[Record]) -> Evaluation:
        """Score every record. The model is in evaluation mode, with gradients off."""

    def shifted(self, image: Segment) -> Segment:
        """The image segment of a training batch, with its frames at a random time if the task asks for that."""
        if not (self.options.random_frame_offset and isinstance(image.data, Tensor)):
            return image
        count, frames = image.data.shape[:2]
        offset = torch.randint(self.config.image.max_frames - self.card.clips.frames + 1, ())
        positions = torch.arange(frames).repeat(count, 1) if image.positions is None else image.positions
        return replace(image, positions=positions + offset)

    def training_image(self, visuals: Visual | None, route: Route) -> Segment:
        assert visuals is not None
        return self.shifted(Segment(visuals, route))

    def text(self, texts: Iterable[str], route: Route) -> Segment:
        """Whole texts, cut to the task's length."""
        ids, real = self.tokenizer.pad([self.tokenizer.encode(text) for text in texts], self.card.max_length)
        return Segment(ids, route, real=real)

    def encode_texts(self, model: UniPerceiver, texts: Segment) -> Tensor:
        """The features [n, F] of any number of texts."""
        size = 8 * self.options.eval_batch_size
        parts = (self.cache.texts(texts[at : at + size]) for at in range(0, len(texts), size))
        return torch.cat([model.encode([part.to(model.device)]) for part in parts])

    def map_batches(
        self, items: Sequence[Item], run: Callable[[Sequence[Item]], Result], size: int | None = None
    ) -> list[Result]:
        """What `run` gives for each batch of an evaluation, in order. Tensors in it should be on the CPU.

        The ranks share out the batches and all get every result. One that is left without a batch runs the last
        again, since others may need its weights, and that result is not counted.
        """
        size, rank, ranks = size or self.options.eval_batch_size, comm.rank(self.group), comm.size(self.group)
        starts, own = range(0, len(items), size), []
        rounds = range(0, len(starts), ranks)
        for first in track(rounds, f"Evaluating {self.card.name}", hidden=rank > 0):
            start = starts[min(first + rank, len(starts) - 1)]
            own.append(run(items[start : start + size]))
        results = comm.gather_results(own, self.group)
        return [results[index % ranks][index // ranks] for index in range(len(starts))]

    def load(self, records: Sequence[Record]) -> list[Visual]:
        """The evaluation views of each record's file. An unreadable one is an error, so that no score loses samples."""
        visuals: list[Visual] = []
        together(self.group, lambda: visuals.extend(self._load(records)))
        return visuals

    def _load(self, records: Sequence[Record]) -> list[Visual]:
        files = list(dict.fromkeys(file for record in records for file in record.files))
        read, visuals = dict(zip(files, self.visuals.views_of_all(files), strict=True)), []
        for record in records:
            try:
                visual = self.visuals.join([_or_raise(read[file]) for file in record.files])
            except InputError as error:
                raise InputError(
                    f"{record.origin}: {error} Evaluation skips nothing; `uniperceiver check-data` lists such files."
                ) from error
            if visual is None:
                raise InputError(f"{record.origin} names no file.")
            visuals.append(visual)
        return visuals


def _or_raise(read: Visual | InputError) -> Visual:
    if isinstance(read, InputError):
        raise read
    return read


@dataclass(frozen=True)
class TaskData:
    """A task together with its data and its share of a run."""

    task: Task
    train: Sequence[Record] = ()
    """From `Task.samples`. With none, the task is only scored."""
    val: Sequence[Record] = ()
    """Scored during training."""
    test: Sequence[Record] = ()
    """Scored at the end."""
    weight: float = 1.0
    batch_size: int = 32
    loss_weight: float = 1.0
    balance: bool = False
    """Whether batches draw every label equally often."""
    by_folds: bool = False
    """Whether its classes are only fitted, and folds of `train` stand in for held-out records."""

    def __post_init__(self) -> None:
        # Every loader process gets a copy.
        for part in ("train", "val", "test"):
            if not isinstance(records := getattr(self, part), RecordTable):
                object.__setattr__(self, part, RecordTable(records))

    @property
    def name(self) -> str:
        return self.task.card.name

    @property
    def pool(self) -> Pool:
        """What the plans of training steps draw from."""
        members: dict[str | None, list[int]] = {}
        for index, record in enumerate(self.train if self.balance else ()):
            members.setdefault(record.label, []).append(index)
        return Pool(self.name, len(self.train), self.batch_size, self.weight, [*map(torch.tensor, members.values())])
