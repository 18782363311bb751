"""`uniperceiver inspect` and `interference`."""

import argparse
import logging
from collections.abc import Mapping
from pathlib import Path

from uniperceiver.cli.common import load_task_types
from uniperceiver.cli.output import emit
from uniperceiver.config.load import load_config, with_keys
from uniperceiver.data.contents import read_digests
from uniperceiver.errors import InputError
from uniperceiver.inference.devices import pick_device
from uniperceiver.inputs.media_files import find_media
from uniperceiver.loading.locating import find_folder
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.printing import printable
from uniperceiver.report import interference_page as page
from uniperceiver.report.history import RUN_CONFIG, is_run, model_of, read_history
from uniperceiver.report.inspection import stored_tasks, write_report
from uniperceiver.report.interference import measure_interference
from uniperceiver.report.page import check_page_name
from uniperceiver.run.build_model import load_start
from uniperceiver.run.build_tasks import build_tasks
from uniperceiver.run.splits import read_splits
from uniperceiver.run.train import build
from uniperceiver.tasks import Task, TaskData

logger = logging.getLogger(__name__)


def inspect(options: argparse.Namespace) -> None:
    source = Path(options.source).expanduser()
    history = read_history(source) if is_run(source) else None
    out = options.out or (Path() if history is None else source) / "report.html"
    check_page_name(out)
    if options.data_root and (history is None or options.files):
        raise InputError("--data-root is for the held-out data of a run. Leave it out with a model or with files.")
    folder = find_folder(options.source) if history is None else model_of(source)
    device = pick_device(options.device)
    model = None if folder is None else UniPerceiver.from_pretrained(folder, device=device, dtype=None)
    tasks, notes, task_types = [], [], load_task_types(options.plugin)
    if folder is None or model is None:
        notes.append("The run holds no model yet, so there are no experts or predictions to show.")
    else:
        files = list(find_media(options.files))
        tasks = stored_tasks(
            model.config, UniPerceiverProcessor.from_pretrained(folder), files, task_types, folder.parent
        )
    if history is None and not options.files:
        logger.info("For sample predictions, name some photos after the model, or inspect its run.")
    elif folder is not None and options.samples and not options.files:
        try:
            held_out = _held_out(source, folder, options.data_root, task_types)
            tasks = list({data.name: data for data in (*tasks, *held_out)}.values())
        except InputError as error:
            logger.warning("%s", error)  # It names local folders, which stay off the page.
            notes.append("There are no sample predictions, since the data cannot be read. --data-root may help.")
    if history is not None and folder == source / "best":
        notes.append("The run has not finished. This is its best model so far.")
    for text in notes:
        logger.warning("%s", text)
    write_report(out, options.source, model, history, tasks, samples=options.samples, notes=notes)
    print(printable(str(out)))


def _held_out(run: Path, model: Path, data_root: str | None, task_types: Mapping[str, type[Task]]) -> list[TaskData]:
    config = load_config(run / RUN_CONFIG, ["OUTPUT_DIR", str(run), *(["DATA_ROOT", data_root] if data_root else [])])
    config = with_keys(config, {"MODEL.WEIGHTS": str(model)})
    splits = read_splits(config, task_types, training=False, earlier=read_digests(run))
    return build_tasks(config, load_start(config), splits, task_types, training=False)[2]


def interference(options: argparse.Namespace) -> None:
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


def _config_arguments(options: argparse.Namespace) -> tuple[str, list[str]]:
    """The config file and its overrides. A run stands for its own config, started from its own model."""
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
