"""`uniperceiver fold`."""

import argparse

from uniperceiver.cli.common import add_model_argument, add_out_folder_argument, add_plugin_argument, load_task_types
from uniperceiver.cli.output import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_out_folder_argument(parser)
    parser.add_argument("--tasks", nargs="+", default=[], metavar="TASK", help="names or kinds; by default all")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_plugin_argument(parser)


def run(options: argparse.Namespace) -> int:
    from uniperceiver.inference.folding import fold

    result = fold(options.model, options.out, options.tasks, task_types=load_task_types(options.plugin))
    before, after = result.bytes_before / 1e6, result.bytes_after / 1e6
    if not result.routes:
        what = "The model has no gated experts, so its weights are as they were."
    elif after < before:
        what = f"{result.routes} routes: {before:.1f} MB became {after:.1f} MB, saving {1 - after / before:.0%}."
    else:
        what = f"{result.routes} routes: {before:.1f} MB grew to {after:.1f} MB. Fewer --tasks would save space."
    lines = [
        f"Wrote {options.out} for {', '.join(result.tasks)}.",
        what,
        f"On random inputs, its features are within {result.difference:.0e} of the source's.",
    ]
    emit(options.json, {"out": str(options.out), **result._asdict()}, "\n".join(lines))
    return 0
