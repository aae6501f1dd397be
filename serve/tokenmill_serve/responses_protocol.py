"""The body of `/v1/responses`, which is a chat in other words. Nothing is kept between requests."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from tokenmill.errors import checked
from tokenmill_serve.protocol import Body, ChatBody, Few, GenerationBody, Schema


class _Part(Body):
    LABELS = ("annotations", "logprobs", "parsed")

    type: Literal["input_text", "output_text"]
    text: str


def _as_parts(content: str | list[_Part]) -> Any:
    return (
        content if isinstance(content, str) else [{"type": "text", "text": p.text} for p in content]
    )


class _Item(Body):
    LABELS = ("id", "status", "parsed_arguments")


class _Message(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[_Part], Few]


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    arguments: str


class _Result(_Item):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: str | Annotated[list[_Part], Few]


class _Function(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = True

    def for_chat(self) -> dict[str, Any]:
        return {
            "type": "function",
            "function": self.model_dump(exclude={"type"}, exclude_unset=True),
        }


class _Text(Body):
    NEUTRAL: ClassVar[dict[str, Any]] = {"verbosity": "medium"}

    format: Schema = Field(default_factory=lambda: {"type": "text"})


class ResponsesBody(Body):
    NEUTRAL: ClassVar[dict[str, Any]] = {
        "previous_response_id": None,
        "conversation": None,
        "store": False,
        "background": False,
        "include": [],
        "top_logprobs": 0,
        "truncation": "disabled",
    }
    LABELS = GenerationBody.LABELS

    model: str = ""
    input: str | Annotated[list[_Message | _Call | _Result], Few]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    cache_salt: str = ""
    text: _Text = _Text()
    tools: Annotated[list[_Function], Field(max_length=128, default_factory=list)]
    tool_choice: Literal["none", "auto", "required"] | _Function = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False

    def as_chat(self) -> ChatBody:
        same = {"temperature", "top_p", "seed", "cache_salt", "parallel_tool_calls", "stream"}
        form = dict(self.text.format)
        if form.get("type") == "json_schema":
            form = {"type": form.pop("type"), "json_schema": form}
        choice = self.tool_choice
        return checked(
            ChatBody,
            **self.model_dump(include=same),
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            response_format=form,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.for_chat(),
        )

    def _messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            if isinstance(item, _Message):
                messages.append({"role": item.role, "content": _as_parts(item.content)})
            elif isinstance(item, _Result):
                messages.append(
                    {
                        "role": "tool",
                        "content": _as_parts(item.output),
                        "tool_call_id": item.call_id,
                    }
                )
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {
                    "id": item.call_id,
                    "function": {"name": item.name, "arguments": item.arguments},
                }
                messages[-1].setdefault("tool_calls", []).append(call)
        return messages
