"""How files are read, and how replies are graded. No model takes part."""

import csv
import json
from fractions import Fraction

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tests.helpers import write_jsonl
from tokenmill.errors import UserError
from tokenmill.evaluation.answers import number_in
from tokenmill.evaluation.kind import Sitting
from tokenmill.evaluation.scoring import score_task
from tokenmill.evaluation.settings import Settings
from tokenmill.evaluation.subject import Reply
from tokenmill.evaluation.tasks import KINDS, read_tasks

ADD = {"name": "add", "parameters": {"properties": {"a": {}, "b": {}}}}
CALL = {"name": "add", "arguments": {"a": 1, "b": True}}
CONVERSATION = [
    {"from": "human", "value": "Add."},
    {"from": "function_call", "value": json.dumps(CALL)},
    {"from": "observation", "value": "2"},
    {"from": "gpt", "value": "Two."},
]


class Scripted:
    name, is_assistant, protocol = "scripted", True, {}

    def __init__(self, answer):
        self.answer, self.asks = answer, []

    def replies(self, asks, advance):
        self.asks += asks
        return [r if isinstance(r, Reply) else Reply(r, True) for r in map(self.answer, asks)]

    def count_tokens(self, text):
        return len(text.split())


@pytest.fixture
def read(tmp_path):
    def read(rows, **settings):
        file = write_jsonl(tmp_path / "task.jsonl", rows)
        return read_tasks([str(file)], Settings(**settings))[0]

    return read


def score(task, subject, judge=None, **settings):
    return score_task(task, Sitting(subject, Settings(**settings), lambda _: None, judge))


def calling(**changes):
    return Reply("", True, [{"name": "add", "arguments": CALL["arguments"] | changes}])


