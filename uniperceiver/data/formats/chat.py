"""Conversations: LLaVA's `conversations`, the `messages` of transformers and OpenAI, and rows of instructions."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from uniperceiver.data.rows import Annotations, Row, as_json, as_text, by_plain_key, file_row, plain
from uniperceiver.errors import InputError
from uniperceiver.inputs.conversation import Conversation, Message, Picture, Role
from uniperceiver.inputs.media_files import VIDEO_SUFFIXES

logger = logging.getLogger(__name__)

# A mark owns the line break after it and, at either end of a text, the space or line break that sets it off.
_MARK = re.compile(r"(\A<(?:image|video)> |[ \n]?<(?:image|video)>\Z|<(?:image|video)>\n?)")
_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")
_TOOL_ROLES = ("tool", "toolcall", "toolresponse", "function", "functioncall", "observation")
_MEDIA_KEYS = ("image", "images", "video", "videos", "imagepath", "img", "file", "filename")


def turns_of(value: dict[str, Any]) -> list[Any]:
    """Empty unless this is a conversation."""
    keyed = by_plain_key(value)
    turns = keyed.get("conversations") or keyed.get("conversation") or keyed.get("messages")
    return turns if isinstance(turns, list) and "question" not in keyed else []


def read(path: Path, chats: Sequence[tuple[str, Any]]) -> Annotations:
    """A row for each turn of the user that is answered, with all that was said up to it."""
    rows: list[Row] = []
    unused: dict[str, list[str]] = {}
    for origin, value in chats:
        keyed = by_plain_key(value)
        listed = [keyed[key] for key in _MEDIA_KEYS if keyed.get(key)]
        if not any(keyed.get(key) for key in ("video", "videos")):
            listed = listed[:1]  # The other keys name the same picture again.
        files = [file for each in listed for file in (each if isinstance(each, list) else [each])]
        messages, cause = _messages(path, origin, turns_of(value) or [None], files)
        system, split = _system(keyed.get("system"), origin), as_text(keyed.get("split"), origin, "split") or None
        for number, (asked, reply) in enumerate(zip(messages, [*messages[1:], None], strict=False), 1):
            if asked.role == "user" and reply and reply.role == "assistant":
                row = Row(f"{origin}, turn {number}", question=asked.text, answers=(reply.text,), split=split)
                row.id = None if keyed.get("id") is None else f"{keyed['id']}#{number}"
                row.conversation = Conversation((*system, *messages[:number]))
                row.name = "".join(each.name for each in row.conversation.pictures[-1:])
                rows.append(row)
        if cause:
            unused.setdefault(cause, []).append(f"{origin}, turn {len(messages) + 1}")
        elif messages[-1].role == "user":
            unused.setdefault("a question with no answer", []).append(f"{origin}, turn {len(messages)}")
    for cause, places in unused.items():
        logger.warning("%s: %s is left out, with any later turns (%d in all).", places[0], cause, len(places))
    return Annotations("question", rows)


def instruction(path: Path, origin: str, files: list[Any], question: str, system: Any, history: Any) -> Row:
    """The row of a question without its marks. It has a conversation if one file and one text do not say it all."""
    if not isinstance(history or [], list) or not all(isinstance(pair, list) for pair in history or []):
        raise InputError(f"{origin}: expected the history as a list of [question, answer] pairs.")
    texts = [*(text for pair in history or [] for text in pair), question]
    turns = [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]
    messages, cause = _messages(path, origin, turns, files)
    if cause:
        raise InputError(f"{origin}: has {cause}. Give each <image> its file.")
    conversation = Conversation((*_system(system, origin), *messages))
    row = replace(conversation.pictures[-1]) if files else Row(origin)
    row.question = messages[-1].text
    row.conversation = conversation if len(files) != 1 or len(conversation.messages) > 1 else None
    return row


def _system(text: Any, origin: str) -> list[Message]:
    return [Message("system", (text,))] if (text := as_text(text, origin, "system text")) else []


def _messages(path: Path, origin: str, turns: list[Any], files: list[Any]) -> tuple[list[Message], str]:
    """The messages up to the first that cannot be used, and why not. The source of each picture is a `Row`."""
    waiting, messages = [file_row(path, origin, file) for file in files], list[Message]()
    for number, turn in enumerate(turns, 1):
        where, turn = f"{origin}, turn {number}", by_plain_key(turn) if isinstance(turn, dict) else {}
        speaker = plain(str(turn.get("role") or turn.get("from")))
        if speaker in _TOOL_ROLES or turn.get("toolcalls"):
            return _with_unmarked(messages, waiting), "a use of a tool"
        if speaker not in _ROLES:
            raise InputError(f"{where}: expected a turn with the role user, assistant or system, and its content.")
        parts = list(_parts(path, where, _ROLES[speaker], turn.get("content", turn.get("value")), waiting))
        # Some sets repeat the mark of their one picture in every turn.
        if None in parts and not (len(files) == 1 and Conversation(tuple(messages)).pictures):
            return messages, "a picture with no file"
        messages.append(Message(_ROLES[speaker], tuple(filter(None, parts))))
    return _with_unmarked(messages, waiting), ""


def _parts(path: Path, where: str, role: Role, content: Any, waiting: list[Row]) -> Iterator[str | Picture | None]:
    """A picture with no name of its own is taken from those `waiting`, and is None if they have run out."""

    def take(video: bool) -> Picture | None:
        alike = (at for at, row in enumerate(waiting) if (Path(row.name).suffix.lower() in VIDEO_SUFFIXES) == video)
        return Picture(waiting.pop(next(alike, 0))) if waiting else None

    parts = content if isinstance(content, list) else [content]
    kinds = [str(part.get("type")).removeprefix("input_") if isinstance(part, dict) else "" for part in parts]
    if not all(kind.startswith(("text", "output_text", "image", "video")) for kind in kinds) and any(kinds):
        is_data = not any(kind.startswith(("text", "image", "video")) for kind in kinds)
        parts, kinds = ([as_json(content)], [""]) if is_data else (parts, kinds)
    for part, kind in zip(parts, kinds, strict=True):
        if kind.startswith(("image", "video")):
            name = part.get(kind) or part.get("image_url") or part.get("path") or part.get("url")
            name = name.get("url", name) if isinstance(name, dict) else name
            yield Picture(file_row(path, where, name)) if name else take(kind.startswith("video"))
            continue
        if kind and "text" not in part:
            raise InputError(f"{where}: a part has the type {kind!r}. Only text, images and videos are read.")
        text = as_text(part["text"] if kind else part, where, "text", trim=False)
        for at, piece in enumerate(_MARK.split(text) if role == "user" else [text]):
            is_mark = at % 2 and (waiting or "image" in piece)  # With no clip to show, <video> is HTML.
            yield take("video" in piece) if is_mark else piece


def _with_unmarked(messages: list[Message], waiting: list[Row]) -> list[Message]:
    """Pictures that no mark placed go before the first text of the user."""
    for at, first in [(at, each) for at, each in enumerate(messages) if each.role == "user" and waiting][:1]:
        start = next((place for place, part in enumerate(first.parts) if isinstance(part, str)), len(first.parts))
        messages[at] = Message("user", (*first.parts[:start], *map(Picture, waiting), *first.parts[start:]))
    return messages
