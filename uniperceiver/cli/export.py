"""`uniperceiver export`."""

import argparse

from uniperceiver.cli.common import add_model_argument, add_out_folder_argument
from uniperceiver.cli.output import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_out_folder_argument(parser)
    parser.add_argument("--int8", action="store_true", help="smaller and faster, with slightly different results")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    from uniperceiver.export import export

    result = export(options.model, options.out, int8=options.int8)
    before, after = result.bytes_before / 1e6, result.bytes_after / 1e6
    if options.int8:
        agreement = f"have a cosine of {result.cosine:.3f} with the source's. Score it with `uniperceiver eval`"
    else:
        agreement = f"are within {result.difference:.0e} of the source's"
    lines = [
        f"Wrote {options.out} for {', '.join(result.tasks) or 'zero-shot use'}.",
        f"{len(result.graphs)} graphs, {after:.1f} MB; the source has {before:.1f} MB.",
        f"On random inputs, its features {agreement}.",
    ]
    emit(options.json, {"out": str(options.out), **result._asdict()}, "\n".join(lines))
    return 0
