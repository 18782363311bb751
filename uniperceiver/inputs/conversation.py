"""What a chat model is told: messages, each a role and parts."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from uniperceiver.errors import InputError

Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class Picture:
    """An image, a file of several pages or a clip, at its place in a message."""

    source: Any
    """A path, or anything else that `load_image` takes."""


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | Picture, ...]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...] = ()

    @classmethod
    def about(cls, source: Any, text: str) -> "Conversation":
        """The user shows one picture, and says `text`."""
        return cls((Message("user", (Picture(source), text)),))

    @classmethod
    def from_messages(cls, messages: Sequence[Mapping[str, Any]]) -> "Conversation":
        """From a list of `role` and `content`, as transformers and the OpenAI client take it."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError('A conversation is a list of messages such as {"role": "user", "content": "Hello."}.')
        return cls(tuple(_message(each, f"Message {number}") for number, each in enumerate(messages, 1)))

    @property
    def pictures(self) -> list[Any]:
        """The source of each, in order."""
        return [part.source for each in self.messages for part in each.parts if isinstance(part, Picture)]

    def with_instruction(self, text: str) -> "Conversation":
        """With `text` on a line of its own at the end of each of the user's turns."""

        def instructed(message: Message) -> Message:
            line = f"\n{text}" if message.text else text
            return replace(message, parts=(*message.parts, line)) if message.role == "user" else message

        return Conversation(tuple(map(instructed, self.messages))) if text else self


def _message(value: Any, where: str) -> Message:
    if not isinstance(value, Mapping) or value.get("role") not in get_args(Role):
        raise InputError(f"{where} needs a role: system, user or assistant.")
    content = value.get("content")
    if isinstance(content, str):
        return Message(value["role"], (content,))
    if not isinstance(content, list | tuple) or not content:
        raise InputError(f"{where} needs a content: a text, or a list of parts.")
    return Message(value["role"], tuple(_part(each, f"{where}, part {at}") for at, each in enumerate(content, 1)))


def _part(value: Any, where: str) -> str | Picture:
    kind = value.get("type") if isinstance(value, Mapping) else None
    if kind == "text" and isinstance(value.get("text"), str):
        return value["text"]
    if kind not in ("image", "image_url", "video"):
        raise InputError(f'{where} must be {{"type": "text", "text": ...}} or {{"type": "image", "image": ...}}.')
    source = next((value[key] for key in (kind, "path", "url") if value.get(key) is not None), None)
    source = source.get("url") if isinstance(source, Mapping) else source
    if source is None:
        raise InputError(f"{where} names no file: give its path as `{kind}`.")
    return Picture(inline_bytes(source, where) if isinstance(source, str) and source.startswith("data:") else source)


def inline_bytes(address: str, where: str) -> bytes:
    """The file that a `data:` address holds."""
    try:
        return base64.b64decode(address.partition(",")[2])
    except ValueError as error:
        raise InputError(f"{where} has a data: address that is cut off or not valid base64.") from error
