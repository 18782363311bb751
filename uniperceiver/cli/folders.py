"""The commands that write a folder, `export`, `fold`, `combine` and `convert`, and `cache`, which clears one."""

import argparse
import logging
import os

from uniperceiver.cli.common import load_task_types
from uniperceiver.cli.output import emit
from uniperceiver.errors import InputError
from uniperceiver.export import writing
from uniperceiver.files import atomic_folder, vacant_folder
from uniperceiver.inference import combining, folding
from uniperceiver.inference.devices import pick_device
from uniperceiver.inference.exporting import export_task
from uniperceiver.run.convert import convert as from_original
from uniperceiver.store import DiskStore


def export(options: argparse.Namespace) -> None:
    if options.format != "onnx":
        _one_task(options)
    elif options.trained_task is None:
        _as_onnx(options)
    else:
        raise InputError("--as goes with --format transformers, peft or gguf. For ONNX, `fold --tasks` keeps some.")


def _one_task(options: argparse.Namespace) -> None:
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


def _as_onnx(options: argparse.Namespace) -> None:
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


def fold(options: argparse.Namespace) -> None:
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


def combine(options: argparse.Namespace) -> None:
    models = [x if "=" not in x or os.path.exists(x) else tuple(x.split("=", 1)) for x in options.models]
    names = combining.combine(models, options.out, without=options.without, task_types=load_task_types(options.plugin))
    emit(options.json, {"out": str(options.out), "tasks": names}, f"Wrote {options.out} for {', '.join(names)}.")


def convert(options: argparse.Namespace) -> None:
    out = vacant_folder(options.out)
    device, checkpoint = pick_device(options.device), options.checkpoint.expanduser()
    model, processor = from_original(
        checkpoint, options.config_file, options.set, bpe=options.bpe, add_visual_type=options.add_visual_type
    )
    with atomic_folder(out) as temporary:
        model.to(device).vocabularies.get(model.config.cards("caption")[0].route_name)
        model.save_pretrained(temporary)
        processor.save_pretrained(temporary)
    logging.getLogger(__name__).info("Saved the model in %s.", options.out)


def cache(options: argparse.Namespace) -> None:
    store = DiskStore()
    if options.clear and not store.trim(0):
        raise InputError(f"A run is using {store.folder}. Clear it when that has ended.")
    sizes = [each.st_size for each in store.files().values()]
    row = {"folder": str(store.folder), "entries": len(sizes), "bytes": sum(sizes), "limit": store.limit}
    text = f"{store.folder}: {len(sizes):,} entries, {sum(sizes) / 1e9:.2f} of {store.limit / 1e9:g} GB"
    emit(options.json, row, text)
