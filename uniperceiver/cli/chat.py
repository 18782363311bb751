"""`uniperceiver chat`."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Iterator
from os.path import exists
from pathlib import Path
from typing import Any

from uniperceiver.cli.common import load_predictor
from uniperceiver.cli.output import emit
from uniperceiver.cli.predict import decoding_options
from uniperceiver.errors import InputError
from uniperceiver.printing import printable
from uniperceiver.tasks.replies import GeneratedText, warn_of_cut

Messages = list[dict[str, Any]]
Ask = Callable[[Messages], Iterator[GeneratedText]]

_HELP = "Type a message. /image FILE shows a picture with the next one, /clear starts anew, and /exit ends."

logger = logging.getLogger(__name__)


def chat(options: argparse.Namespace) -> int:
    opening = [] if options.system is None else [{"role": "system", "content": options.system}]
    given = None if options.messages is None else _read_messages(options.messages)
    predictor, settings = load_predictor(options), decoding_options(options)

    def ask(messages: Messages) -> Iterator[GeneratedText]:
        return predictor.chat([*opening, *messages], stream=True, **settings)

    if given is None:
        return _dialogue(ask, options.json)
    _show(ask(given), options.json)
    return 0


def _read_messages(path: Path) -> Messages:
    """A picture that is not found from the current folder is looked for beside the file."""
    try:
        messages = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(messages, list):
        raise InputError(f'{path} must hold a list of messages such as {{"role": "user", "content": "Hello."}}.')
    contents = [each.get("content") for each in messages if isinstance(each, dict)]
    for part in (part for each in contents if isinstance(each, list) for part in each if isinstance(part, dict)):
        for key in part.keys() & {"image", "video", "path", "url"}:
            if isinstance(name := part[key], str) and not exists(name) and exists(path.parent / name):
                part[key] = str(path.parent / name)
    return messages


def _dialogue(ask: Ask, as_json: bool) -> int:
    history: Messages = []
    pictures, status = [], 0
    logger.info("%s", _HELP)
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()) or line.strip() == "/exit":
            return status
        command, _, rest = (text := line.strip()).partition(" ")
        if command == "/image":  # A terminal puts quotes around a file that is dropped on it.
            pictures.append({"type": "image", "image": Path(rest.strip().strip("'\"")).expanduser()})
        elif command == "/clear":
            history, pictures = [], []
        elif text:
            asked, pictures = {"role": "user", "content": [*pictures, {"type": "text", "text": text}]}, []
            try:
                history += [asked, {"role": "assistant", "content": _show(ask([*history, asked]), as_json)}]
            except InputError as error:
                logger.error("%s", error)
                status = 1


def _show(pieces: Iterator[GeneratedText], as_json: bool) -> str:
    """Print a reply as it comes, and return it."""
    parts: list[GeneratedText] = []
    for piece in pieces:
        if not parts and piece.familiar is False:
            logger.warning("This is unlike the training pictures.")
        parts.append(piece)
        print("" if as_json else printable(piece), end="", flush=True)
    row, familiar = {"reply": "".join(parts), "finish_reason": parts[-1].finish_reason}, parts[-1].familiar
    emit(as_json, row if familiar is None else {**row, "familiar": familiar}, "")
    warn_of_cut(parts[-1:])
    return "".join(parts)
