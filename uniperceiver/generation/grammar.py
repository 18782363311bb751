"""A rule that lets a reply be nothing but JSON of a given schema. V tokens."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer
from torch import Tensor

from uniperceiver.errors import InputError
from uniperceiver.generation.rules import Written

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""That of `json.dumps`, which writes the replies of training."""
_RULED_OUT = -1e9
"""Finite, so that the allowed tokens share all the probability."""


class Grammar:
    """A compiled schema. A reply starts with `prefix`, and `size` is V."""

    def __init__(self, schema: dict[str, Any], prefix: str, backend: Tokenizer, end: int, size: int) -> None:
        self.tokenizer = _vocabulary(backend, end, size)
        self._start = LLMatcher(self.tokenizer, compile_schema(schema, prefix), log_level=0)

    def follower(self) -> "Follower":
        return Follower(self._start.deep_copy())

    def misfit(self, ids: Sequence[int]) -> str | None:
        """For a whole reply that the schema does not allow, its text up to and including the first wrong token."""
        fitting = self._start.deep_copy().validate_tokens(list(ids))
        return None if fitting == len(ids) else self.tokenizer.decode_str(list(ids[: min(fitting + 1, len(ids) - 1)]))

    def pieces(self, ids: Sequence[int]) -> list[bytes]:
        """The bytes of each token."""
        return [b"" if each == self.tokenizer.eos_token else self.tokenizer.decode_bytes([each]) for each in ids]


class Follower:
    """Keeps track of where one reply, with one beam, stands in the schema."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher, self._read = matcher, 0

    def __call__(self, written: Written, logits: Tensor) -> Tensor:
        self._catch_up(written[0])
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise InputError(f"The schema cannot be enforced: {self._matcher.get_error().splitlines()[0]}")
        return logits.masked_fill(allowed.to(logits.device) == 0, _RULED_OUT)

    def forced(self, tokens: Sequence[int]) -> list[int]:
        """The keys and punctuation that must come next, cut into the tokens that the whole text would have."""
        self._catch_up(tokens)
        return self._matcher.compute_ff_tokens()

    def _catch_up(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens[self._read :]))
        self._read = len(tokens)


def compile_schema(schema: dict[str, Any], prefix: str = "") -> str:
    """The source of its grammar. A schema that is malformed, or cannot be enforced whole, is an InputError."""
    body = json.dumps(_closed(schema) | {"x-guidance": _LAYOUT})
    source = LLMatcher.grammar_from_lark(f"start: {json.dumps(prefix) if prefix else ''} value\nvalue: %json {body}")
    if problems := LLMatcher.validate_grammar_with_warnings(source)[1]:
        raise InputError(f"The schema cannot be enforced: {problems[0].splitlines()[0]}")
    return source


@functools.lru_cache(maxsize=2)
def _vocabulary(backend: Tokenizer, end: int, size: int) -> LLTokenizer:
    return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=end)


def _closed(schema: Any) -> Any:
    """Unless a schema says otherwise, an object gets no keys but those that it lists."""
    if not isinstance(schema, dict):
        return [_closed(each) for each in schema] if isinstance(schema, list) else schema
    closed = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf"}:
        closed[key] = _closed(schema[key])
    for key in (key for key in ("properties", "$defs", "definitions") if isinstance(schema.get(key), dict)):
        closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required):
        closed = {"type": "object", "additionalProperties": False} | closed
    return closed
