"""OpenAI's request bodies. A parameter is honoured or refused by name, never ignored."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictInt,
    model_validator,
)

from tokenmill.engine.request import SamplingParams
from tokenmill.text.grammars import choice_rule, json_rule, regex_rule

MAX_BODY_BYTES = 8 << 20
MAX_CHOICES = 1024  # prompts times n
_MAX_PATTERN = 8192


def _check_values(value: Any) -> Any:
    """llguidance compiles a pattern only when the answer reaches it, in quadratic memory."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("numbers must be finite")
    if isinstance(value, dict):
        patterns = [value.get("pattern"), *value]  # a key may be one of patternProperties
        if any(isinstance(text, str) and len(text) > _MAX_PATTERN for text in patterns):
            raise ValueError(f"a pattern or a key may have {_MAX_PATTERN} characters")
    for part in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    ):
        _check_values(part)
    return value


Schema = Annotated[dict[str, Any], AfterValidator(_check_values)]
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
Few = Field(max_length=4096, fail_fast=True)
Alternatives = Annotated[int, Field(ge=0, le=20, strict=True)]
Stop = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # What clients send unasked: parameters that we lack, at the value that changes nothing.
    NEUTRAL: ClassVar[dict[str, Any]] = {}
    # What changes no answer at any value.
    LABELS: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {k: v for k, v in body.items() if v is not None and k not in cls.LABELS}
        for key, neutral in cls.NEUTRAL.items():
            if given.pop(key, neutral) != neutral:
                raise ValueError(f"{key} is not supported, except at its default")
        return given


class StreamOptions(Body):
    NEUTRAL: ClassVar[dict[str, Any]] = {"include_obfuscation": False}

    include_usage: bool = False


class NamedSchema(Body):
    LABELS = ("name", "description", "strict")  # every schema is held to strictly

    schema_: Schema = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and only with that")
        return self


class StructuredOutputs(Body):
    json_: Schema | None = Field(default=None, alias="json")
    regex: Annotated[str, Field(min_length=1, max_length=_MAX_PATTERN)] | None = None
    choice: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None


class GenerationBody(Body, SamplingParams):
    NEUTRAL: ClassVar[dict[str, Any]] = {"best_of": 1, "store": False}
    LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")

    model: str = ""
    stop: Stop = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @model_validator(mode="after")
    def _check_structure(self) -> Self:
        if len(self._rules()) > 1:
            raise ValueError("give only one of response_format and the keys of structured_outputs")
        return self

    def sampling(self) -> SamplingParams:
        return SamplingParams(**self.model_dump(include=set(SamplingParams.model_fields)))

    def rule(self) -> str | None:
        """Of a grammar, for the answer's text."""
        return next(iter(self._rules()), None)

    def _rules(self) -> list[str]:
        form, structure = self.response_format, self.structured_outputs
        schemas = [
            {"type": "object"} if form.type == "json_object" else None,
            form.json_schema.schema_ if form.json_schema else None,
            structure.json_,
        ]
        rules = [json_rule(schema) for schema in schemas if schema is not None]
        rules += [regex_rule(structure.regex)] if structure.regex else []
        return rules + ([choice_rule(structure.choice)] if structure.choice else [])


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


class CompletionBody(GenerationBody):
    NEUTRAL: ClassVar[dict[str, Any]] = {**GenerationBody.NEUTRAL, "suffix": "", "tools": []}

    prompt: Annotated[list[str | Tokens], Field(max_length=MAX_CHOICES), BeforeValidator(_as_batch)]
    max_tokens: NonNegativeInt | None = 16
    logprobs: Annotated[
        Alternatives | None, BeforeValidator(lambda value: None if value is False else value)
    ] = None
    echo: bool = False


class TextPart(Body):
    type: Literal["text"]
    text: str


class _Function(Body):
    LABELS = ("strict",)

    name: ToolName
    description: str | None = None
    parameters: Schema | None = None


class Tool(Body):
    type: Literal["function"]
    function: _Function
    _given: Schema

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, given: Any, validate: Any) -> Any:
        tool = validate(given)
        tool._given = given
        return tool

    @property
    def as_given(self) -> Schema:
        """A chat template writes out every key, in the client's order."""
        return self._given


class _NamedChoice(Body):
    type: Literal["function"]
    function: _Function


class _Called(Body):
    LABELS = ("parsed_arguments",)

    name: ToolName
    arguments: str


class _Call(Body):
    LABELS = ("index",)

    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class ChatMessage(Body):
    NEUTRAL: ClassVar[dict[str, Any]] = {"annotations": []}
    LABELS = ("parsed",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Few] = ""
    tool_calls: Annotated[list[_Call], Few] = []
    tool_call_id: str = ""
    name: str = ""

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages have tool_calls")
        if self.name and self.role != "tool":
            raise ValueError("name is not supported: put it in the content")
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("content is required")
        return self


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=4096)]
Tools = Annotated[list[Tool], Field(max_length=128)]


class ChatBody(GenerationBody):
    NEUTRAL: ClassVar[dict[str, Any]] = {**GenerationBody.NEUTRAL, "echo": False}

    messages: Messages
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.tool_choice not in ("none", "auto") and not self.callable_tools():
            raise ValueError("tool_choice asks for a tool that is not in tools")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two tools have the same name")
        return self

    def sampling(self) -> SamplingParams:
        limit = self.max_completion_tokens or self.max_tokens
        return super().sampling().model_copy(update={"max_tokens": limit})

    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, _NamedChoice):
            return [t for t in self.tools if t.function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else self.tools


class TokenizeBody(Body):
    model: str = ""
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = []
    add_generation_prompt: bool = True

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeBody(Body):
    model: str = ""
    tokens: Tokens
