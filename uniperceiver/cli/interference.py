"""`uniperceiver interference`."""

import argparse
import logging
from pathlib import Path

from uniperceiver.cli.common import add_plugin_argument, load_task_types
from uniperceiver.cli.output import emit
from uniperceiver.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (RUN | --config-file FILE) [options] [KEY VALUE ...]"
    parser.add_argument("--config-file", metavar="FILE", help="measure the weights that this config starts from")
    parser.add_argument("--batches", type=int, default=16, metavar="N", help="of each task; 16 by default")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="by default OUTPUT_DIR/interference.html")
    parser.add_argument("--json", action="store_true", help="print the JSON that is written beside the page")
    add_plugin_argument(parser)
    parser.add_argument("words", nargs="*", metavar="RUN, KEY VALUE", help="a run to measure; config keys to change")


def run(options: argparse.Namespace) -> int:
    from uniperceiver.config import load_config
    from uniperceiver.report import interference_page as page
    from uniperceiver.report.interference import measure_interference
    from uniperceiver.run.train import build

    config = load_config(*_config_arguments(options))
    out = options.out or Path(config.OUTPUT_DIR).expanduser() / "interference.html"
    page.check_names(out)
    weights = config.MODEL.WEIGHTS
    sharded, _, tasks = build(config, task_types=load_task_types(options.plugin))
    result = measure_interference(
        sharded.model, tasks, batches=options.batches, seed=config.SEED, microbatches=config.SOLVER.ACCUMULATE
    )
    notes = page.cautions(result, trained=weights is not None)
    page.write_interference(out, result, weights or "the initial weights", notes)
    lines = ["{:>5}  {:>6}  {:>13}  {}".format(*cells) for cells in (page.HEADING, *page.summary(result))]
    emit(options.json, page.as_json(result), "\n".join(lines))
    for text in notes:
        logger.warning("%s", text)
    logger.info("Wrote %s and %s.", out, out.with_suffix(".json"))
    return 0


def _config_arguments(options: argparse.Namespace) -> tuple[str, list[str]]:
    """The config file and its overrides. A run stands for its own config, started from its own model."""
    from uniperceiver.report.history import RUN_CONFIG, is_run, model_of

    if options.config_file is not None and not is_run(Path(options.config_file).expanduser()):
        return options.config_file, options.words
    words = options.words if options.config_file is None else [options.config_file, *options.words]
    if not words:
        raise InputError("Name a run folder, or give --config-file.")
    folder = Path(words[0]).expanduser()
    if not is_run(folder):
        raise InputError(
            f"{folder} is not a run: it has no {RUN_CONFIG}. For a model: --config-file FILE MODEL.WEIGHTS {folder}"
        )
    if (model := model_of(folder)) is None:
        raise InputError(f"{folder} holds no model yet. For its initial weights: --config-file {folder / RUN_CONFIG}.")
    # One process measures it, whatever layout trained it.
    return str(folder / RUN_CONFIG), ["PARALLEL=", f"OUTPUT_DIR={folder}", f"MODEL.WEIGHTS={model}", *words[1:]]
