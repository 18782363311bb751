"""From a conversation to its tokens, by the model's own chat template."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from uniperceiver.errors import InputError
from uniperceiver.inputs.conversation import Conversation, Message
from uniperceiver.inputs.formats import ChatFormat
from uniperceiver.inputs.tokenizer import TextTokenizer
from uniperceiver.model import ChatConfig
from uniperceiver.segments import SLOT

Grid = tuple[int, int]
"""The rows and columns of a page's tiles. (0, 0) is one view."""

_GUARD = "\ud800"
"""Put inside a special token that a user's text spells. The tokenizer takes no lone surrogate, so no text has one."""


class Tokens(NamedTuple):
    ids: list[int]
    """With `SLOT` where a token of a tile goes."""
    learned: list[bool]
    """True on the assistant's turns, each with its end token."""


class ChatTemplate:
    def __init__(self, tokenizer: TextTokenizer, tile_tokens: int) -> None:
        assert tokenizer.format.chat is not None
        self.tokenizer, self.format, self.tile_tokens = tokenizer, tokenizer.format.chat, tile_tokens
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special = {token.content: index for index, token in added.items() if token.special}
        self._end = str(tokenizer.backend.id_to_token(tokenizer.format.end_id))
        spellings = sorted({*self._special, self.format.image_token}, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, spellings))})")

    def encode(self, conversation: Conversation, pages: Sequence[Sequence[Grid]]) -> Tokens:
        """Up to where the assistant's next reply begins. `pages` has the grids of each picture's pages or frames."""
        if conversation.messages[-1].role != "user":
            raise InputError("The conversation must end with a message from the user, which the model then answers.")
        counts = iter(map(len, pages))
        messages = [self._as_dict(each, counts) for each in conversation.messages]
        text, grids = render(self.format, messages, prompt=True), [grid for each in pages for grid in each]
        if text.count(self.format.image_token) != len(grids):
            raise InputError("The model's chat template leaves out a picture. Show pictures in the user's turns.")
        # A reply is tokenised by itself, as it would be generated, so its first token never merges with the template.
        edges = [0]
        for at in (at for at, message in enumerate(messages) if at and message["role"] == "assistant"):
            start = len(before := render(self.format, messages[:at], prompt=True))
            if text.startswith(before) and self._end in text[start:]:
                edges += [start, text.index(self._end, start) + len(self._end)]
        result, waiting = Tokens([], []), iter(grids)
        for number, (start, stop) in enumerate(zip(edges, [*edges[1:], len(text)], strict=True)):
            first, *rest = text[start:stop].split(self.format.image_token)
            ids = self._ids(first + "".join(self._markup(next(waiting)) + after for after in rest))
            result.ids.extend(ids)
            result.learned.extend(number % 2 == 1 and token != SLOT for token in ids)
        return result

    def _as_dict(self, message: Message, counts: Iterator[int]) -> dict[str, Any]:
        content: list[dict[str, str]] = []
        for part in message.parts:
            if not isinstance(part, str):
                content += [{"type": "image"}] * next(counts)
                continue
            # Neighbouring texts are joined first, since together they might spell a special token.
            before = content.pop()["text"].replace(_GUARD, "") if content and "text" in content[-1] else ""
            whole = before + self.tokenizer.clean(part)
            content.append({"type": "text", "text": self._pattern.sub(lambda x: _GUARD.join(x[0]), whole)})
        return {"role": message.role, "content": content}

    def _markup(self, grid: Grid) -> str:
        values = {"rows": grid[0], "columns": grid[1], "tile": self.format.image_token}
        return _filled(self.format.picture, self.format, values)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = []
        for number, piece in enumerate(self._pattern.split(text)):
            if number % 2 == 0:
                ids += self.tokenizer.encode(piece.replace(_GUARD, ""))
            else:
                ids += [SLOT] * self.tile_tokens if piece == self.format.image_token else [self._special[piece]]
        return ids


def render(format: ChatFormat, messages: Sequence[dict[str, Any]], *, prompt: bool) -> str:
    """With `prompt`, the text ends where the assistant's reply begins."""
    return _filled(format.template, format, {"messages": messages, "add_generation_prompt": prompt})


def _filled(template: str, format: ChatFormat, values: dict[str, Any]) -> str:
    try:
        return _compiled(template).render(dict(format.variables) | values)  # type: ignore[arg-type]
    except (TemplateError, TypeError) as error:
        raise InputError(f"The model's chat template refuses this conversation: {error}") from error


def one_exchange(chat: ChatConfig, marker: int, backend: Tokenizer) -> ChatFormat:
    """For a model that was stored with only the ids of one exchange: a template for that, which refuses all else."""
    parts = {
        "opening": chat.opening,
        "closing": (*chat.closing, marker),
        "before": chat.before_image,
        "after": chat.after_image,
    }
    refusal = "{{ raise_exception('it was stored by an earlier release, and reads one question about one view') }}"
    template = (
        f"{{% if messages | length > 1 or messages[0].content[0].type != 'image' %}}{refusal}{{% endif %}}"
        "{{ opening }}{% for part in messages[0].content %}{{ part.get('text', '<image>') }}{% endfor %}{{ closing }}"
    )
    texts = tuple((name, backend.decode(list(ids), skip_special_tokens=False)) for name, ids in parts.items())
    return ChatFormat(
        template, f"{{% if rows %}}{refusal}{{% endif %}}{{{{ before + tile + after }}}}", variables=texts
    )


class _GenerationTag(Extension):
    """transformers' `{% generation %}`, which marks the assistant's text and adds nothing to it."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    """In the environment that transformers gives templates. Importing it from there would take seconds."""
    extensions = [_GenerationTag, loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)
