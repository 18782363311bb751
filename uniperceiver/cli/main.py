"""Parses the arguments, and turns a user's mistakes into one message and a status."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from uniperceiver import __version__
from uniperceiver.cli import (
    app,
    cache,
    chat,
    check_data,
    convert,
    evaluate,
    export,
    inspection,
    predict,
    review,
    search,
    serve,
    train,
)
from uniperceiver.cli.output import logging_to_stderr
from uniperceiver.errors import InputError

_COMMANDS = (
    ("train", "Train and evaluate a model from a config.", train.add_arguments, train.run),
    ("caption", "Describe images and clips.", predict.add_caption_arguments, predict.caption),
    ("classify", "Choose among labels for images and clips.", predict.add_classify_arguments, predict.classify),
    ("match", "Compare images and clips with texts.", predict.add_match_arguments, predict.match),
    ("answer", "Answer a question about images and clips.", predict.add_answer_arguments, predict.answer),
    ("extract", "Read documents into JSON, with a confidence.", predict.add_extract_arguments, predict.extract),
    ("run", "Do several tasks from one look at each file.", predict.add_run_arguments, predict.run),
    ("chat", "Talk with a chat model about pictures and documents.", chat.add_arguments, chat.run),
    ("classify-text", "Choose among labels for sentences.", predict.add_classify_text_arguments, predict.classify_text),
    ("fill", "Suggest words for each [MASK] in a text.", predict.add_fill_arguments, predict.fill),
    ("eval", "Score a model on labelled data.", evaluate.add_evaluate_arguments, evaluate.evaluate),
    ("score", "Score captions in COCO's files.", evaluate.add_score_arguments, evaluate.score),
    ("check-data", "Find problems in data before a long run.", check_data.add_arguments, check_data.run),
    ("convert", "Turn a checkpoint of the original into a model folder.", convert.add_arguments, convert.run),
    ("combine", "Make one model of tasks that were taught apart.", export.add_combine_arguments, export.combine),
    ("fold", "Keep only the dense weights that some tasks use.", export.add_fold_arguments, export.fold),
    (
        "export",
        "Write a model as ONNX, or a task for transformers, PEFT or llama.cpp.",
        export.add_export_arguments,
        export.export,
    ),
    ("cache", "Show or clear the cache of encoded pictures.", cache.add_arguments, cache.run),
    ("index", "Embed a folder of photos and clips for search.", search.add_index_arguments, search.index),
    ("search", "Find indexed files by text or by example.", search.add_search_arguments, search.search),
    ("inspect", "Write an HTML report on a run or a model.", inspection.add_inspect_arguments, inspection.inspect),
    (
        "interference",
        "Measure where tasks conflict, by layer.",
        inspection.add_interference_arguments,
        inspection.interference,
    ),
    ("app", "Try a model in the browser.", app.add_arguments, app.run),
    ("review", "Label a folder by checking a model's suggestions.", review.add_arguments, review.run),
    ("serve", "Serve a model's tasks over the OpenAI API.", serve.add_arguments, serve.run),
)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("uniperceiver", description="One transformer for images, video and text.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary, add_arguments, run in _COMMANDS:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        add_arguments(command)
    # Only a parser with no subcommands lets options stand between its files or overrides.
    if arguments and arguments[0] in commands.choices:
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    options = _parse(list(sys.argv[1:] if arguments is None else arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A caption or file name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    with logging_to_stderr():
        try:
            if getattr(options, "revision", None):
                from uniperceiver.loading.locating import at_revision

                options.model = at_revision(options.model, options.revision)
            return options.run(options)
        except BrokenPipeError:  # The reader has left, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (InputError, OSError) as error:
            logging.getLogger(__name__).error("%s", error)
            return 1
        except KeyboardInterrupt as interrupt:
            print(str(interrupt) or "Interrupted.", file=sys.stderr)
            return 128 + getattr(interrupt, "number", signal.SIGINT)
