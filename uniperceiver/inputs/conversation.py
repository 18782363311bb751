"""What a chat model is told: messages, each a role and parts."""

from dataclasses import dataclass
from typing import Any, Literal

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

    @property
    def pictures(self) -> list[Any]:
        """The source of each, in order."""
        return [part.source for each in self.messages for part in each.parts if isinstance(part, Picture)]
