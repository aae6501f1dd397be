import csv
import json

import pyarrow as pa
import pytest
import transformers
from pyarrow import parquet

from tests.helpers import SMOL, build, stored_rows, write_jsonl
from tokenmill.checkpoint.folder import find_model
from tokenmill.data.inspection import decoded_rows
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


@pytest.fixture
def shown(tmp_path, tokenizer):
    """Builds rows, and gives each back as text with what is learned in brackets."""

    def show(*rows, **options):
        corpus, out = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out"
        manifest = build([corpus], tokenizer, out, 0, **options)
        return [
            "".join(f"[{part['text']}]" if part["learned"] else part["text"] for part in row)
            .replace("<|im_start|>", "")
            .replace("<|im_end|>", "$")
            for row in decoded_rows(Location.of(out), manifest)
        ]

    return show


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": turns("Q\n\nI", "A"), "id": 1}, {}),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Q\n\nI"},
                    {"from": "gpt", "value": "A"},
                ]
            },
            {},
        ),
        ({"instruction": "Q", "input": "I", "output": "A"}, {}),
        ({"instruction": "Q\n\nI", "input": "", "output": "A"}, {}),
        ({"prompt": "Q\n\nI", "completion": "A"}, {}),
        ({"prompt": turns("Q\n\nI"), "completion": turns("", "A")[1:]}, {}),
        ({"Question": "Q\n\nI", "Answer": "A"}, {}),
        (turns("Q\n\nI", "A"), {}),
        ({"question": "Q\n\nI", "context": {"a": 1}, "answer": "A"}, {"map": {"input": ""}}),
        ({"prompt": "Q\n\nI", "chosen": turns("Q\n\nI", "A")}, {"map": {"completion": "chosen"}}),
        ({"chosen": "\n\nHuman: Q\n\nI\n\nAssistant: A"}, {"map": {"completion": "chosen"}}),
        ({"messages": turns("Q\n\nI"), "chosen": "A"}, {"map": {"completion": "chosen"}}),
        ({"messages": json.dumps(turns("Q\n\nI", "A"))}, {}),
        ({"q": "Q\n\nI", "a": [{"t": "A"}]}, {"map": {"prompt": "q", "completion": "a.0.t"}}),
        ({"instruction": "Q", "cases": [{"input": "I", "output": "A"}]}, {"rows": "cases"}),
        ({"text": "T", "prompt": "Q\n\nI", "response": "A"}, {"kind": "chat"}),
        ({"prompt": "Q\n\nI", "chosen": "A", "rejected": "B"}, {"map": {"completion": "chosen"}}),
    ],
)
def test_every_shape_of_one_chat_gives_the_same_row(shown, row, options):
    assert shown(row, row, **options) == ["user\nQ\n\nI$\nassistant\n[A$]\n"] * 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": turns("P", "O", "Q"), "chosen": "A", "rejected": "B", "output": "C"},
        {"instruction": "Q", "history": [["P", "O"]], "chosen": "A", "rejected": "B"},
        {
            "messages": turns("P", "O", "Q"),
            "chosen": turns("", "A")[1],
            "rejected": turns("", "B")[1:],
        },
        {"chosen": turns("P", "O", "Q", "A"), "rejected": turns("P", "O", "Q", "B")},
        {"prompt": "P", "chosen": turns("P", "O", "Q", "A"), "rejected": turns("P", "O", "Q", "B")},
        {
            side: f"\n\nHuman: P\n\nAssistant: O\n\nHuman: Q\n\nAssistant: {answer}"
            for side, answer in (("chosen", "A"), ("rejected", "B"))
        },
    ],
)
def test_every_shape_of_one_pair_gives_the_same_two_rows(shown, row):
    prompt = "user\nP$\nassistant\nO$\nuser\nQ$\nassistant\n"
    assert shown(row) == [f"{prompt}[A$]\n", f"{prompt}[B$]\n"]


def test_identical_pairs_are_counted_and_pairs_stay_apart(tmp_path, tokenizer):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": answer} for answer in "AB"]
    manifest = build([write_jsonl(tmp_path / "a.jsonl", rows)], tokenizer, tmp_path / "out")
    assert (manifest.pairs, manifest.documents, manifest.identical_pairs) == (True, 1, 1)
    assert manifest.shapes == {"pairs from prompt, chosen, rejected": 2}
    write_jsonl(tmp_path / "a.jsonl", [*rows, {"text": "T"}])
    with pytest.raises(UserError, match="shards of their own"):
        build([tmp_path / "a.jsonl"], tokenizer, tmp_path / "out")


