"""Tasks whose reply is matched with a known answer."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from tokenmill.data.fields import NAMES
from tokenmill.data.records import BadRow
from tokenmill.evaluation.fields import Fields, as_text, first_of, nested
from tokenmill.evaluation.questions import Asked, Grade, Question, question_in
from tokenmill.evaluation.subject import Ask, Reply

ANSWERS = (
    "answer",
    "answers",
    *NAMES["completion"],
    "expected",
    "reference",
    "ground_truth",
    "gold",
    "label",
    "ideal",
)
_WHOLE = r"(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,99})"
_DECIMAL = rf"(?:{_WHOLE}(?:\.\d{{1,99}})?|(?<![\w.])\.\d{{1,99}})(?:[eE][-+]?\d\d?\b)?"
_NUMBER = re.compile(rf"(?:(?<![\w)])[-\u2212])?[$€£]?(?:\d{{1,99}}/[1-9]\d{{0,98}}|{_DECIMAL})")
# The ranges after \w hold the vowel signs of Indic scripts and Thai, which it leaves out.
_WORD = re.compile(
    r"[\u3040-\u9fff]|(?:(?<!\w)-)?\d+(?:\.\d+)?(?![a-z])"
    r"|(?:[^\W\u3040-\u9fff]|[\u0900-\u0963\u0980-\u0eff])+[+#]*"
)
# In falling order of trust. A heading also begins with ####, but has no number alone.
_MARKS = (r"####(?=([^a-z\n]+)$)", r"\\boxed\{(?=(.{1,200}))", r"\banswer(?: is\b|:)(?=(.{1,200}))")


def answer_in(fields: Fields) -> Any:
    """Only under the plural is text taken for a list: "[1, 2]" may well be the answer itself."""
    answer = (
        nested(fields["answers"]) if "answers" in fields else first_of(fields, *ANSWERS, default="")
    )
    return answer if isinstance(answer, list | dict) else str(answer)


def _answered(fields: Fields) -> Question:
    """It expects a list of texts, of which any will do."""
    question = question_in(fields)
    answer, aliases = answer_in(fields) or question.example, nested(fields.get("aliases", []))
    if isinstance(answer, dict) and ("value" in answer or "text" in answer):
        answer, aliases = first_of(answer, "value", "text"), answer.get("aliases", aliases)
    given = (one for own in (answer, aliases) for one in (own if isinstance(own, list) else [own]))
    texts = [as_text(one, "answer").strip() for one in given]
    if not (texts := list(filter(None, texts))):
        raise BadRow(f"it has no answer. Its fields are {', '.join(fields)}")
    return dataclasses.replace(question, expected=texts, example=texts[0])


def number_in(text: str) -> Fraction | None:
    """The one that is marked as the answer, or else the last of all."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("{,}", ","))
    parts = (part for mark in _MARKS for part in reversed(re.findall(mark, text, re.I | re.M)))
    results = (re.split(r"[,.;]\s", part)[0].rpartition("=")[2] for part in parts)
    marked = next(filter(None, map(_NUMBER.findall, results)), [])
    numbers = marked[:1] or _NUMBER.findall(text)[-1:]
    plain = (re.sub("[$€£,]", "", number).replace("\u2212", "-") for number in numbers)
    return next(map(Fraction, plain), None)


def is_numeric(answer: object) -> bool:
    """A number, alone or after the working that leads to it."""
    return bool(_NUMBER.fullmatch(str(answer).rpartition("####")[2].strip()))


def words_in(text: str) -> list[str]:
    """Without case, accents or punctuation. In Han and kana, each sign is a word."""
    letters = unicodedata.normalize("NFKD", text.casefold().replace("\u2212", "-"))
    bare = re.sub(r"[\u0300-\u036f]|['\u2019]s\b|['\u2019]|(?<=\d),(?=\d{3})", "", letters)
    return _WORD.findall(bare) or text.split()


def mentions(reply: str, answers: Sequence[str]) -> bool:
    said = f" {' '.join(words_in(reply))} "
    phrases = (re.sub("^(a|an|the) ", "", " ".join(words_in(answer))) for answer in answers)
    return any(f" {phrase} " in said for phrase in phrases)


class _Matched(Asked):
    takes_shots = True

    def read(self, fields: Fields) -> Iterator[Question]:
        yield _answered(fields)

    def ask(self, question: Question, shots: Sequence[Question], chat: bool, length: int) -> Ask:
        """A base model goes on after its answer, so a one-line answer ends with its line."""
        ask = super().ask(question, shots, chat, length)
        is_short = isinstance(ask.prompt, str) and "\n" not in question.example
        return dataclasses.replace(ask, stop=["\n"]) if is_short else ask


class Exact(_Matched):
    method = "the reply equals the answer, but for white space at its ends"

    def grade(self, question: Question, reply: Reply) -> Grade:
        return {"correct": reply.text.strip() in question.expected}


class Number(Asked):
    method = "the number after the reply's last ####, \\boxed or 'answer is', or else its last"
    takes_shots = True

    def read(self, fields: Fields) -> Iterator[Question]:
        question = _answered(fields)
        # Without words around them, such figures as "1 500" and "1,5" could be read in two ways.
        is_clear = is_numeric(question.example) or any(map(str.isalpha, question.example))
        if not is_clear or (number := number_in(question.example)) is None:
            raise BadRow(
                f"its answer {question.example[:40]} is no number: mend it, or add --kind exact"
            )
        yield dataclasses.replace(question, expected=number)

    def grade(self, question: Question, reply: Reply) -> Grade:
        return {"correct": number_in(reply.text) == question.expected}


class Facts(_Matched):
    method = "the reply holds the words of an alias, without case, accents or punctuation"
    max_tokens = 48

    def grade(self, question: Question, reply: Reply) -> Grade:
        return {"correct": mentions(reply.text, question.expected)}
