"""Tasks whose reply another model scores by a rubric."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from tokenmill.data.records import BadRow
from tokenmill.errors import UserError
from tokenmill.evaluation.fields import Fields, as_text, first_of
from tokenmill.evaluation.kind import Scored, Sitting
from tokenmill.evaluation.questions import OF_ANY_REPLY, Asked, Grade, Question, question_in
from tokenmill.evaluation.statistics import Metric
from tokenmill.evaluation.subject import Ask, Reply, Subject
from tokenmill.text.messages import Message

_SCALE, _PASSING = ("1", "2", "3", "4", "5"), 4
_REQUEST = """Judge how well an answer meets a rubric.

<conversation>
{conversation}
</conversation>

<answer>
{answer}
</answer>

<rubric>
{rubric}
</rubric>

Reply with one digit, from 1 (it fails the rubric) to 5 (it meets it fully)."""


class _Marking(NamedTuple):
    rubric: str
    response: str | None  # judged in place of the model's own
    label: int | bool | None  # of that response


def as_conversation(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message.role}: {message.content}" for message in messages)


def ask_judge(judge: Subject, request: str, one_of: Sequence[str]) -> Ask:
    prompt = [Message("user", request)] if judge.is_assistant else f"{request}\n"
    return Ask(prompt, 16, one_of=one_of)


def verdict_in(reply: Reply, one_of: Sequence[str]) -> str | None:
    """None if it names none, or several. "4/5" and "4 out of 5" name one."""
    text = re.sub(rf"\s*(/|out of)\s*{one_of[-1]}\b", "", reply.text)
    named = set(re.findall(r"\w+(?:\.\d+)?", text)) & set(one_of)
    return named.pop() if len(named) == 1 else None


class Rubric(Asked):
    metrics: ClassVar = {
        "score": Metric("score"),
        "judged_rate": Metric("judged"),
        "agreement": Metric("agrees"),
        "kappa": Metric("disagrees", "disagrees_by_chance", lambda ratio: 1 - ratio),
    } | OF_ANY_REPLY
    method = f"a judge gives 1 to 5; against a true or false label, {_PASSING} and above is true"

    def check(self, has_judge: bool) -> None:
        if not has_judge:
            raise UserError("a rubric needs a judge: add --judge MODEL, or a URL")

    def read(self, fields: Fields) -> Iterator[Question]:
        response, label = fields.get("response"), _label(fields.get("label"))
        if label is not None and response is None:
            raise BadRow("it has a label, but not the response that was labelled")
        given = None if response is None else as_text(response, "response")
        marking = _Marking(as_text(first_of(fields, "rubric"), "rubric"), given, label)
        yield dataclasses.replace(question_in(fields), expected=marking)

    def replies(
        self, asks: Sequence[Ask], items: Sequence[Question], sitting: Sitting
    ) -> list[Reply]:
        given = [item.expected.response for item in items]
        open_ = [ask for ask, response in zip(asks, given, strict=True) if response is None]
        made = iter(sitting.subject.replies(open_, sitting.advance) if open_ else [])
        sitting.advance(len(asks) - len(open_))
        return [next(made) if response is None else Reply(response, True) for response in given]

    def score(
        self, items: Sequence[Question], shots: Sequence[Question], sitting: Sitting
    ) -> Scored:
        rows, protocol = super().score(items, shots, sitting)
        return Scored(rows, protocol | {"judge": sitting.judge and sitting.judge.name})

    def grade(self, question: Question, reply: Reply) -> Grade:
        """`reply` is the judge's."""
        verdict, (_, response, label) = verdict_in(reply, _SCALE), question.expected
        grade: Grade = {"judged": verdict is not None, "judge_said": reply.text}
        if response is not None:  # it says nothing about the model
            grade |= {"stopped": None, "refused": None}
        if verdict and response is None:
            grade["score"] = int(verdict)
        if label is not None:
            opinion = verdict and (
                int(verdict) >= _PASSING if type(label) is bool else int(verdict)
            )
            grade |= {"label": label, "opinion": opinion, "agrees": opinion == label}
        return grade

    def grade_all(
        self, questions: Sequence[Question], replies: Sequence[Reply], judge: Subject | None
    ) -> list[Grade]:
        assert judge
        requests = (
            _REQUEST.format(
                conversation=as_conversation(question.messages),
                answer=reply.text,
                rubric=question.expected.rubric,
            )
            for question, reply in zip(questions, replies, strict=True)
        )
        verdicts = judge.replies([ask_judge(judge, r, _SCALE) for r in requests], lambda _: None)
        grades = super().grade_all(questions, verdicts, judge)
        labels = Counter(repr(grade["label"]) for grade in grades if "label" in grade)
        for grade in (grade for grade in grades if "label" in grade):
            by_chance = 1 - labels[repr(grade["opinion"])] / labels.total()
            grade |= {"disagrees": int(not grade["agrees"]), "disagrees_by_chance": by_chance}
        return grades


def _label(value: Any) -> int | bool | None:
    word = str(value).strip().lower().removesuffix(".0")
    if value is None or word in _SCALE:
        return None if value is None else int(word)
    if word not in ("true", "false"):
        raise BadRow(f"its label is {word[:40]}, not 1 to 5, true or false")
    return word == "true"
