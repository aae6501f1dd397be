"""OpenAI's request bodies. A parameter is honoured or refused by name, never ignored."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from tokenmill.engine.request import SamplingParams
from tokenmill.text.chat import Message

MAX_BODY_BYTES = 8 << 20

Stop = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # What clients send unasked: parameters that we lack, at the value that changes nothing.
    NEUTRAL: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {key: value for key, value in body.items() if value is not None}
        for key, neutral in cls.NEUTRAL.items():
            value = given.pop(key, neutral)
            # `logprobs: 0` asks for something, though 0 == False.
            if value != neutral or isinstance(value, bool) != isinstance(neutral, bool):
                raise ValueError(f"{key} is not supported, except at its default")
        return given


class StreamOptions(_Body):
    include_usage: bool = False


class GenerationBody(_Body, SamplingParams):
    NEUTRAL: ClassVar[dict[str, Any]] = {
        "best_of": 1,
        "echo": False,
        "logprobs": False,
        "logit_bias": {},
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "response_format": {"type": "text"},
        "tools": [],
        "store": False,
    }

    model: str = ""
    stop: Stop = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""

    def sampling(self) -> SamplingParams:
        return SamplingParams(**self.model_dump(include=set(SamplingParams.model_fields)))


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("send one prompt in each request")
        return prompt[0]
    return prompt


class CompletionBody(GenerationBody):
    prompt: Annotated[str | list[StrictInt], BeforeValidator(_one_prompt)]
    max_tokens: Annotated[int, Field(ge=1)] | None = 16


class _TextPart(_Body):
    type: Literal["text"]
    text: str


class _ChatMessage(_Body):
    NEUTRAL: ClassVar[dict[str, Any]] = {"annotations": [], "tool_calls": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]


class ChatBody(GenerationBody):
    messages: Annotated[list[_ChatMessage], Field(min_length=1, max_length=4096)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None

    def sampling(self) -> SamplingParams:
        limit = self.max_completion_tokens or self.max_tokens
        return super().sampling().model_copy(update={"max_tokens": limit})

    def conversation(self) -> list[Message]:
        return [
            Message(
                "system" if m.role == "developer" else m.role,
                m.content if isinstance(m.content, str) else "\n".join(p.text for p in m.content),
            )
            for m in self.messages
        ]