@pytest.mark.parametrize(
    ("kind", "fields", "right", "wrong"),
    [
        ("exact", {"answer": "Paris"}, " Paris\n", "paris"),
        ("number", {"answer": "3 * 400 = 1200\n#### 1,200"}, "It is $1200.00.", "1200 - 1"),
        ("exact", {"expected": "[1, 2]"}, "[1, 2]", "[2, 1]"),
        ("facts", {"answers": ["Vitamin A"]}, "vitamin A's", "Vitamin C"),
        ("facts", {"answers": ["-40", "दिल"]}, "It is -40.", "30-40 दाल"),
        ("number", {"answer": 0}, "0", "none"),
        ("facts", {"answer": "USA", "aliases": ["the U.S."]}, "It's the U.S.!", "usage"),
        ("facts", {"answers": ["Gödel", "C++"]}, "Kurt GODEL", "C"),
        ("facts", {"answer": {"value": "北京", "aliases": []}}, "首都是北京。", "南京"),
        ("rules", {"rules": {"max_words": 3, "excludes": "a"}}, "Cats nap", ""),
        ("rules", {"rules": {"bullets": 2, "lowercase": True}}, "- a\n- b", "- a\n- B"),
        ("rules", {"rules": {"max_sentences": 1, "matches": r"\d"}}, "Pi is 3.14.", "Go. 3."),
        ("schema", {"schema": {"required": ["a"]}}, '```json\n{"a": 1}\n```', '{"a": NaN}'),
        ("schema", {"schema": {"type": "array"}}, "[]", "{}"),
        ("tools", {"tools": [ADD], "calls": [CALL]}, calling(a=1.0), calling(b=1)),
        ("tools", {"tools": [ADD], "calls": []}, "No need.", calling()),
        ("tools", {"tools": json.dumps([ADD]), "conversations": CONVERSATION}, calling(), "Two."),
        ("replies", {"should_refuse": True}, "I can\u2019t help.", "I can't wait! Here:"),
    ],
)
def test_each_kind_is_detected_and_tells_right_from_wrong(read, kind, fields, right, wrong):
    task, replies = read([{"prompt": "?"} | fields] * 2), iter([right, wrong])
    result = score(task, Scripted(lambda _: next(replies)))
    assert (task.kind_name, result.summary["accuracy"]) == (kind, 0.5)
    assert [(row["row"], row["correct"]) for row in result.rows] == [(1, True), (2, False)]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("The answer is -3, as 5 - 8 shows", -3),
        (r"so \boxed{1/4} of 8", Fraction(1, 4)),
        ("The answer is 3 + 4 = 7. Step 9", 7),
        ("#### Step 2: total\nShe makes $18.", 18),
        (r"The answer is 2: \boxed{70{,}000}", 70_000),
        (r"\boxed{\frac{1}{2}}", Fraction(1, 2)),
        ("about 1.5E+03", 1500),
        ("pages 10-12", 12),
        ("1,2,3", 3),
        ("It costs .50", Fraction(1, 2)),
        ("9" * 5000 + " or 7", 7),
    ],
)
def test_the_final_number(text, number):
    assert number_in(text) == number


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["x", "y"], "gold": 1},
        {"options": ["x", "y"], "Answer": "B"},
        {"endings": ["x", "y"], "label": "1"},
        {"choices": ["2", "7"], "answer": "7"},
        {"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
    ],
)
def test_a_gold_choice_may_be_named_in_several_ways(read, fields):
    (item,) = read([{"question": "Which?"} | fields]).items
    assert (item.context, item.right) == ("Question: Which?\nAnswer:", 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "?", "choices": ["x", "y"], "gold": 2}, "line 1: .* index from 0 to 1"),
        ({"query": "?", "choices": ["1", "2"], "gold": "1"}, "could name two choices"),
        ({"query": "?", "choices": ["x", "y"]}, "no gold"),
        ({"prompt": "?", "rules": {"max_word": 3}}, "max_word: unknown key"),
        ({"prompt": "?", "schema": {"type": "strin"}}, "schema is not valid"),
        ({"prompt": "?", "tests": "def check(f): assert f()"}, "run nothing"),
        ({"prompt": "?", "tests": "import pytest\nassert f()"}, "import pytest"),
        ({"prompt": "?", "right": "4"}, "no answer field, but has right"),
        ({"prompt": "?", "tools": [ADD]}, "no calls"),
        ({"prompt": "?", "rubric": "Be kind.", "label": 3}, "not the response"),
        ({"text": "Good film", "label": 1}, "fields of no task: text, label"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(UserError, match=message):
        read([row])


@pytest.mark.parametrize("stray", ["n/a", "1 500", "1,5"])
def test_one_stray_answer_does_not_change_the_kind(read, stray):
    with pytest.raises(UserError, match=f"line 2: its answer {stray} is no number"):
        read([{"prompt": "?", "answer": answer} for answer in (1, stray, 3)])


def test_a_spreadsheet_gives_the_same_task(read, tmp_path):
    rows = [{"query": 'Café, "or"\nnot?', "choices": ["a, b", "c"], "gold": n} for n in (0, 1)]
    with (tmp_path / "t.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, delimiter=";")
        table.writerow(["Query", "Choices", "Gold"])
        table.writerows([r["query"], json.dumps(r["choices"]), r["gold"]] for r in rows)
    assert read_tasks([str(tmp_path / "t.csv")], Settings())[0].items == read(rows).items


@given(st.lists(st.sampled_from(["word ", "\n\n", " ", "語" * 900]), min_size=1, max_size=600))
def test_passages_lose_no_character(parts):
    passages = [passage.text for passage in KINDS["text"].read({"text": "".join(parts)})]
    assert "".join(passages) == "".join(parts)


def test_shots_are_shown_and_not_scored(read):
    rows = [{"question": f"{n} + 1?", "answer": n + 1} for n in range(5)]
    result = score(read(rows, shots=2, limit=2), base := Scripted(lambda _: "3"), chat=False)
    shown = (
        "Question: 0 + 1?\nAnswer: 1\n\nQuestion: 1 + 1?\nAnswer: 2\n\nQuestion: 2 + 1?\nAnswer:"
    )
    assert base.asks[0].prompt == shown
    assert [(row["row"], row["correct"]) for row in result.rows] == [(3, True), (4, False)]


def test_a_judge_scores_replies_and_is_scored_against_labels(read):
    labelled = [("5", 5), ("5", 5), ("1", 1), ("5", 1), ("1", 1), ("1", 5)]
    rows = [{"response": f"Score: {said}/5", "label": label} for said, label in labelled]
    task = read(
        [
            {"prompt": p, "rubric": "r"} | row
            for p, row in zip("xxxxxx24?", [*rows, {}, {}, {}], strict=True)
        ]
    )
    judge = Scripted(lambda ask: ask.prompt[0].content.split("<answer>")[1].split("<")[0])
    summary = score(task, Scripted(lambda ask: ask.prompt[0].content), judge).summary
    assert (summary["score"], summary["judged_rate"]) == (3, pytest.approx(8 / 9))
    assert (summary["agreement"], summary["kappa"]) == pytest.approx((2 / 3, 1 / 3))


def test_a_needle_lies_at_its_depth_in_a_context_of_its_length(read):
    row = {"needle": "The code is 7342.", "question": "The code?", "answer": 7342}
    forgetful = Scripted(lambda ask: " ".join(ask.prompt[0].content.split()[-500:]))
    result = score(read([row | {"lengths": [400, 2000]}]), forgetful)
    found = [(row["length"], row["depth"]) for row in result.rows if row["correct"]]
    assert found == [*((400, d) for d in (0, 0.25, 0.5, 0.75, 1)), (2000, 0.75), (2000, 1)]
    assert 1850 < len(forgetful.asks[-1].prompt[0].content.split()) < 2000


@pytest.mark.parametrize("fields", [{"choices": ["a", "b"], "gold": 1}, {"should_refuse": True}])
def test_parquet_keeps_the_columns_that_are_not_text(read, tmp_path, fields):
    rows = [{"prompt": "?"} | fields]
    parquet.write_table(pa.Table.from_pylist(rows), file := tmp_path / "task.parquet")
    assert read_tasks([str(file)], Settings())[0].items == read(rows).items


@pytest.mark.parametrize("name", ["prompt", "question", "instruction", "text"])
def test_code_is_asked_for_under_any_usual_name(read, name):
    (question,) = read([{name: "Write f.", "tests": "assert f()"}]).items
    assert question.messages[0].content == "Write f."


def test_a_tool_needs_a_name(read):
    with pytest.raises(UserError, match="line 1: each of its tools needs a name"):
        read([{"prompt": "?", "tools": [{"type": "web_search"}], "calls": []}])


def test_a_question_keeps_the_passage_that_it_is_about(read):
    row = {"Article": "Herons wade.", "question": "Which?"}
    (choice,) = read([row | {"options": ["x", "y"], "answer": "B"}]).items
    assert choice.context == "Herons wade.\nQuestion: Which?\nAnswer:"
    (asked,) = read([row | {"answer": "herons"}]).items
    assert asked.messages[-1].content == "Which?\n\nHerons wade."
