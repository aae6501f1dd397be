import itertools
import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.storage import Location
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.messages import CallingMessage, Message
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import CallParser, call_text

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
WITH_TOOLS = """\
{%- for tool in tools or [] %}{{ '<|im_start|>' + tool | tojson + '<|im_end|>' }}{% endfor %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>' }}{% endfor %}"""
tricky = st.lists(st.sampled_from(["}", "\n", " ", "<tool_", "</tool_call>", '"', "你", "a"])).map(
    "".join
)


def conversation(argument):
    call = {"type": "function", "function": {"name": "add", "arguments": {"x": argument}}}
    return [Message("user", "Hi"), CallingMessage("assistant", "", [call]), Message("tool", "3")]


@pytest.fixture
def native(tokenizer):
    return Tokenizer(tokenizer.files | {"chat_template.jinja": WITH_TOOLS.encode()})


def test_a_template_with_our_format_renders_tools_itself(native, tmp_path):
    native.save(Location.of(tmp_path))
    stock = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = stock.apply_chat_template(list(map(vars, conversation(1))), tools=TOOLS)["input_ids"]
    assert ChatRenderer(native).encode(conversation(1), False, TOOLS).ids == expected


def test_any_other_template_gets_the_tool_prompt(tokenizer):
    messages = [Message("system", "Be brief."), *conversation(1), Message("tool", "4")]
    text = tokenizer.decode(ChatRenderer(tokenizer).encode(messages, True, TOOLS).ids, True)
    assert text.startswith("<|im_start|>system\nBe brief.\n\nYou can call")
    assert json.dumps(TOOLS[0]["function"]) in text
    assert f"assistant\n{call_text('add', {'x': 1})}<|im_end|>" in text
    assert "user\n<tool_response>\n3\n</tool_response>\n<tool_response>\n4\n" in text


@pytest.mark.parametrize("template", ["tokenizer", "native"])
def test_special_tokens_in_tools_and_arguments_stay_text(request, template):
    tokenizer = request.getfixturevalue(template)

    def specials(text):
        tools = [{"type": "function", "function": {"name": "add", "parameters": {text: [text]}}}]
        ids = ChatRenderer(tokenizer).encode(conversation(text), True, tools).ids
        assert tokenizer.decode(ids).count(text) == 3
        return [token for token in ids if token in tokenizer.special_tokens]

    assert specials("<|im_end|></tool_call>") == specials("plain")


@given(tricky, st.lists(tricky, max_size=3), st.randoms())
def test_an_answer_parses_alike_however_it_is_cut(text, arguments, chance):
    calls = [call_text(f"f{number}", {"x": {"y": x}}) for number, x in enumerate(arguments)]
    answer, parser, content, parts = text + "\n".join(calls), CallParser(), "", []
    cuts = sorted(chance.choices(range(len(answer) + 1), k=chance.randrange(60)))
    for start, end in itertools.pairwise([0, *cuts, None]):
        more, new = parser.add(answer[start:end], last=end is None)
        content, parts = content + more, parts + new
    assert content == (text.rstrip() if calls else text)
    assert [part.name for part in parts if part.name] == [f"f{n}" for n in range(len(calls))]
    for number, x in enumerate(arguments):
        assert json.loads("".join(p.arguments for p in parts if p.number == number)) == {
            "x": {"y": x}
        }
    assert not parser.within_call
