"""The flags that say how to read a data set."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from uniperceiver.errors import InputError

if TYPE_CHECKING:
    from uniperceiver.data.records import Source


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--media", type=Path, metavar="DIR", help="the folder of the images or videos")
    parser.add_argument(
        "--columns", nargs="+", default=[], metavar="FIELD=NAME", help="columns with unusual names: captions=Legende"
    )
    parser.add_argument("--label-names", type=Path, metavar="FILE", help="class names for folder names or indices")
    parser.add_argument("--encoding", metavar="E", help="of files that are not Unicode; by default it is detected")


def source_of(options: argparse.Namespace) -> "Source":
    """From those flags, and the command's own `data` and `split`."""
    from uniperceiver.data.records import Source

    for pair in options.columns:
        if "=" not in pair:
            raise InputError(f"--columns takes FIELD=NAME, such as captions=Legende, not {pair!r}.")
    columns = dict(pair.split("=", 1) for pair in options.columns)
    return Source(options.data, options.media, options.split, columns, options.label_names, options.encoding)
