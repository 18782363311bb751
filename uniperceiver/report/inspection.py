"""The report on a run or a model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from uniperceiver.data import Record
from uniperceiver.data.splits import evenly_spaced
from uniperceiver.errors import InputError
from uniperceiver.fields.confidence import read_known
from uniperceiver.inputs.media_files import require_file
from uniperceiver.loading.model import UniPerceiver
from uniperceiver.loading.model_card import describe_model, short_path
from uniperceiver.loading.processor import UniPerceiverProcessor
from uniperceiver.metrics.report import chance_warnings
from uniperceiver.model import ModelConfig
from uniperceiver.model.separation import collapse_warning
from uniperceiver.report.experts import counting, expert_section, expert_usage, load_section, separation_section
from uniperceiver.report.history import History, confusion_section, curve_section, score_section
from uniperceiver.report.page import Markup, note, table, tag, write_page
from uniperceiver.report.samples import Sample, predict_samples, sample_section
from uniperceiver.tasks import TASK_TYPES, Fields, Task, TaskData, task_class

logger = logging.getLogger(__name__)


def write_report(
    path: Path,
    title: str,
    model: UniPerceiver | None,
    history: History | None,
    tasks: Sequence[TaskData] = (),
    *,
    samples: int = 8,
    notes: Sequence[str] = (),
) -> None:
    """One page, with whatever is given. It shows each task's experts, and predicts `samples` of its `test` records."""
    body = [note(text) for text in notes]
    if model is not None:
        facts = describe_model(model.config, sum(parameter.numel() for parameter in model.parameters()))
        listed = ", ".join(f"{card.name} ({card.kind}, {card.media})" for card in model.config.tasks)
        if history is not None and history.start:
            facts = {"Started from": str(history.start), **facts}
        body.append(table([*facts.items(), ("Tasks", listed or "none")]))
    if history is not None:
        body += map(_warning, chance_warnings(history.scores))
        body += [*score_section(history), *confusion_section(history.confusions)]
        body += [*curve_section(history), *load_section(history), *separation_section(history)]
    if model is not None:
        body += _model_sections(model, tasks, samples)
    if history is not None:
        body += [tag("h2", "Config"), tag("details", [tag("summary", "config.yaml"), tag("pre", history.config)])]
    write_page(path, short_path(title), body)


def stored_tasks(
    config: ModelConfig,
    processor: UniPerceiverProcessor,
    files: Sequence[Path] = (),
    task_types: Mapping[str, type[Task]] = TASK_TYPES,
    run: Path | None = None,
) -> list[TaskData]:
    """Each task that the model stores. Those that need nothing but a picture get `files` to predict on.

    `run` is the folder that holds the model's, and its known values.
    """
    for file in files:
        require_file(file)
    records, tasks = [Record(str(file), file) for file in files], []
    for card in (card for card in config.tasks if card.kind in task_types):
        suits = card.kind in ("caption", "fields") or (card.kind == "classification" and card.labels)
        task = task_class(task_types[card.kind], config)(card, config, processor)
        if isinstance(task, Fields):
            task.known = read_known(run, [card]).get(card.name)
        tasks.append(TaskData(task, test=records if suits else ()))
    if files and not any(data.test for data in tasks):
        raise InputError("The model has no task that predicts from a picture alone, so leave the files out.")
    return tasks


def _model_sections(model: UniPerceiver, tasks: Sequence[TaskData], count: int) -> Iterator[Markup]:
    samples: dict[str, list[Sample]] = {}
    counts, problems, totals = {}, [], {data.name: len(data.test) for data in tasks}
    for data in (data for data in tasks if data.test and count):
        chosen = evenly_spaced(data.test, count)
        errors = [_read_error(data.task, record) for record in chosen]
        readable = [record for record, error in zip(chosen, errors, strict=True) if error is None]
        if left_out := [record.file.name for record in chosen if record.file and record not in readable]:
            problems.append(f"{len(left_out)} of {len(chosen)} samples of {data.name} left out, such as {left_out[0]}.")
            logger.warning("%s %s", problems[-1], next(filter(None, errors)))
        with counting(model) as counts[data.name]:
            predicted = predict_samples(model, data.task, readable) if readable else []
        samples |= {data.name: predicted} if predicted else {}
    usage, experts = expert_usage(model, (data.task for data in tasks), counts), model.config.experts
    yield from expert_section(model.config, usage)
    if experts.merges and (collapse := collapse_warning(experts, {each.route: each.shares for each in usage})):
        yield _warning(collapse)
    yield from sample_section(samples, totals) if samples else ()
    yield from map(note, problems)


def _warning(text: str) -> Markup:
    logger.warning("%s", text)
    return note(text)


def _read_error(task: Task, record: Record) -> InputError | None:
    try:
        if record.file is not None:
            task.visuals.views(record.file)
    except InputError as error:
        return error
    return None
