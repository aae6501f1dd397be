import json
import re

import pytest

from tests.helpers import SMOL, build, write_jsonl
from tokenmill.errors import UserError
from tokenmill.evaluation.questions import Question
from tokenmill.evaluation.subject import Reply
from tokenmill.feedback.datasets import read_principles, write_datasets
from tokenmill.feedback.review import Reviewer
from tokenmill.storage import Location
from tokenmill.text.messages import Message

CASES = ["revision", "draft", "undecided", "unchanged", "unfinished"]


class Scripted:
    """Each prompt names what is to become of it."""

    name, identity, is_assistant, protocol, asked = "scripted", "1", True, None, 0

    def replies(self, asks, advance):
        self.asked += len(asks)
        return [self.reply(ask.prompt) for ask in asks]

    def reply(self, chat):
        if shown := re.search(r'user: (\w+).*number="1">\n(\w+)', chat[0].content, re.S):
            return Reply("1" if shown[1] in (shown[2], "undecided") else "2", True)
        text = {1: "draft", 3: "critique", 5: "revision"}[len(chat)]
        case = chat[0].content
        return Reply(
            "draft" if case == "unchanged" else text, (case, text) != ("unfinished", "revision")
        )


def test_only_a_ranking_that_survives_a_swap_makes_a_pair(tmp_path, tokenizer):
    model, out = Scripted(), tmp_path / "out"
    job = [Question([Message("user", case)]) for case in CASES], Location.of(out), bool
    summary = write_datasets(Reviewer(model, model, ["Be kind."], 9, 0), *job)
    assert summary["outcomes"] == dict.fromkeys(CASES, 1)
    pairs = map(json.loads, (out / "pairs.jsonl").read_text().splitlines())
    assert [(p["prompt"][0]["content"], p["chosen"][0]["content"]) for p in pairs] == [
        (case, case) for case in CASES[:2]
    ]
    for name, rows in (("chats", 4), ("pairs", 2)):
        manifest = build([out / f"{name}.jsonl"], tokenizer, tmp_path / name)
        assert (manifest.documents, manifest.model_labelled) == (rows, rows)

    asked = model.asked
    assert write_datasets(Reviewer(model, model, ["Be kind."], 9, 0), *job) == summary
    assert model.asked == asked
    with pytest.raises(UserError, match="other inputs"):
        write_datasets(Reviewer(model, model, ["Be brief."], 9, 0), *job)


def test_principles_as_people_list_them(tmp_path):
    (file := tmp_path / "p.md").write_bytes(
        "# Ours\r\n\r\n1. Be kind.\r\n- Be bref, café.\r\n".encode("utf-16")
    )
    assert read_principles(str(file)) == ["Be kind.", "Be bref, café."]


def test_a_real_assistant_reviews_its_own_answer(tokenmill, tmp_path):
    (tmp_path / "p.txt").write_text("Be brief.")
    prompts = write_jsonl(tmp_path / "q.jsonl", [{"instruction": "Name the capital of France."}])
    arguments = SMOL, prompts, "--principles", "p.txt", "--out", "out", "--max-tokens", 16
    assert tokenmill("feedback", *arguments, "--quantize", "int8")[0] == 0
    review = json.loads(next((tmp_path / "out/reviews").iterdir()).read_text())
    assert "Paris" in review["draft"] and review["critique"] and review["revision"]
