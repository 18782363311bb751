"""The bodies of requests, as the `openai` package sends them. A key that is not listed here is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MOST_ITEMS = 256
"""Of any list: messages, parts, inputs or labels."""
_SHORT = Field(min_length=1, max_length=MOST_ITEMS, fail_fast=True)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave out, and send our messages back with null in every other field."""
        if not isinstance(given, dict):
            return given
        if len(given) > MOST_ITEMS:
            raise ValueError("it has too many keys")
        return {key: value for key, value in given.items() if value is not None}


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _as_parts(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


Texts = Annotated[list[str], _SHORT, BeforeValidator(_listed)]


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageURL(Body):
    url: str = Field(description="A data: address in base64, of a picture, a TIFF or a PDF.")
    detail: Literal["auto", "high"] = Field("auto", description="Both mean the task's own resolution.")


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageURL


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], _SHORT, BeforeValidator(_as_parts)
    ] = Field(description="A text, or a list of parts.")


class JSONSchema(Body):
    name: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = Field(True, description="A schema is enforced either way.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JSONSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema needs the key json_schema, and no other type takes it")
        return self


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class TaskRequest(Body):
    model: str = Field(description="A task's name, or base.")
    user: str = Field("", description="Not stored.")


class ChatRequest(TaskRequest):
    messages: Annotated[list[ChatMessage], _SHORT]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = Field(None, description="By default the task's own schema, if it has one.")
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1, description="The older name of max_completion_tokens.")
    temperature: float | None = Field(None, ge=0, le=2, description="By default the task's own, which is usually 0.")
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=4), BeforeValidator(_listed)
    ] = []
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    top_k: int | None = Field(None, ge=0, lt=2**31, description="Not in OpenAI's API.")
    repetition_penalty: float | None = Field(None, description="Not in OpenAI's API.")
    resolution: int | None = Field(None, description="The longest side before tiling. Not in OpenAI's API.")
    # Many clients spell out these defaults.
    n: Literal[1] = 1
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    store: Literal[False] = False


class EmbeddingRequest(TaskRequest):
    input: Texts = Field(description="One or more texts, or pictures as data: addresses.")
    encoding_format: Literal["float", "base64"] = "float"


class ClassifyRequest(TaskRequest):
    input: Texts = Field(description="One or more pictures as data: addresses, or texts for a task that reads those.")
    labels: Texts | None = Field(None, description="By default the task's own classes.")
