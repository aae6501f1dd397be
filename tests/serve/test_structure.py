"""Structured output and tool calls. A random model obeys only because it must."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.serve.test_api import CHAIN

ASK = {"model": "m", "messages": [{"role": "user", "content": "What is the weather in Paris?"}]}


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    unit: Literal["celsius", "fahrenheit"]
    days: int = pydantic.Field(ge=1, le=9)


WEATHER = openai.pydantic_function_tool(Weather, name="weather")
CLOCK = {"type": "function", "function": {"name": "clock"}}
NAMED = {"type": "function", "function": {"name": "weather"}}


def test_parse_gives_a_model_for_each_choice(service):
    reply = service.client.chat.completions.parse(**ASK, response_format=Weather, n=8, seed=0)
    assert len({choice.message.parsed.model_dump_json() for choice in reply.choices}) == 8
    assert service.client.responses.parse(model="m", input="Hi", text_format=Weather).output_parsed


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{2}/\d\/[a-c]+\\/"}, r"\d{2}/\d/[a-c]+\\/"),
        ({"regex": "a\nb/\nstart: /c"}, "a\nb/\nstart: /c"),
        ({"choice": ['say "no"', "是\n", "a | b"]}, r'say "no"|是\n|a \| b'),
        ({"json": {"type": "boolean"}}, "true|false"),
    ],
)
def test_patterns_and_choices(service, structure, pattern):
    settings = {
        "max_tokens": 200,
        "n": 6,
        "seed": 0,
        "extra_body": {"structured_outputs": structure},
    }
    for choice in service.client.completions.create(model="m", prompt="At", **settings).choices:
        assert re.fullmatch(pattern, choice.text), choice
        assert choice.finish_reason == "stop"


def test_a_json_object(smol):
    form = {"response_format": {"type": "json_object"}, "temperature": 0, "max_tokens": 200}
    reply = smol.client.chat.completions.create(**ASK, **form)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]


@pytest.mark.parametrize("choice", ["required", NAMED, "auto"])
def test_calls_obey_their_schemas_streamed_or_not(service, model, choice):
    # Left to choose, a random model would seldom open a call.
    eager = {model.tokenizer.backend.token_to_id("<tool_call>"): 5, 0: -2}
    settings = ASK | {"tools": [WEATHER, CLOCK], "tool_choice": choice, "logit_bias": eager}
    settings |= {"n": 6, "seed": 0, "max_tokens": 3000}
    whole = service.client.chat.completions.create(**settings).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in service.client.chat.completions.create(**settings, stream=True):
        state.handle_chunk(chunk)
    for ours, streamed in zip(whole, state.current_completion_snapshot.choices, strict=True):
        assert (ours.finish_reason, streamed.finish_reason) == ("tool_calls", "tool_calls")
        assert calls_of(ours.message) == calls_of(streamed.message)
        assert (ours.message.content or "") == (streamed.message.content or "")
        assert choice == "auto" or ours.message.content is None
        for name, arguments in calls_of(ours.message):
            schema = WEATHER["function"]["parameters"] if name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(arguments), schema)
    names = [[name for name, _ in calls_of(ours.message)] for ours in whole]
    assert names == [["weather"]] * 6 if choice == NAMED else max(map(len, names)) > 1


def test_a_call_cut_short_ends_with_length(service):
    settings = ASK | {"tools": [WEATHER], "tool_choice": NAMED, "seed": 0}
    full = service.client.chat.completions.create(**settings)
    for limit in range(1, full.usage.completion_tokens, 7):
        cut = service.client.chat.completions.create(**settings, max_tokens=limit).choices[0]
        assert (cut.finish_reason, cut.message.content or None) == ("length", None)
    assert (
        service.client.chat.completions.create(**settings, stop="unit").choices[0].finish_reason
        == "length"
    )


def test_a_round_trip_with_a_model_whose_template_ignores_tools(smol):
    settings = {"model": "m", "tools": [WEATHER], "temperature": 0, "max_tokens": 80}
    messages = list(ASK["messages"])
    called = smol.client.chat.completions.parse(messages=messages, tool_choice=NAMED, **settings)
    (call,) = called.choices[0].message.tool_calls
    assert call.function.parsed_arguments.city == "Paris"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees"}
    messages += [called.choices[0].message, result]
    answer = smol.client.chat.completions.create(messages=messages, tool_choice="none", **settings)
    assert "23" in answer.choices[0].message.content


def test_spelling_out_the_opening_binds_a_model_too(smol):
    pieces = json.load(smol.send("POST", "/tokenize", '{"prompt": "<tool_call>"}').getresponse())
    asked = [{"role": "user", "content": "Call the clock function."}]
    settings = {"model": "m", "messages": asked, "tools": [CLOCK], "parallel_tool_calls": False}
    settings |= {"logit_bias": {pieces["tokens"][0]: 12}, "presence_penalty": 2, "temperature": 0}
    reply = smol.client.chat.completions.create(**settings, max_tokens=60).choices[0]
    assert (calls_of(reply.message), reply.finish_reason) == ([("clock", "{}")], "tool_calls")


def test_results_are_paired_with_their_calls_by_id(service):
    def tokens(*results):
        calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
        messages = [*ASK["messages"], {"role": "assistant", "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": name, "content": name} for name in results]
        return json.load(
            service.send("POST", "/tokenize", json.dumps({"messages": messages})).getresponse()
        )

    assert tokens("b", "a")["tokens"] == tokens("a", "b")["tokens"]
    assert "tool_call_id" in tokens("c")["error"]["message"]


def test_a_tools_schema_is_tried_first_too(service):
    parameters = {"properties": {"x": {"$ref": "#/$defs/0"}}, "$defs": CHAIN["$defs"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    with pytest.raises(openai.BadRequestError, match="too deep or too large"):
        service.client.chat.completions.create(**ASK, tools=[tool], max_tokens=1)


def test_responses_are_chats_in_other_words(service):
    create, seeded = service.client.responses.create, {"extra_body": {"seed": 1}, "model": "m"}
    messages = [{"role": "system", "content": "Be brief."}, *ASK["messages"]]
    chat = service.client.chat.completions.create(messages=messages, max_tokens=20, **seeded)
    settings = {
        "instructions": "Be brief.",
        "input": messages[1]["content"],
        "max_output_tokens": 20,
    }
    whole = create(**settings, **seeded)
    assert (whole.output_text, whole.status) == (chat.choices[0].message.content, "incomplete")
    assert whole.usage.input_tokens == chat.usage.prompt_tokens
    events = list(create(**settings, **seeded, stream=True))
    assert "".join(e.delta for e in events if e.type.endswith(".delta")) == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        create(**settings, **seeded, previous_response_id=whole.id)


def test_a_tool_round_trip_through_responses(service):
    tool = {"type": "function", **WEATHER["function"]}
    settings = {"model": "m", "tools": [tool], "extra_body": {"seed": 1}}
    named = {"type": "function", "name": "weather"}
    with service.client.responses.stream(input="Hi", tool_choice=named, **settings) as stream:
        deltas = [event.delta for event in stream if event.type.endswith(".delta")]
        (call,) = stream.get_final_response().output
    assert Weather.model_validate_json(call.arguments) == Weather.model_validate_json(
        "".join(deltas)
    )

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    items = [{"role": "user", "content": "Hi"}, call, result]
    reply = service.client.responses.create(input=items, max_output_tokens=9, **settings)
    made = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "weather", "arguments": call.arguments}}],
    }
    messages = [items[0], made, {"role": "tool", "content": "Sunny"}]
    chat = service.client.chat.completions.create(
        model="m", messages=messages, tools=[WEATHER], seed=1, max_tokens=9
    )
    assert reply.usage.input_tokens == chat.usage.prompt_tokens
    assert reply.output_text == chat.choices[0].message.content
