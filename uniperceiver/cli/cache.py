"""`uniperceiver cache`."""

import argparse

from uniperceiver.cli.output import emit
from uniperceiver.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete all of it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    from uniperceiver.store import DiskStore

    store = DiskStore()
    if options.clear and not store.trim(0):
        raise InputError(f"A run is using {store.folder}. Clear it when that has ended.")
    sizes = [each.st_size for each in store.files().values()]
    row = {"folder": str(store.folder), "entries": len(sizes), "bytes": sum(sizes), "limit": store.limit}
    emit(
        options.json, row, f"{store.folder}: {len(sizes):,} entries, {sum(sizes) / 1e9:.2f} of {store.limit / 1e9:g} GB"
    )
    return 0
