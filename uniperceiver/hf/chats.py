"""Conversations in the form that transformers gives them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers.image_utils import load_image

from uniperceiver.errors import InputError

Conversation = Sequence[Mapping[str, Any]]


class Turn(NamedTuple):
    picture: Any
    """None where the message only marks its place."""
    argument: str
    """The processor's `images` or `videos`."""
    text: str
    reply: str


def read_conversation(conversation: Conversation) -> Turn:
    if [message["role"] for message in conversation] not in (["user"], ["user", "assistant"]):
        raise InputError("This model takes one message from the user, and perhaps a reply: no system or later turns.")
    contents = [message["content"] for message in conversation] + [""]
    asked, reply = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents[:2])
    pictures = [part for part in asked if part["type"] != "text"]
    if [part["type"] for part in pictures] not in (["image"], ["video"]):
        raise InputError("The user's message must hold exactly one image or video.")
    kind = pictures[0]["type"]
    picture = next((pictures[0][key] for key in (kind, "url", "path", "base64") if key in pictures[0]), None)
    if kind == "image" and isinstance(picture, str):  # It may be an address or encoded, as transformers allows.
        picture = load_image(picture)
    text, answer = ("".join(part["text"] for part in parts if part["type"] == "text") for parts in (asked, reply))
    return Turn(picture, f"{kind}s", text, answer)
