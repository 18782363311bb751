"""One folder being labelled: its queue, its decisions and its rounds of training."""

import gc
import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from uniperceiver.config import load_config
from uniperceiver.errors import InputError
from uniperceiver.files import read_versioned_json, restore, write_json, write_text
from uniperceiver.listening import Refusal
from uniperceiver.loading.locating import find_folder
from uniperceiver.loading.storage import read_config
from uniperceiver.review.job import KEYS, Job
from uniperceiver.review.labels import LabelFile, accepted_part, accepted_share, earlier_value, make_row
from uniperceiver.review.rounds import RECIPES, Round, Training
from uniperceiver.review.suggester import Suggester, Suggestion
from uniperceiver.seeding import derive_seed

FORMAT_VERSION = 1
LEAST_TO_TRAIN = 5
_AHEAD, _FEW = 20, 3
"""Suggestions that are kept ready: as a rule, and while training needs the machine."""
_HOLD_SECONDS = 120
"""A tab keeps its picture from the others for so long after it last asked. Hidden tabs ask once a minute."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    """What a restart needs besides the labels."""

    format_version: int = FORMAT_VERSION
    job: Job | None = None
    skipped: tuple[str, ...] = ()
    rounds: tuple[Round, ...] = ()


class Review:
    """Any thread may call it while it holds `lock`. One thread calls `work`, without the lock, over and over.

    Args:
        start: the model that suggests until one is trained, and from which every round starts.
        task: the task of `start` to use, and to go on training.
        keys: overrides of the recipe, keys and values in turn.
    """

    def __init__(
        self, start: str, files: Iterable[Path], out: Path, *, task: str | None = None, keys: Sequence[str] = ()
    ) -> None:
        self.start = os.path.realpath(start) if os.path.exists(start) else start
        self.task, self.keys = task, list(keys)
        self.labels, self.folder, self.lock = (
            LabelFile(out.resolve()),
            out.resolve().with_suffix(".review"),
            threading.RLock(),
        )
        own = (file for file in map(os.path.abspath, files) if not Path(file).is_relative_to(self.folder))
        self.files = {self.labels.name_of(file): Path(file) for file in own}
        self.queue = sorted(self.files, key=derive_seed)
        """Shuffled. Putting the unsure pictures first taught a model no better."""
        self.stored, self.suggestions = Stored(), dict[str, Suggestion]()
        self.suggester: Suggester | None = None
        self.round: Round | None = None
        """The one whose model suggests."""
        self.training: Training | None = None
        self.unreadable: dict[str, str] = {}
        self.problem = ""
        """Why the last round, or the model, failed."""
        self._keys: list[str] = []
        self._held: dict[str, tuple[str, float]] = {}

    @contextmanager
    def opened(self, job: Job | None = None) -> Iterator[None]:
        """Take the labels for this process. Without a `job`, it is the last one, the model's or that of the labels."""
        rows, state = self.labels.rows, self.folder / "review.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock", blocking=False).acquire()
        except Timeout as error:
            raise InputError(f"Another review is writing to {self.labels.path}. Use its page, or stop it.") from error
        with held:
            if state.exists():
                self.stored = restore(Stored, read_versioned_json(state, FORMAT_VERSION), str(state))
            config = read_config(find_folder(self.start))
            if job := job or self.stored.job or Job.taught(config, self.task) or Job.of_rows(rows):
                self.begin(job)
            try:
                yield
            finally:
                self.stop()

    def begin(self, job: Job) -> None:
        if self.suggester is not None:
            raise InputError("Another tab has begun already.")
        is_new = self.stored.job is None or job != replace(self.stored.job, labels=job.labels)
        self.labels.check(job, fields=is_new)
        first = self._suggester(self.start, job, self.task)
        # The models of another job stay on the disk, but would suggest the wrong thing.
        self._store(job=job, rounds=() if is_new else self.stored.rounds)
        self.suggester, self._keys = first, first.keys
        if usable := [x for x in self.stored.rounds if x.start == self.start and (self.folder / x.name).exists()]:
            self._use(usable[-1])

    def _suggester(self, model: str, job: Job, task: str | None) -> Suggester:
        return Suggester(model, job, task, load_config(RECIPES[job.kind], self.keys), list(self.files.values()))

    @property
    def job(self) -> Job:
        if self.suggester is None:
            raise InputError("Say what to label first.")
        return self.suggester.job

    def _store(self, **changes: Any) -> None:
        stored = replace(self.stored, **changes)
        write_json(self.folder / "review.json", asdict(stored))
        self.stored = stored

    def _use(self, finished: Round) -> None:
        suggester = self._suggester(str(self.folder / finished.name), self.job, finished.task)
        with self.lock:
            self.suggester, self.round = suggester, finished
            self.suggestions.clear()
        gc.collect()  # A model refers to itself, so the earlier one would stay in memory for long.

    def work(self) -> bool:
        """Take over a round that has ended, or read one picture. Returns whether there was anything to do."""
        with self.lock:
            suggester, training = self.suggester, self.training
            has_ended = training is not None and training.process.poll() is not None
        if suggester is None:
            return False
        if training and has_ended:
            self._collect(training)
            return True
        with self.lock:
            waiting, labels = self._order(), self.classes()
            shown = [name for name in self._holdings().values() if name in waiting]
            wanted = [*shown, *waiting[: len(shown) + (_FEW if training else _AHEAD)]]
            name = next((each for each in wanted if each not in self.suggestions), None)
        if name is None:
            return False
        try:
            found = suggester.attempt(self.files[name], labels)
        except InputError as error:  # Training could not use it either.
            with self.lock:
                self.unreadable[name] = str(error)
        else:
            with self.lock:
                self.suggestions[name] = found
        return True

    def _order(self, hidden: Iterable[str] = ()) -> list[str]:
        gone = {*self.labels.rows, *self.stored.skipped, *self.unreadable, *hidden}
        return [name for name in self.queue if name not in gone]

    def _holdings(self) -> dict[str, str]:
        return {tab: name for tab, (name, when) in self._held.items() if time.monotonic() - when < _HOLD_SECONDS}

    def hold(self, tab: str, name: str) -> None:
        self._held[tab] = name, time.monotonic()

    def release(self, tab: str) -> None:
        self._held.pop(tab, None)

    def take(self, tab: str) -> str | None:
        """The picture for a tab to show: the one that it has, or the next that no other tab has, while there is one."""
        held, waiting = self._holdings(), self._order()
        name = held[tab] if held.get(tab) in waiting else next(iter(self._order(held.values()) or waiting), None)
        if name is not None:
            self.hold(tab, name)
        return name

    def classes(self) -> list[str]:
        """Those that were named, and then those that were added on the way."""
        added = (row.get("label") for row in self.labels.rows.values()) if self.job.kind == "classification" else ()
        return list(dict.fromkeys([*self.job.labels, *(str(label) for label in added if label is not None)]))

    def file(self, name: str) -> Path:
        if name not in self.files:
            raise InputError(f"{name} is not in the folder that is being reviewed. Reload the page.")
        return self.files[name]

    def accept(self, name: str, value: Any, suggested: Any, by: str, *, again: bool = False) -> None:
        """Save a label. `suggested` is what was shown at first, `by` which model. With `again`, it replaces another."""
        self.file(name)
        job, earlier = self.job, self.labels.rows.get(name)
        value = self.suggester.checked(value)  # type: ignore[union-attr]
        if earlier is not None and not again:
            if earlier.get(KEYS[job.kind]) == value:
                return
            theirs = json.dumps(earlier.get(KEYS[job.kind]), ensure_ascii=False)
            raise Refusal(409, f"Another tab has labelled this picture {theirs}. Accept again to replace that.")
        self.labels.put(name, make_row(job, value, suggested) | {"suggested_by": by})
        self._unskip(name)

    def skip(self, name: str) -> None:
        self.file(name)
        if name not in self.stored.skipped and name not in self.labels.rows:
            self._store(skipped=(*self.stored.skipped, name))

    def _unskip(self, name: str) -> None:
        if name in self.stored.skipped:
            self._store(skipped=tuple(each for each in self.stored.skipped if each != name))

    def unskip_all(self) -> None:
        self._store(skipped=())

    def undo(self, name: str | None) -> tuple[str, list[Any] | None]:
        """Take back the decision on a picture, or else the last label that was made here.

        Returns the picture and, if it had a label, what `accept` would need to give it that again.
        """
        rows = self.labels.rows
        name = name or next((x for x in reversed(rows) if "suggested_by" in rows[x] and x in self.files), None)
        if name is None:
            raise InputError("There is nothing to undo.")
        self.file(name)
        self.labels.put(name, None)
        self._unskip(name)
        if (row := rows.get(name)) is None:
            return name, None
        return name, [row[KEYS[self.job.kind]], accepted_part(self.job, row), row.get("suggested_by", "start")]

    def hint(self, pointer: str, text: str) -> str | None:
        return earlier_value((row.get(KEYS[self.job.kind]) for row in self.labels.rows.values()), pointer, text)

    def train(self) -> None:
        """Start a round, on all the labels."""
        job, labels = self.job, len(self.labels.rows)
        if self.training is not None:
            return
        if labels < LEAST_TO_TRAIN:
            raise InputError(f"Label at least {LEAST_TO_TRAIN} pictures first.")
        keys, taken = ["DATA", str(self.labels.path), *self._keys], {each.name for each in self.stored.rounds}
        if job.schema:
            write_text(self.folder / "schema.json", job.schema)
            keys += ["TASKS.fields.SCHEMA", str(self.folder / "schema.json")]
        names = (f"round_{number}" for number in count(1))
        name = next(each for each in names if each not in taken and not (self.folder / each).exists())
        self.training, self.problem = Training(job, self.start, self.folder / name, labels, [*keys, *self.keys]), ""

    def stop(self) -> None:
        """Give up the round that is running. One that has just finished is kept."""
        with self.lock:
            if self.training is not None and self.training.process.poll() != 0:
                self.training.discard()
                self.training = None
            self._record()

    def _record(self) -> None:
        """Store the round that has succeeded, if there is one."""
        if self.training and (finished := self.training.result()) not in self.stored.rounds:
            self._store(rounds=(*self.stored.rounds, finished))

    def _collect(self, ended: Training) -> None:
        try:
            if ended.process.returncode:
                ended.discard()
                said = ended.progress()["line"].removeprefix("error: ")
                raise InputError(said if ended.process.returncode > 0 else "It was killed, perhaps for lack of memory.")
            with self.lock:
                self._record()
            self._use(ended.result())
            logger.info("Suggestions now come from %s. %s", ended.folder, ended.result().verdict)
        except InputError as error:
            self.problem = f"Training failed. {error} Its log is {ended.log}."
        finally:
            self.training = None

    def status(self) -> dict[str, Any]:
        rows, waiting = self.labels.rows, self._order()

        def share(by: str) -> float | None:
            return accepted_share(row for row in rows.values() if row.get("suggested_by") == by)

        return {
            "labelled": len(rows),
            "left": len(waiting),
            "ready": sum(name in self.suggestions for name in waiting),
            "skipped": len(self.stored.skipped),
            "unreadable": list(self.unreadable.values()),
            "upcoming": next(iter(self._order(self._holdings().values())), None),
            "model": self.round.name if self.round else "start",
            "path": str(self.folder / self.round.name) if self.round else self.start,
            "rounds": [asdict(each) | {"accepted": share(each.name)} for each in self.stored.rounds],
            "verdict": self.round.verdict if self.round else "",
            "training": self.training and self.training.progress(),
            "problem": self.problem,
            "doubtful": self.suggester and self.suggester.doubtful,
        }
