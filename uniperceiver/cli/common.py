"""Arguments that several commands share."""

import argparse
import os
import runpy
from collections.abc import Mapping
from inspect import isclass
from pathlib import Path
from typing import TYPE_CHECKING

from uniperceiver.errors import InputError

if TYPE_CHECKING:
    from uniperceiver.inference.predictor import Predictor
    from uniperceiver.tasks import Task

if TYPE_CHECKING:
    from uniperceiver.data import Source


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder, the run that holds one, or a Hugging Face id")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hugging Face id")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="by default the GPU if there is one")


def add_dtype_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", help="float32, bfloat16, float16 or int8; by default as each task was taught")


def add_out_folder_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write: new or empty")


def add_predictor_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_device_argument(parser)
    add_dtype_argument(parser)
    parser.add_argument("--batch-size", type=int, default=16, metavar="N")
    parser.add_argument(
        "--as",
        dest="trained_task",
        metavar="NAME",
        help="the task to use; `base` for none, `auto` to pick one for each file",
    )
    parser.add_argument("--cache", action="store_true", help="keep the encoded pictures on disk, as training does")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")


def load_predictor(options: argparse.Namespace) -> "Predictor":
    import torch

    from uniperceiver.inference.predictor import Predictor

    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():  # Under torchrun, each rank has a GPU of its own.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return Predictor.from_pretrained(
        options.model, device=options.device, dtype=options.dtype, batch_size=options.batch_size, cache=options.cache
    )


def add_plugin_argument(parser: argparse.ArgumentParser) -> None:
    purpose = "run this file and add the tasks in its TASK_TYPES"
    parser.add_argument("--plugin", type=Path, action="append", default=[], metavar="FILE.py", help=purpose)


def load_task_types(plugins: list[Path]) -> Mapping[str, type["Task"]]:
    """Plug-ins are named on the command line and never in a config, which therefore cannot run code."""
    from uniperceiver.tasks import TASK_TYPES, Task

    types = dict(TASK_TYPES)
    for path in plugins:
        added = runpy.run_path(str(path)).get("TASK_TYPES")
        if not isinstance(added, Mapping) or not all(isclass(x) and issubclass(x, Task) for x in added.values()):
            raise InputError(f"{path} must define TASK_TYPES, a dict from a name to a subclass of Task.")
        types.update(added)
    return types


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--media", type=Path, metavar="DIR", help="the folder of the images or videos")
    parser.add_argument(
        "--columns", nargs="+", default=[], metavar="FIELD=NAME", help="columns with unusual names: captions=Legende"
    )
    parser.add_argument("--label-names", type=Path, metavar="FILE", help="class names for folder names or indices")
    parser.add_argument("--encoding", metavar="E", help="of files that are not Unicode; by default it is detected")


def source_of(options: argparse.Namespace) -> "Source":
    """From those flags, and the command's own `data` and `split`."""
    from uniperceiver.data import Source

    for pair in options.columns:
        if "=" not in pair:
            raise InputError(f"--columns takes FIELD=NAME, such as captions=Legende, not {pair!r}.")
    columns = dict(pair.split("=", 1) for pair in options.columns)
    return Source(options.data, options.media, options.split, columns, options.label_names, options.encoding)
