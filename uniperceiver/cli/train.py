"""`uniperceiver train`."""

import argparse

from uniperceiver.cli.common import add_plugin_argument, load_task_types


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-file", required=True, metavar="FILE", help="a YAML file, or a shipped config such as demo"
    )
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint in OUTPUT_DIR, if any")
    parser.add_argument("--eval-only", action="store_true", help="score MODEL.WEIGHTS, or the finished run")
    add_plugin_argument(parser)
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY VALUE", help="config keys to change, such as SOLVER.MAX_ITER 100"
    )


def run(options: argparse.Namespace) -> int:
    from uniperceiver.config import load_config, train

    config = load_config(options.config_file, options.overrides)
    train(config, resume=options.resume, eval_only=options.eval_only, task_types=load_task_types(options.plugin))
    return 0
