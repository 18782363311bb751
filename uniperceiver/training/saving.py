"""Writing a model that is being trained as a model folder."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from uniperceiver.files import atomic_folder
from uniperceiver.model import storage
from uniperceiver.model.encoder import evaluating
from uniperceiver.parallel import ShardedModel
from uniperceiver.parallel.mesh import on_first
from uniperceiver.processing.processor import UniPerceiverProcessor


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
        with TemporaryDirectory(prefix=".gathering", dir=path.parent, ignore_cleanup_errors=True) as scratch:
            stored = storage.Stored(model.config, sharded.gather(Path(scratch)), vocabularies)
            on_first(sharded.mesh.world, lambda: self._write(path, stored))

    def _write(self, path: Path, stored: storage.Stored) -> None:
        with atomic_folder(path) as temporary:
            storage.write(temporary, stored, self.base)
            self.processor.save_pretrained(temporary)
