"""Retrieval of one fact from each depth of contexts of each length."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from tokenmill.errors import checked
from tokenmill.evaluation.answers import Facts
from tokenmill.evaluation.fields import Fields, as_text, first_of, nested
from tokenmill.evaluation.kind import Scored, Sitting
from tokenmill.evaluation.questions import Question
from tokenmill.text.messages import Message

_FOR_TEMPLATE_AND_REPLY = 96  # tokens
_FILLER = (
    ("The miller", "A traveller", "Her cousin", "The old keeper", "One neighbour", "His friend"),
    ("walked along", "looked over", "waited beside", "talked about", "returned to", "painted"),
    ("the river", "the orchard", "the harbour", "the quiet lane", "the market", "the hill"),
    ("at dawn.", "in the rain.", "after supper.", "all afternoon.", "once more.", "in spring."),
)


class _Grid(BaseModel):
    lengths: Annotated[list[Annotated[int, Field(ge=128, le=1 << 20)]], Field(min_length=1)] = [
        *(256, 512, 1024, 2048, 4096, 8192)
    ]
    depths: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1)] = [
        *(0, 0.25, 0.5, 0.75, 1)
    ]


class _Hiding(NamedTuple):
    needle: str
    answers: list[str]
    length: int
    depth: float


class Needle(Facts):
    method = "the needle is hidden among made-up sentences; " + Facts.method
    takes_shots = False

    def read(self, fields: Fields) -> Iterator[Question]:
        (question,), needle = super().read(fields), as_text(first_of(fields, "needle"), "needle")
        grid = checked(
            _Grid, **{k: nested(v) for k, v in fields.items() if k in _Grid.model_fields}
        )
        for place in itertools.product(grid.lengths, grid.depths):
            yield dataclasses.replace(question, expected=_Hiding(needle, question.expected, *place))

    def text_of(self, item: Question) -> str:
        return item.expected.needle

    def score(
        self, items: Sequence[Question], shots: Sequence[Question], sitting: Sitting
    ) -> Scored:
        count_tokens = sitting.subject.count_tokens
        per_sentence = count_tokens(" ".join(_filler(6))) / 6
        own_tokens = {
            text: count_tokens(text) for text in {_needle_and_question(item) for item in items}
        }
        hidden = []
        for item in items:
            needle, answers, length, depth = item.expected
            room = length - own_tokens[_needle_and_question(item)] - _FOR_TEMPLATE_AND_REPLY
            sentences = _filler(max(int(room / per_sentence), 0))
            sentences.insert(round(depth * len(sentences)), needle)
            *earlier, last = item.messages
            asked = Message(last.role, f"{' '.join(sentences)}\n\n{last.content}")
            hidden.append(dataclasses.replace(item, messages=[*earlier, asked], expected=answers))
        rows, protocol = super().score(hidden, shots, sitting)
        for row, item in zip(rows, items, strict=True):
            row |= {"length": item.expected.length, "depth": item.expected.depth}
        return Scored(rows, protocol)


def _needle_and_question(item: Question) -> str:
    return " ".join([item.expected.needle, *(message.content for message in item.messages)])


def _filler(count: int) -> list[str]:
    """Any six in a row use each phrase once, so that a few tell the length of all."""
    chance, sentences = random.Random(0), list[str]()
    while len(sentences) < count:
        columns = [chance.sample(phrases, len(phrases)) for phrases in _FILLER]
        sentences += map(" ".join, zip(*columns, strict=True))
    return sentences[:count]
