"""`uniperceiver export`, `fold` and `combine`."""

import argparse
import os

from uniperceiver.cli.common import add_model_argument, add_out_folder_argument, add_plugin_argument, load_task_types
from uniperceiver.cli.output import emit
from uniperceiver.errors import InputError


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_out_folder_argument(parser)
    parser.add_argument(
        "--format",
        choices=["onnx", "transformers", "peft", "gguf"],
        default="onnx",
        help="the whole model as ONNX (the default), or one task as a plain checkpoint, a LoRA adapter or GGUF",
    )
    parser.add_argument("--as", dest="trained_task", metavar="NAME", help="for all but onnx: the task")
    parser.add_argument("--int8", action="store_true", help="for onnx and gguf (q8_0): smaller and faster")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def export(options: argparse.Namespace) -> int:
    if options.format == "onnx" and options.trained_task is not None:
        raise InputError(
            "--as goes with --format transformers, peft or gguf. For ONNX, `fold --tasks` keeps some tasks."
        )
    return _as_onnx(options) if options.format == "onnx" else _one_task(options)


def _one_task(options: argparse.Namespace) -> int:
    from uniperceiver.inference.exporting import export_task

    result = export_task(
        options.model, options.out, task=options.trained_task, format=options.format, int8=options.int8
    )
    kinds = {"peft": f"a LoRA adapter of rank {result.rank} to", "gguf": "GGUF files of a model like"}
    kind = kinds.get(options.format, "a checkpoint like")
    lines = [f"Wrote the task {result.task} into {options.out}, as {kind} {result.starting_model}."]
    lines += [f"It was trained with the prompt: {result.prompt}"] if result.prompt else []
    if options.format == "gguf":
        lines.append("Older builds of llama.cpp and Ollama need pictures resized first. See docs/deployment.md#gguf.")
    emit(options.json, {"out": str(options.out), **result._asdict()}, "\n".join(lines))
    return 0


def _as_onnx(options: argparse.Namespace) -> int:
    from uniperceiver.export import writing

    result = writing.export(options.model, options.out, int8=options.int8)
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


def add_fold_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_out_folder_argument(parser)
    parser.add_argument("--tasks", nargs="+", default=[], metavar="TASK", help="names or kinds; by default all")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_plugin_argument(parser)


def fold(options: argparse.Namespace) -> int:
    from uniperceiver.inference import folding

    result = folding.fold(options.model, options.out, options.tasks, task_types=load_task_types(options.plugin))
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


def add_combine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="results or adapters; NAME=MODEL renames a task")
    add_out_folder_argument(parser)
    parser.add_argument("--without", nargs="+", default=[], metavar="TASK", help="tasks to leave out")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_plugin_argument(parser)


def combine(options: argparse.Namespace) -> int:
    from uniperceiver.inference import combining

    models = [x if "=" not in x or os.path.exists(x) else tuple(x.split("=", 1)) for x in options.models]
    names = combining.combine(models, options.out, without=options.without, task_types=load_task_types(options.plugin))
    emit(options.json, {"out": str(options.out), "tasks": names}, f"Wrote {options.out} for {', '.join(names)}.")
    return 0
