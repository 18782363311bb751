"""Conversations about pictures: LLaVA's `conversations`, or `messages` as transformers' chat templates take them."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from uniperceiver.data.rows import as_text, by_plain_key, plain
from uniperceiver.errors import InputError

logger = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"\s*<(?:image|video)>\s*")
_ROLES = {"user": "user", "human": "user"} | dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")
_ROLES |= dict.fromkeys(("system", "developer", "tool", "function", "functioncall", "observation"), "other")
_MEDIA_KEYS = ("image", "images", "video", "videos", "imagepath", "filename")


def turns_of(value: dict[str, Any]) -> list[Any]:
    """Empty unless this is a conversation."""
    keyed = by_plain_key(value)
    turns = keyed.get("conversations") or keyed.get("conversation") or keyed.get("messages")
    return turns if isinstance(turns, list) and "question" not in keyed else []


def questions(conversations: Sequence[tuple[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """An object for each turn of the user that is answered. It is about the last picture shown."""
    found, unused = [], {}
    for origin, value in conversations:
        keyed = by_plain_key(value)
        listed: Any = next((keyed[key] for key in _MEDIA_KEYS if keyed.get(key)), [])
        waiting = list(listed) if isinstance(listed, list) else [listed]
        shown, asked = list(waiting), {}
        for number, turn in enumerate(turns_of(value) or [None], 1):
            where = f"{origin}, turn {number}"
            role, text, pictures = _turn(turn, where, waiting)
            shown = pictures or shown
            if role == "user":
                unused[where] = "no answer" if len(shown) == 1 else "several images" if shown else "no image file"
                own = None if keyed.get("id") is None else f"{keyed['id']}#{number}"
                asked = {where: {"file": shown, "id": own, "question": text, "split": keyed.get("split")}}
            elif role == "assistant" and asked and len(shown) == 1:
                where, question = asked.popitem()
                if unused[where] == "no answer":
                    found.append((where, question | {"answer": text}))
                    del unused[where]
    for cause in dict.fromkeys(unused.values()):
        places = [where for where in unused if unused[where] == cause]
        logger.warning("%s: a question with %s is left out (%d in all).", places[0], cause, len(places))
    return found


def _turn(turn: Any, where: str, waiting: list[Any]) -> tuple[str, str, list[Any]]:
    """Who speaks, the text, and the pictures. A picture with no name of its own is the next of those `waiting`."""
    turn = by_plain_key(turn) if isinstance(turn, dict) else {}
    if not (role := _ROLES.get(plain(str(turn.get("role") or turn.get("from"))))):
        raise InputError(f"{where}: expected a turn with the role user, assistant or system, and its content.")
    content, texts, named = turn.get("content") or turn.get("value"), [], []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and str(part.get("type")).startswith(("image", "video")):
            name = part.get(part["type"]) or part.get("path") or part.get("url")
            named.append(name.get("url") if isinstance(name, dict) else name)
        else:
            texts.append(as_text(part.get("text") if isinstance(part, dict) else part, where, "text"))
    text, marks = _PLACEHOLDER.subn(" ", " ".join(texts))
    pictures = [name or waiting.pop(0) for name in named or [None] * marks if name or waiting]
    return role, text.strip(), [name for name in pictures if not str(name).startswith("data:")]
