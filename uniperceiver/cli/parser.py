"""Every command and its flags. A command's own module is imported only when it runs."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from uniperceiver import __version__
from uniperceiver.errors import InputError
from uniperceiver.files import shipped_configs

KEY_VARIABLE = "UNIPERCEIVER_API_KEY"
SERVER_LIMITS = {
    "body": "megabytes in a request; 20 by default",
    "pixels": "megapixels in a picture or page; 50 by default",
    "pages": "pictures and pages in a request; 16 by default",
    "tokens": "tokens in a reply; 2048 by default",
    "requests": "requests that wait or run; 64 by default",
}

Flag = Callable[[argparse.ArgumentParser], object]
"""Adds an argument that several commands share. `_flag` makes one, from what `add_argument` takes."""
_flag = partial(methodcaller, "add_argument")

_MODEL = (
    _flag("model", metavar="MODEL", help="a model folder, the run that holds one, or a Hugging Face id"),
    _flag("--revision", help="the branch, tag or commit of a Hugging Face id"),
)
_DEVICE = _flag("--device", help="by default the GPU if there is one")
_DTYPE = _flag("--dtype", help="float32, bfloat16, float16 or int8; by default as each task was taught")
_JSON = _flag("--json", action="store_true", help="print one JSON object per line")
_BATCH = _flag("--batch-size", type=int, default=16, metavar="N", help="16 by default")
_TASK = _flag("--as", dest="trained_task", metavar="NAME", help="the task to use; `base` for none")
_CACHE = _flag("--cache", action="store_true", help="keep the encoded pictures on disk, as training does")
_PREDICTOR = (*_MODEL, _DEVICE, _DTYPE, _BATCH, _JSON)
_FILES = (
    *_PREDICTOR,
    _CACHE,
    _flag("files", nargs="+", metavar="FILE", help="images, videos or folders of them"),
    _flag("--out", type=Path, metavar="FILE", help="a .jsonl or .csv to add to, for the files it lacks"),
)
_AUTO = _flag("--as", dest="trained_task", metavar="NAME", help="the task; `base` for none, `auto` for each file's own")
_TEXTS = (*_PREDICTOR, _TASK, _flag("texts", nargs="+", metavar="TEXT"))
_LIMITS = (
    _flag("--resolution", type=int, metavar="N", help="a picture's longest side before it is tiled"),
    _flag("--max-tokens", type=int, metavar="N", help="the longest reply"),
)
_DECODING = (
    *_LIMITS,
    _flag("--beams", type=int, metavar="N", help="1 is greedy; by default as stored with the model"),
    _flag("--length-penalty", type=float, metavar="X", help="higher favours longer replies"),
    _flag("--no-repeat-ngram", type=int, metavar="N", help="write no run of N tokens twice"),
    _flag("--repetition-penalty", type=float, metavar="X", help="above 1, discourage repeated tokens"),
    _flag("--temperature", type=float, metavar="X", help="sample, at this temperature"),
    _flag("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens"),
    _flag("--top-p", type=float, metavar="X", help="sample among the likeliest tokens that add up to X"),
    _flag("--seed", type=int, metavar="N", help="for sampling"),
)
_ENCODING = _flag("--encoding", metavar="E", help="of files that are not Unicode; by default it is detected")
_SOURCE = (
    _flag("--media", type=Path, metavar="DIR", help="the folder of the images or videos"),
    _flag("--columns", nargs="+", default=[], metavar="FIELD=NAME", help="for unusual names: captions=Legende"),
    _flag("--label-names", type=Path, metavar="FILE", help="class names for folder names or indices"),
    _ENCODING,
)
_EXTRA_METRICS = _flag("--extra-metrics", nargs="+", default=[], choices=["METEOR", "SPICE"], help="they need Java")
_PLUGIN = _flag("--plugin", type=Path, action="append", default=[], metavar="FILE.py", help="run it for its TASK_TYPES")
_NEW_FOLDER = _flag("--out", type=Path, required=True, metavar="DIR", help="the folder to write: new or empty")
_ADDRESS = (
    _flag("--host", default="127.0.0.1", help="by default 127.0.0.1, which only this machine can reach"),
    _flag("--port", type=int, metavar="N", help="%(default)s by default; 0 takes a free one"),
)


class _AtLeast(argparse.Action):
    """Stores a number, of which `const` is the least."""

    def __call__(self, _: object, options: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if value < self.const:
            raise InputError(f"{flag} is {value}, but must be at least {self.const}.")
        setattr(options, self.dest, value)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser, commands = build_parsers()
    # Only a parser with no subcommands lets options stand between its files or overrides.
    if arguments and arguments[0] in commands:
        return commands[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def build_parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """That of the program, and that of each command."""
    parser = argparse.ArgumentParser("uniperceiver", description="One transformer for images, video and text.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(place: str, summary: str, *shared: Flag) -> Callable[..., object]:
        """`place` is a module here, and its function of the command's name. Returns what adds an argument."""
        own = commands.add_parser(place.partition(".")[2].replace("_", "-"), help=summary, description=summary)
        own.set_defaults(command=place)
        for flag in shared:
            flag(own)
        return own.add_argument

    configs = ", ".join(name for name in shipped_configs() if not name.startswith(("models/", "tasks/")))
    add = command("train.train", "Train and evaluate a model from a config.", _PLUGIN)
    add("overrides", nargs="*", metavar="KEY VALUE", help="config keys to change, such as SOLVER.MAX_ITER 100")
    add("--config-file", required=True, metavar="FILE", help=f"a YAML file, or a shipped config: {configs}")
    add("--resume", action="store_true", help="go on from the newest checkpoint in OUTPUT_DIR, if any")
    add("--num-gpus", type=int, default=1, metavar="N", help="start N ranks on this machine with torchrun")
    add("--world-size", type=int, metavar="N", help="of a dry run; by default WORLD_SIZE, or the least for the layout")
    add("--json", action="store_true", help="print a dry run as one JSON object")
    add = commands.choices["train"].add_mutually_exclusive_group().add_argument
    add("--eval-only", action="store_true", help="score MODEL.WEIGHTS, or the finished run")
    add("--dry-run", action="store_true", help="check the config, and estimate each rank's memory and traffic")

    add = command("predict.caption", "Describe images and clips.", *_FILES, _AUTO, *_DECODING)
    add("--prompt", metavar="TEXT", help="the instruction, for a model that follows them")

    add = command("predict.classify", "Choose among labels for images and clips.", *_FILES, _AUTO)
    add("--labels", nargs="+", metavar="TEXT", help="by default the classes that the model was trained on")
    add("--template", help="text around each label, such as 'a photo of {}'")

    add = command("predict.match", "Compare images and clips with texts.", *_FILES, _AUTO)
    add("--texts", nargs="+", required=True, metavar="TEXT")

    add = command("predict.answer", "Answer a question about images and clips.", *_FILES, _AUTO, *_DECODING)
    add("--question", required=True)
    add("--answers", nargs="+", metavar="TEXT", help="choose among these, not the trained ones or its own words")

    add = command("predict.extract", "Read documents into JSON, with a confidence.", *_FILES, _AUTO, *_LIMITS)
    add("--schema", type=Path, metavar="FILE", help="a JSON Schema; by default the one that was taught")

    add = command("predict.run", "Do several tasks from one look at each file.", *_FILES, *_LIMITS)
    add("--tasks", nargs="+", required=True, metavar="NAME")
    add("--question", help="for the tasks that answer one")
    add("--texts", nargs="+", metavar="TEXT", help="for the tasks that match texts")

    add = command("chat.chat", "Talk about pictures and documents.", *_PREDICTOR, _TASK, _CACHE, *_DECODING)
    add("--messages", type=Path, metavar="FILE", help="a JSON list of messages; by default a dialogue")
    add("--system", metavar="TEXT", help="a system text to open the conversation with")

    add = command("predict.classify_text", "Choose among labels for sentences.", *_TEXTS)
    add("--pair", metavar="TEXT", help="the second sentence, for a task on pairs")
    add("--labels", nargs="+", metavar="WORD", help="by default the trained classes")
    add("--template", help="a prompt such as '{a} it is {mask} .'")

    add = command("predict.fill", "Suggest words for each [MASK] in a text.", *_TEXTS)
    add("--top-k", type=int, default=5, metavar="N")

    kinds = "caption, retrieval, classification, vqa, fields, masked_words or text_classification"
    add = command("scores.eval", "Score a model.", *_PREDICTOR, _TASK, _CACHE, *_SOURCE, _EXTRA_METRICS, _PLUGIN)
    add("--task", required=True, help=kinds)
    add("--data", type=Path, required=True, help="an annotation file, a folder of classes, or shards")
    add("--split", help="by default test, else val, else everything")
    add("--predictions", type=Path, metavar="FILE", help="save them; as COCO and VQA take results")
    add("--schema", type=Path, metavar="FILE", help="for fields; by default the model's, or the data's")

    add = command("scores.score", "Score captions in COCO's files.", _EXTRA_METRICS, _ENCODING, _JSON)
    add("--references", type=Path, required=True, metavar="FILE", help="captions, in any format")
    add("--predictions", type=Path, required=True, metavar="FILE", help="COCO results")
    add("--tokenized", action="store_true", help="the references are tokenised: split them at spaces")

    add = command("check_data.check_data", "Find problems in data before a long run.", *_SOURCE, _JSON)
    add("data", type=Path, metavar="D", help="an annotation file, a folder of classes, or .tar shards")
    add("--split", metavar="S", help="check only this split: its name, or a file that lists it")
    add("--records", action="store_true", help="print each record as it was understood")

    visual_type = "add that row to every patch; by default for raw DeepSpeed files, or if ADD_TYPE_EMBED is set"
    add = command("folders.convert", "Turn a checkpoint of the original into a model folder.", _NEW_FOLDER, _DEVICE)
    add("checkpoint", type=Path, metavar="OLD.pth", help="a dense, MoE, prompt-tuned or DeepSpeed file")
    add("--config-file", required=True, metavar="OLD.yaml", help="the original's config for it")
    add("--bpe", type=Path, metavar="FILE", help="CLIP's merges; by default from the Hugging Face hub")
    add("--add-visual-type", action=argparse.BooleanOptionalAction, help=visual_type)
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="config overrides")

    add = command("folders.combine", "Make one model of tasks that were taught apart.", _NEW_FOLDER, _JSON, _PLUGIN)
    add("models", nargs="+", metavar="MODEL", help="results or adapters; NAME=MODEL renames a task")
    add("--without", nargs="+", default=[], metavar="TASK", help="tasks to leave out")

    add = command("folders.fold", "Keep only some tasks' dense weights.", *_MODEL, _NEW_FOLDER, _JSON, _PLUGIN)
    add("--tasks", nargs="+", default=[], metavar="TASK", help="names or kinds; by default all")

    formats = ["onnx", "transformers", "peft", "gguf"]
    add = command("folders.export", "Write a model for another runtime.", *_MODEL, _NEW_FOLDER, _TASK, _JSON)
    add("--format", choices=formats, default="onnx", help="onnx, the default, holds all tasks, and the others one")
    add("--int8", action="store_true", help="for onnx and gguf (q8_0): smaller and faster")

    add = command("folders.cache", "Show or clear the cache of encoded pictures.", _JSON)
    add("--clear", action="store_true", help="delete all of it")

    add = command("search.index", "Embed a folder of photos and clips for search.", *_PREDICTOR, _TASK)
    add("folder", metavar="FOLDER", help="images, PDFs and videos, at any depth")
    add("--out", metavar="FILE", help="where to keep the index; by default a hidden file in FOLDER")
    add("--rebuild", action="store_true", help="embed everything anew, as another model needs")

    add = command("search.search", "Find indexed files by text or by example.", _DEVICE, _DTYPE, _JSON)
    add("index", metavar="INDEX", help="an indexed folder, or the file given to `index --out`")
    add("text", nargs="*", metavar="TEXT", help="what to look for")
    add("--like", metavar="FILE", help="look for what resembles this image or video instead")
    add("--top", type=int, default=10, metavar="N", help="how many results; 10 by default")
    add("--model", help="the model that made the index, if it has moved")

    add = command("inspection.inspect", "Write an HTML report on a run or a model.", _DEVICE, _PLUGIN)
    add("source", metavar="RUN_OR_MODEL", help="a run folder, a model folder or a Hugging Face id")
    add("files", nargs="*", metavar="FILE", help="what to predict on; by default held-out data")
    add("--out", type=Path, metavar="FILE.html", help="by default report.html, in the run or here")
    add("--samples", type=int, action=_AtLeast, const=0, default=8, metavar="N", help="per task; 0 reads no data")
    add("--data-root", metavar="DIR", help="the run's DATA_ROOT, if the data have moved")

    add = command("inspection.interference", "Measure where tasks conflict, by layer.", _JSON, _PLUGIN)
    commands.choices["interference"].usage = "%(prog)s (RUN | --config-file FILE) [options] [KEY VALUE ...]"
    add("words", nargs="*", metavar="RUN, KEY VALUE", help="a run to measure; config keys to change")
    add("--config-file", metavar="FILE", help="measure the weights that this config starts from")
    add("--batches", type=int, default=16, metavar="N", help="of each task; 16 by default")
    add("--out", type=Path, metavar="FILE.html", help="by default OUTPUT_DIR/interference.html")

    add = command("servers.app", "Try a model in the browser.", *_MODEL, *_ADDRESS, _DEVICE, _DTYPE)
    add("--index", help="a folder that this model has indexed, or the file given to `index --out`")
    add("--max-upload", type=int, action=_AtLeast, const=1, default=100, metavar="MB", help="per file; 100 by default")

    add = command("servers.review", "Label a folder by checking suggestions.", *_MODEL, *_ADDRESS, _DEVICE, _TASK)
    add("folder", type=Path, metavar="FOLDER", help="images, PDFs and videos, at any depth")
    add("--out", type=Path, required=True, metavar="FILE.jsonl", help="the labels: new, or to add to")
    add("--train", nargs="+", default=[], metavar="KEY VALUE", help="config keys to change in training")
    default = "By default as before, or as the model was taught. Else the page asks."
    job = commands.choices["review"].add_argument_group("what to label", default).add_mutually_exclusive_group()
    job.add_argument("--fields", nargs="+", metavar="NAME", help="the texts to read from each document")
    job.add_argument("--schema", type=Path, metavar="FILE", help="the same as a JSON Schema, for lists and numbers")
    job.add_argument("--labels", nargs="+", metavar="NAME", help="the classes to choose among")
    job.add_argument("--question", help="to answer about each picture")
    job.add_argument("--captions", action="store_true", help="a caption for each picture")

    add = command("servers.serve", "Serve tasks over the OpenAI API.", *_MODEL, *_ADDRESS, _DEVICE, _DTYPE, _BATCH)
    add("--api-key", metavar="K", help=f"by default ${KEY_VARIABLE}. Any --host but loopback needs one")
    add("--as", dest="trained_task", metavar="NAME", help="serve this task alone")
    add("--resolution", type=int, metavar="N", help="for chat requests that give none")
    for name, meaning in SERVER_LIMITS.items():
        add(f"--max-{name}", type=int, action=_AtLeast, const=1, metavar="N", help=meaning)

    for name, port in {"app": 7860, "review": 7861, "serve": 8000}.items():
        commands.choices[name].set_defaults(port=port)
    return parser, commands.choices
