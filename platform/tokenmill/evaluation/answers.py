"""Tasks whose reply is matched with a known answer."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator, Sequence
from fractions import Fraction

from tokenmill.data.fields import NAMES
from tokenmill.data.records import BadRow
from tokenmill.evaluation.fields import Fields, as_texts, first_of, nested
from tokenmill.evaluation.questions import Asked, Grade, Question, question_in
from tokenmill.evaluation.subject import Ask, Reply

ANSWERS = ("answer", "answers", *NAMES["completion"])
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212])?[$€£]?"
    r"(?:\d{1,99}/[1-9]\d{0,98}|(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,99})(?:\.\d{1,99})?|(?<![\w.])\.\d{1,99})"
)
_MARKED = re.compile(r"(?:####|\\boxed\{|\banswer is\b|\banswer:)(.*)", re.I)


def _answered(fields: Fields) -> Question:
    """It expects a list of texts, of which any will do."""
    question = question_in(fields)
    answer = nested(first_of(fields, *ANSWERS, default=question.example or ...))
    aliases = fields.get("aliases", [])
    if isinstance(answer, dict) and ("value" in answer or "text" in answer):
        answer, aliases = first_of(answer, "value", "text"), answer.get("aliases", aliases)
    texts = [text.strip() for text in as_texts(answer, "answer") + as_texts(aliases, "alias")]
    if not (texts := list(filter(None, texts))):
        raise BadRow("its answer is empty")
    return dataclasses.replace(question, expected=texts, example=texts[0])


def number_in(text: str) -> Fraction | None:
    """The first after the last mark of a final answer, or else the last of all."""
    marked = [found for part in _MARKED.findall(text) if (found := _NUMBER.findall(part))]
    numbers = marked[-1][:1] if marked else _NUMBER.findall(text)[-1:]
    plain = (re.sub("[$€£,]", "", number).replace("\u2212", "-") for number in numbers)
    return next(map(Fraction, plain), None)


def is_numeric(answer: object) -> bool:
    """A number, alone or after the working that leads to it."""
    return bool(_NUMBER.fullmatch(str(answer).rpartition("####")[2].strip()))


def words_in(text: str) -> list[str]:
    """Without case, accents, punctuation and articles. In Han and kana, each sign is a word."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    bare = re.sub(r"[\u0300-\u036f'\u2019]|(?<=\d),(?=\d{3})", "", letters)
    words = re.findall(r"[\u3040-\u9fff]|\d+\.\d+|[^\W\u3040-\u9fff]+[+#]*", bare)
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def mentions(reply: str, answers: Sequence[str]) -> bool:
    said = f" {' '.join(words_in(reply))} "
    return any(f" {' '.join(words_in(answer))} " in said for answer in answers)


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
        if (number := number_in(question.example)) is None:
            raise BadRow(f"its answer holds no number: {question.example[:40]}")
        yield dataclasses.replace(question, expected=number)

    def grade(self, question: Question, reply: Reply) -> Grade:
        return {"correct": number_in(reply.text) == question.expected}


class Facts(_Matched):
    method = "the reply holds the words of an alias, without case, accents, punctuation or articles"
    max_tokens = 48

    def grade(self, question: Question, reply: Reply) -> Grade:
        return {"correct": mentions(reply.text, question.expected)}
