"""Data that `train` is given in memory. They are written into the run's folder and then read like any other, so the
run's config describes them, loader processes share them, and the run can be resumed or inspected without the caller.
"""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from uniperceiver.config.load import Config, flatten, with_keys
from uniperceiver.data import Record
from uniperceiver.errors import InputError
from uniperceiver.files import atomic_file

Rows = Iterable[Record | Mapping[str, Any]]
"""Records, dicts with an annotation file's columns, or a Hugging Face `Dataset`."""
GivenData = Rows | Mapping[str, Rows] | Mapping[str, Mapping[str, Rows]]
"""Rows, or a dict of them by split, such as a `DatasetDict`. Or a dict of either by task."""
DataFiles = Mapping[Path, Mapping[str, Any]]
"""The rows of each split that go into each file."""


def place_data(config: Config, data: GivenData, folder: Path) -> tuple[Config, DataFiles]:
    """A config that names files in `folder`, and what `written_data` is to put in them."""
    if isinstance(data, str | Path):
        raise InputError("`data` takes records or a data set in memory. Give a path as the config's DATA.")
    if isinstance(data, Mapping) and data.keys() <= config.TASKS.keys():
        given: dict[str, Any] = {f"TASKS.{name}.": each for name, each in data.items()}
    elif all(keys.DATA for keys in config.TASKS.values()):
        raise InputError(
            f"Every task names its own DATA. Say whose this is: data={{{next(iter(config.TASKS))!r}: ...}}."
        )
    else:
        given = {"": data}
    files: dict[Path, Mapping[str, Any]] = {}
    values: dict[str, str] = {}
    for prefix, each in given.items():
        splits = each if isinstance(each, Mapping) else {"": each}
        path = folder.absolute() / f"{prefix}DATA.{'parquet' if all(map(_is_dataset, splits.values())) else 'jsonl'}"
        # Relative file names start where the config's do, and not beside this file.
        media = flatten(config)[f"{prefix}MEDIA"] or config.MEDIA or "."
        files[path] = splits
        values |= {f"{prefix}DATA": str(path), f"{prefix}MEDIA": media}
    return with_keys(config, values), files


@contextmanager
def written_data(files: DataFiles) -> Iterator[None]:
    """Write the files. If the block refuses them, those of the run that is in the folder are put back."""
    with ExitStack() as undo:
        for path, splits in files.items():
            if path.exists():
                undo.callback(path.replace(path.with_suffix(".previous")).replace, path)
            with atomic_file(path) as temporary:
                _write(temporary, splits, is_parquet=path.suffix == ".parquet")
        yield
        undo.pop_all()
    for path in files:
        path.with_suffix(".previous").unlink(missing_ok=True)


def _write(path: Path, splits: Mapping[str, Any], *, is_parquet: bool) -> None:
    if is_parquet:
        from datasets import concatenate_datasets

        concatenate_datasets([_marked(rows, name) if name else rows for name, rows in splits.items()]).to_parquet(path)
        return
    with path.open("w", encoding="utf-8") as file:
        for split, rows in splits.items():
            for row in rows:
                columns = _columns(row) | ({"split": split} if split else {})
                file.write(json.dumps(columns, default=partial(_plain, folder=path.parent)) + "\n")


def _is_dataset(rows: object) -> bool:
    return hasattr(rows, "features") and hasattr(rows, "add_column") and hasattr(rows, "__len__")


def _marked(rows: Any, split: str) -> Any:
    return rows.remove_columns(list({"split"} & {*rows.column_names})).add_column("split", [split] * len(rows))


def _columns(row: object) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return dict(row)
    if not isinstance(row, Record):
        raise InputError(f"`data` holds a {type(row).__name__}. Each row must be a Record, or a dict of columns.")
    values = {field.name: getattr(row, field.name) for field in fields(row) if field.name not in ("origin", "texts")}
    values |= dict(zip(("sentence1", "sentence2") if row.texts[1:] else ("text",), row.texts, strict=False))
    return {name: value for name, value in values.items() if value not in (None, ())}


def _plain(value: Any, folder: Path) -> Any:
    """What JSON has no type for. A picture becomes a file that is named by its content."""
    if isinstance(value, Image.Image):
        encoded = io.BytesIO()
        mode = "RGB" if value.mode in ("CMYK", "YCbCr") else value.mode
        value.convert(mode).save(encoded, "PNG", compress_level=1, exif=value.getexif())
        value = folder / "pictures" / f"{hashlib.sha256(encoded.getvalue()).hexdigest()[:32]}.png"
        value.parent.mkdir(exist_ok=True)
        value.write_bytes(encoded.getvalue())
    if isinstance(value, Path):
        return str(value.absolute())
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers.
        return value.tolist()
    raise InputError(
        f"`data` holds a {type(value).__name__}. Give pictures as PIL images or paths, and the rest as text."
    )
