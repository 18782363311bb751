"""`uniperceiver train`."""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from uniperceiver.cli.common import load_task_types
from uniperceiver.cli.output import emit
from uniperceiver.config import load_config
from uniperceiver.errors import InputError
from uniperceiver.run.dry_run import dry_run
from uniperceiver.run.train import train as run_training

_HEADING = """\
Parameters: {parameters:,} in all, {active_parameters:,} active, {trainable_parameters:,} trained.
Ranks: {world_size}, of which {data_ranks} share out each batch. Microbatches: {microbatches}. Precision: {precision}.
The vocabulary of {vocabulary:,} tokens and the lengths come from the {shapes_from}.
"""
_LABELS = {"ema": "EMA", "gathered_units": "gathered FSDP2 units", "fsdp": "FSDP2"}


def train(options: argparse.Namespace) -> int:
    if not options.dry_run and (options.json or options.world_size is not None):
        raise InputError("--world-size and --json go with --dry-run. The ranks of a real run come from --num-gpus.")
    if not 1 <= options.num_gpus <= 1024:
        raise InputError(f"--num-gpus must be between 1 and 1024, not {options.num_gpus}.")
    config, task_types = load_config(options.config_file, options.overrides), load_task_types(options.plugin)
    if options.dry_run:
        result = dry_run(config, _world_size(options), resume=options.resume, task_types=task_types)
        emit(options.json, result, _as_text(result))
    elif options.num_gpus > 1 and "LOCAL_RANK" not in os.environ:
        return _launch(options)
    else:
        run_training(config, resume=options.resume, eval_only=options.eval_only, task_types=task_types)
    return 0


def _launch(options: argparse.Namespace) -> int:
    """Run this same command on several ranks."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if 0 < torch.cuda.device_count() < options.num_gpus and "cpu" not in options.overrides:
        raise InputError(f"--num-gpus is {options.num_gpus}, but this machine has {torch.cuda.device_count()}.")
    flags = ["--resume"] * options.resume + ["--eval-only"] * options.eval_only
    flags += [f"--config-file={options.config_file}", *(f"--plugin={each}" for each in options.plugin)]
    ranks = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={options.num_gpus}"]
    try:
        torchrun.main([*ranks, "-m", "uniperceiver", "train", *flags, *options.overrides])
    except ChildFailedError as error:  # The ranks have said why.
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    except SignalException as error:
        return 128 + error.sigval
    return 0


def _world_size(options: argparse.Namespace) -> int | None:
    given = options.num_gpus if options.world_size is None and options.num_gpus > 1 else options.world_size
    variable = os.environ.get("WORLD_SIZE")
    if given is not None or not variable:
        return given
    if not variable.isdecimal():
        raise InputError(f"WORLD_SIZE is {variable!r}, which is not a number of ranks. Unset it, or pass --world-size.")
    return int(variable)


def _as_text(result: Mapping[str, Any]) -> str:
    ranks = result["ranks"]
    rows = [
        ["", *(f"rank {each['rank']}" for each in ranks)],
        ["Stored parameters", *(f"{each['stored_parameters']:,}" for each in ranks)],
        *_section("Estimated memory", [each["estimated_memory_bytes"] for each in ranks]),
        *_section("Estimated traffic sent per step", [each["estimated_traffic_bytes"] for each in ranks]),
    ]
    width = max(len(cell) for row in rows for cell in row[1:]) + 2
    table = (row[0].ljust(31) + "".join(cell.rjust(width) for cell in row[1:]) for row in rows)
    return "\n".join([_HEADING.format_map(result), *table])


def _section(heading: str, columns: Sequence[Mapping[str, int]]) -> list[list[str]]:
    kinds = [kind for kind in columns[0] if kind != "total" and any(each[kind] for each in columns)]
    labels = {"total": heading} | {kind: "  " + _LABELS.get(kind, kind.replace("_", " ")) for kind in kinds}
    return [[label, *(_bytes(each[kind]) for each in columns)] for kind, label in labels.items()]


def _bytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
