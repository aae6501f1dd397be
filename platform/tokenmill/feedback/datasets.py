"""Writes reviews as chats and preference pairs, which say that a model labelled them."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tokenmill.artifacts import Manifest, fingerprint
from tokenmill.data.decoding import read_text
from tokenmill.errors import UserError
from tokenmill.evaluation.questions import Question
from tokenmill.feedback.review import Reviewer
from tokenmill.storage import Location

_PART_PROMPTS = 64  # what an interruption can lose
_MAX_PRINCIPLES_BYTES = 1 << 20


class FeedbackManifest(Manifest):
    KIND: ClassVar[str] = "feedback"
    FORMAT: ClassVar[int] = 1

    inputs: str  # a fingerprint of the models, prompts and settings
    labeller: str
    principles: list[str]


def read_principles(name: str) -> list[str]:
    """One on each line, which may be an item of a list."""
    if not (file := Location.of(name)).info().is_file or file.info().size > _MAX_PRINCIPLES_BYTES:
        raise UserError(f"--principles {name}: name a text file of up to 1 MiB")
    if (text := read_text(file)).lstrip().startswith(("[", "{")):
        raise UserError(f"{name} looks like JSON: write one principle on each line")
    lines = (re.sub(r"^\s*([-*•]|\d+[.)])\s+", "", line).strip() for line in text.split("\n"))
    if not (principles := [line for line in lines if line and not line.startswith("#")]):
        raise UserError(f"{name} has no principles: write one on each line")
    return principles


def write_datasets(
    reviewer: Reviewer, questions: Sequence[Question], out: Location, show: Callable[[int], None]
) -> dict[str, Any]:
    models = [(own.identity, own.protocol) for own in (reviewer.author, reviewer.critic)]
    settings = reviewer.principles, reviewer.max_tokens, reviewer.seed
    inputs, labeller = fingerprint(models, settings, repr(questions)), reviewer.critic.name
    if (earlier := FeedbackManifest.find(out)) and earlier.inputs != inputs:
        raise UserError(f"{out} holds feedback from other inputs: choose another --out")
    FeedbackManifest.claim(out)
    # First, because it is what keeps the parts of two jobs apart.
    FeedbackManifest(inputs=inputs, labeller=labeller, principles=list(reviewer.principles)).write(
        out
    )
    reviews: list[dict[str, Any]] = []
    for start in range(0, len(questions), _PART_PROMPTS):
        show(start)
        if not (part := out / "reviews" / f"{start:08d}.jsonl").exists():
            own = list(enumerate(questions[start : start + _PART_PROMPTS], start))
            part.write_json_lines(
                {"prompt": list(map(vars, question.messages))} | review._asdict()
                for (_, question), review in zip(own, reviewer.review(own), strict=True)
            )
        reviews += map(json.loads, part.read().splitlines())
    show(len(questions))

    chats, pairs = [], []
    for review in reviews:
        mark = {"labelled_by": "model", "labeller": labeller, "principle": review["principle"]}
        better, worse = (
            ("draft", "revision") if review["outcome"] == "draft" else ("revision", "draft")
        )
        if review["outcome"] != "unfinished":
            chats.append({"messages": review["prompt"] + _said(review[better])} | mark)
        if review["outcome"] == better:
            sides = {"chosen": _said(review[better]), "rejected": _said(review[worse])}
            pairs.append({"prompt": review["prompt"]} | sides | mark)
    (out / "chats.jsonl").write_json_lines(chats)
    (out / "pairs.jsonl").write_json_lines(pairs)
    outcomes = dict(Counter(review["outcome"] for review in reviews))
    return {"folder": str(out), "chats": len(chats), "pairs": len(pairs), "outcomes": outcomes}


def _said(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]
