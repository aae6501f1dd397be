"""Tasks that check a reply's form: rules, JSON schemas and tool calls."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from tokenmill.data.conversations import conversation_in
from tokenmill.data.records import BadRow
from tokenmill.errors import UserError, checked
from tokenmill.evaluation.fields import Fields, first_of, nested
from tokenmill.evaluation.questions import (
    ACCURACY,
    OF_ANY_REPLY,
    Asked,
    Grade,
    Question,
    question_in,
)
from tokenmill.evaluation.rules import Rules, json_in
from tokenmill.evaluation.statistics import Metric
from tokenmill.evaluation.subject import Ask, Reply
from tokenmill.text.messages import read_messages
from tokenmill.text.tools import Json


def _object(fields: Fields, *names: str) -> dict[str, Any]:
    if not isinstance(value := nested(first_of(fields, *names)), dict):
        raise BadRow(f"its {names[0]} must be a JSON object")
    return value


class Following(Asked):
    metrics: ClassVar = ACCURACY | {"rule_accuracy": Metric("kept", "rules")} | OF_ANY_REPLY
    method = "the reply keeps every rule"

    def read(self, fields: Fields) -> Iterator[Question]:
        if not (rules := checked(Rules, **_object(fields, "rules"))).kept_by(""):
            raise BadRow(f"it has no rules. These exist: {', '.join(Rules.model_fields)}")
        yield dataclasses.replace(question_in(fields), expected=rules)

    def grade(self, question: Question, reply: Reply) -> Grade:
        kept = question.expected.kept_by(reply.text)
        broken = [rule for rule, is_kept in kept.items() if not is_kept]
        counts = {"rules": len(kept), "kept": len(kept) - len(broken)}
        return {"correct": not broken, "broken": broken} | counts


class Schema(Asked):
    metrics: ClassVar = ACCURACY | {"json_rate": Metric("is_json")} | OF_ANY_REPLY
    method = "the schema follows the prompt; the reply, which is not constrained, must fit it"

    def read(self, fields: Fields) -> Iterator[Question]:
        import jsonschema

        schema = _object(fields, "schema", "json_schema")
        try:
            jsonschema.validators.validator_for(schema).check_schema(schema)
        except jsonschema.SchemaError as error:
            raise BadRow(f"its schema is not valid: {error.message}") from None
        yield dataclasses.replace(question_in(fields), expected=schema)

    def ask(self, question: Question, shots: Sequence[Question], chat: bool, length: int) -> Ask:
        schema = json.dumps(question.expected, ensure_ascii=False)
        noted = question.with_note(f"Answer only with JSON that fits this schema:\n{schema}")
        return super().ask(noted, shots, chat, length)

    def grade(self, question: Question, reply: Reply) -> Grade:
        import jsonschema
        import referencing.exceptions

        try:
            value = json_in(reply.text)
        except ValueError:
            return {"correct": False, "is_json": False}
        # With a registry of its own, it fetches no address that a schema names.
        validator = jsonschema.validators.validator_for(schema := question.expected)
        try:
            fits = validator(schema, registry=referencing.Registry()).is_valid(value)
        except referencing.exceptions.Unresolvable as error:
            raise UserError(f"a schema refers to {error.ref}, which is not within it") from None
        return {"correct": fits, "is_json": True}


class Tools(Asked):
    metrics: ClassVar = ACCURACY | {"name_accuracy": Metric("right_names")} | OF_ANY_REPLY
    method = "the same calls with the same arguments, in any order; decoding keeps calls valid"

    def read(self, fields: Fields) -> Iterator[Question]:
        """Without `calls`, a conversation is cut before its first call, or its last answer."""
        messages, tools, _ = conversation_in(fields)
        calling = [number for number, m in enumerate(messages) if hasattr(m, "tool_calls")]
        question = question_in(fields)
        if (calls := first_of(fields, "calls", "tool_calls", default=None)) is not None:
            (answer,) = read_messages([{"role": "assistant", "content": "", "tool_calls": calls}])
        elif calling and calling[0]:
            answer, question = messages[calling[0]], Question(messages[: calling[0]], tools=tools)
        elif question.example:
            answer = messages[-1]
        else:
            raise BadRow("it has no calls. Where none should be made, give an empty list")
        expected = [call["function"] for call in getattr(answer, "tool_calls", ())]
        if unknown := {c["name"] for c in expected} - {t["function"]["name"] for t in tools}:
            raise BadRow(f"it expects a call of {unknown.pop()}, which is not among its tools")
        yield dataclasses.replace(question, expected=expected)

    def grade(self, question: Question, reply: Reply) -> Grade:
        calls, expected = list(reply.calls), question.expected
        made, wanted = (sorted(call["name"] for call in side) for side in (calls, expected))
        right_names = made == wanted and reply.stopped
        same = right_names and _canonical(calls) == _canonical(expected)
        return {"calls": calls, "correct": same, "right_names": right_names}


def _canonical(calls: Sequence[Json]) -> list[str]:
    """1 equals 1.0, but not true."""
    floated = json.loads(json.dumps(list(calls)), parse_int=float)
    return sorted(json.dumps(call, sort_keys=True) for call in floated)
