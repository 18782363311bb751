"""Writing a model that is being trained as a model folder."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from uniperceiver.files import atomic_folder
from uniperceiver.loading import storage
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.model import evaluating
from uniperceiver.parallel import ShardedModel, on_first

SCRATCH = ".gathering"
"""The folder in which the tensors that are split over ranks are put together."""


@dataclass(frozen=True)
class ModelSaver:
    sharded: ShardedModel
    processor: UniPerceiverProcessor
    base: Path | None = None
    """A model folder to refer to for the weights that have not changed."""

    def save(self, path: Path) -> None:
        """All ranks call it."""
        sharded, model = self.sharded, self.sharded.model
        with evaluating(model):
            vocabularies = sharded.call(model.vocabularies.current)
        scratch, world = path.with_name(SCRATCH), sharded.mesh.world
        on_first(world, lambda: scratch.mkdir(exist_ok=True))
        try:
            stored = storage.Stored(model.config, sharded.gather(scratch), vocabularies)
            on_first(world, partial(self._write, path, stored))
            del stored  # A file that is still mapped cannot be removed on NFS or Windows.
        finally:
            if sharded.mesh.rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)

    def _write(self, path: Path, stored: storage.Stored) -> None:
        with atomic_folder(path) as temporary:
            storage.write(temporary, stored, self.base)
            self.processor.save_pretrained(temporary)
