"""Reads an evaluation file, and tells from its fields what kind of task it is."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.artifacts import fingerprint
from tokenmill.data.decoding import NOT_TEXT, undecoded_at
from tokenmill.data.fields import NAMES, plain_name
from tokenmill.data.formats import Format
from tokenmill.data.options import ReadOptions
from tokenmill.data.pieces import Piece, corpus_size
from tokenmill.data.readers import read_records
from tokenmill.data.records import BadRow, LeftOut, Passage, Record, Unreadable, strings_in
from tokenmill.data.sources import Source, find_sources
from tokenmill.errors import UserError, checked
from tokenmill.evaluation import answers, code, judging, likelihoods, needles, questions, structure
from tokenmill.evaluation.fields import Fields
from tokenmill.evaluation.kind import Kind
from tokenmill.evaluation.settings import KindName, Settings

MAX_FILE_BYTES = 256 << 20
KINDS: dict[KindName, Kind[Any]] = {
    "text": likelihoods.Text(),
    "choice": likelihoods.Choice(),
    "cloze": likelihoods.Cloze(),
    "exact": answers.Exact(),
    "number": answers.Number(),
    "facts": answers.Facts(),
    "rules": structure.Following(),
    "schema": structure.Schema(),
    "tools": structure.Tools(),
    "code": code.Code(),
    "rubric": judging.Rubric(),
    "needle": needles.Needle(),
    "replies": questions.Replies(),
}
_OF_A_PROMPT = {"id", "name", "category", "source", "system", "history"}.union(
    *(NAMES[part] for part in ("prompt", "input", "messages"))
)
# In order: a field of one of these names decides the kind.
_TELLING_FIELDS: dict[KindName, Sequence[str]] = {
    "needle": ["needle"],
    "rubric": ["rubric"],
    "code": code.TESTS,
    "tools": NAMES["tools"],
    "schema": ["schema", "json_schema"],
    "rules": ["rules"],
    "choice": likelihoods.CHOICES,
    "cloze": ["continuation"],
    "replies": ["should_refuse"],
    "facts": ["aliases", "answers"],
}


@dataclass(frozen=True)
class Task:
    name: str
    file: str
    kind_name: KindName
    shots: list[Any]
    items: list[Any]
    numbers: list[int]  # each item's line or row in the file
    fields: list[Fields]  # and all of that row

    @property
    def kind(self) -> Kind[Any]:
        return KINDS[self.kind_name]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.kind_name, repr(self.items))


def read_tasks(files: Sequence[str], settings: Settings) -> list[Task]:
    tasks: dict[str, Task] = {}
    for source in (source for file in files for source in find_sources([file])):
        task = read_task(source, settings)
        if tasks.setdefault(task.name, task).file != task.file:
            raise UserError(f"{tasks[task.name].file} and {task.file} share a name: rename one")
    return list(tasks.values())


def read_task(source: Source, settings: Settings) -> Task:
    file = source.location
    if corpus_size([source]) > MAX_FILE_BYTES:
        raise UserError(f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MiB: use a part of it")
    if not (records := list(_records(source, settings.encoding))):
        raise UserError(f"{file} has no rows")
    name = settings.kind or _detect([record.value for record in records], str(file))
    shots = settings.shots if KINDS[name].takes_shots else 0
    wanted = settings.limit and shots + settings.limit
    numbered = list(itertools.islice(_items(KINDS[name], records), wanted))
    if len(numbered) <= shots:
        raise UserError(f"{file} has nothing to score" + f" after its {shots} shots" * (shots > 0))
    numbers, fields, items = map(list, zip(*numbered, strict=True))
    stem = os.path.splitext(file.name)[0]
    stem = os.path.splitext(stem)[0] if Format.of(file.name).compression else stem
    return Task(
        stem, str(file), name, items[:shots], items[shots:], numbers[shots:], fields[shots:]
    )


def _records(source: Source, encoding: str | None) -> Iterator[Record]:
    """Each with its fields. A text file is one row."""
    options, parts = checked(ReadOptions, encoding=encoding), []
    for place, number, value in read_records(Piece.whole(source), options, any_fields=True):
        if isinstance(value, Unreadable):
            raise UserError(f"{place.name(number)}: {value.reason}")
        if isinstance(value, Passage):
            parts.append(value.text)
            if value.last and any(map(str.strip, parts)):
                yield Record(place, 1, {"text": "".join(parts)})
        elif not isinstance(value, LeftOut):
            row = {"text" if isinstance(value, str) else "messages": value}
            row = value if isinstance(value, dict) else row
            if undecoded_at("".join(strings_in(row))) is not None:
                raise UserError(f"{place.name(number)}: {NOT_TEXT}")
            fields = {plain_name(k): v for k, v in row.items() if v not in (None, "")}
            yield Record(place, number, _with_passage(fields))


def _with_passage(fields: Fields) -> Fields:
    """A question about a passage cannot be answered without it."""
    passage = fields.get("passage") or fields.get("article") or fields.get("story")
    if passage and "question" in fields and not any(name in fields for name in NAMES["input"]):
        return {**fields, "context": passage}
    return fields


def _items(kind: Kind[Any], records: Sequence[Record]) -> Iterator[tuple[int, Fields, Any]]:
    for place, number, fields in records:
        try:
            if fields:
                yield from ((number, fields, item) for item in kind.read(fields))
        except (BadRow, UserError) as error:
            raise UserError(f"{place.name(number)}: {error}") from None


def _detect(rows: Sequence[Fields], file: str) -> KindName:
    names = dict.fromkeys(name for row in rows for name in row)

    def has(*usual: str) -> bool:
        return any(name in names for name in usual)

    for kind, telling in _TELLING_FIELDS.items():
        if has(*telling):
            return kind
    if has("context") and has("target") and not has(*NAMES["prompt"]):
        return "cloze"
    if has(*NAMES["prompt"], *NAMES["messages"], "input"):
        if not has(*answers.ANSWERS):
            # A field that may be the answer under another name must not be passed over.
            if others := [name for name in names if name not in _OF_A_PROMPT]:
                raise UserError(
                    f"{file} has no answer field, but has {', '.join(others)[:200]}: rename one "
                    "to answer, or add --kind replies to score only stopping and refusing"
                )
            return "replies"
        given = [answers.answer_in(row) for row in rows if row]
        if any(isinstance(answer, list | dict) for answer in given):
            return "facts"
        # By most rows, so that a stray one is named instead of changing how all are scored.
        return "number" if 2 * sum(map(answers.is_numeric, given)) > len(given) else "exact"
    if has(*NAMES["text"]) and not has(*answers.ANSWERS):
        return "text"
    raise UserError(
        f"{file} has the fields of no task: {', '.join(names)[:400]}. Rename them to such as "
        "prompt and answer, or query, choices and gold. For the perplexity of text, add --kind text"
    )