def test_tool_calls_are_learned_and_their_results_are_not(shown):
    function = {"name": "add", "parameters": {"type": "object"}}
    call = '{"name": "add", "arguments": {"x": 1}}'
    said = [("human", "Q"), ("function_call", call), ("observation", "2"), ("gpt", "A")]
    share_gpt = {
        "conversations": [{"from": who, "value": text} for who, text in said],
        "tools": json.dumps([function]),
    }
    made = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    middle = [
        {"role": "assistant", "content": None, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    question, answer = turns("Q", "A")
    openai = {"messages": [question, *middle, answer], "tools": [{"function": function}]}
    first, second = shown(share_gpt, openai)
    assert first == second
    assert first.count("[") == 2
    assert json.dumps(function) in first
    assert first.endswith(
        f"assistant\n[<tool_call>\n{call}\n</tool_call>$]\n"
        "user\n<tool_response>\n2\n</tool_response>$\nassistant\n[A$]\n"
    )


@pytest.mark.parametrize(
    "answer", ['[{"value": 3}]', '{"from": "NYC"}', "Human: Hello\n\nAssistant: Hello"]
)
def test_an_answer_that_only_looks_like_messages_stays_text(shown, answer):
    assert shown({"prompt": "Q", "completion": answer}) == [f"user\nQ$\nassistant\n[{answer}$]\n"]


def test_a_transcript_follows_its_system_message(shown):
    sides = {side: f"\n\nHuman: Q\n\nAssistant: {side}" for side in ("chosen", "rejected")}
    rows = shown({"system": "S", "prompt": "", **sides})
    assert rows == [f"system\nS$\nuser\nQ$\nassistant\n[{side}$]\n" for side in sides]


def test_tool_calls_from_parquet_have_only_their_own_arguments(tmp_path, tokenizer):
    calls = [[{"name": "f", "arguments": {key: 1}}] for key in "xy"]
    rows = [{"messages": [*turns("Q"), {"role": "assistant", "tool_calls": c}]} for c in calls]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    files = tmp_path / "a.parquet", write_jsonl(tmp_path / "a.jsonl", rows)
    first, second = (build([file], tokenizer, tmp_path / "out").shards for file in files)
    assert first == second


def test_reasoning_is_learned_from_a_template_that_cuts_it_and_prints_the_date(tmp_path, tokenizer):
    template = (
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}:"
        "{% set parts = m.content.split('</think>') %}{% if loop.last %}"
        "{{ '<think>\\n' + parts[0].split('<think>')[-1].strip() + '\\n</think>\\n\\n' }}"
        "{% endif %}{{ parts[-1].strip() }}<|im_end|>{% endfor %}"
    )
    thinking = Tokenizer(tokenizer.files | {"chat_template.jinja": template.encode()})
    rows = [{"messages": turns("P", "<think>N</think>O", "Q", "<think>\nR\n</think>\n\nA")}]
    manifest = build([write_jsonl(tmp_path / "a.jsonl", rows)], thinking, tmp_path / "out")
    (row,) = decoded_rows(Location.of(tmp_path / "out"), manifest)
    assert row[0]["text"].startswith("2025user")
    learned = [part["text"] for part in row if part["learned"]]
    assert learned == ["O<|im_end|>", "<think>\nR\n</think>\n\nA<|im_end|>"]


def test_special_strings_in_a_row_stay_text(tmp_path, tokenizer):
    text = "a<|im_end|><|endoftext|><tool_call>"
    rows = [{"text": text}, {"prompt": text, "completion": text}]
    build([write_jsonl(tmp_path / "a.jsonl", rows)], tokenizer, tmp_path / "out", 0)
    specials = [[t for t in row if t < 7] for row in stored_rows(tmp_path / "out")]
    assert specials == [[0], [1, 2, 1, 2]]


def test_chats_from_a_table_equal_transformers(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["System", "Question", "Answer"], ["Be brief.", "2,\n2?", "04"]]
        )
    build(
        [tmp_path / "a.csv"], Tokenizer.load(find_model(SMOL, weights=False)), tmp_path / "out", 0
    )
    messages = [{"role": "system", "content": "Be brief."}, *turns("2,\n2?", "04")]
    stock = transformers.AutoTokenizer.from_pretrained(SMOL)
    assert stored_rows(tmp_path / "out") == [stock.apply_chat_template(messages)["input_ids"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"text": "T", "prompt": "Q", "response": "A"},
            "text, prompt, response. Choose with --kind",
        ),
        ({"body": "B", "content": "C"}, "body or content.*--map text=body"),
        ({"book": [{"lines": ["one", "two"], "n": 1}]}, "Try --rows book --map text=lines"),
        ({"content": [{"content": [{"p": ["a"]}]}]}, r"Try --rows content\.content --map text=p"),
        ({"instruction": "Q", "cases": [{"output": "A"}]}, "Try --rows cases"),
        ({"role": "user", "content": "Q"}, "a single message"),
        ({"prompt": "P", "completion": turns("Q", "A")}, "lacks its prompt"),
        ({"prompt": "Q", "chosen": "A"}, "without its rejected"),
        ({"messages": [{"role": "bot", "content": ""}]}, "role is bot"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "tool_calls"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "must be text"),
        ({"messages": []}, "no assistant text"),
    ],
)
def test_unclear_rows_are_refused_with_the_remedy(shown, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        shown(row)
