"""Tasks whose reply is Python, scored by unit tests."""

import ast
import dataclasses
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tokenmill.data.records import BadRow
from tokenmill.evaluation.fields import Fields, as_text, as_texts, first_of
from tokenmill.evaluation.questions import Asked, Grade, Question, question_in
from tokenmill.evaluation.sandbox import MEMORY_BYTES, SECONDS, check_sandbox, failure_of
from tokenmill.evaluation.subject import Ask, Reply, Subject
from tokenmill.machine import available_cores, available_memory

TESTS = ("tests", "test", "test_list")
_FENCED = re.compile(r"```[\w+]*\n(.*?)(?:```|\Z)", re.S)
_NEXT_DEFINITION = ["\nclass ", "\ndef ", "\nif __name__", "\nprint("]
_RUN_TESTS = """
import unittest as _unittest
for _name in {names!r}:
    _test = globals()[_name]
    if isinstance(_test, type) and issubclass(_test, _unittest.TestCase):
        _suite = _unittest.defaultTestLoader.loadTestsFromTestCase(_test)
        assert _suite.run(_unittest.TestResult()).wasSuccessful(), _name
    elif isinstance(_test, type):
        [getattr(_test(), _m)() for _m in dir(_test) if _m.startswith("test")]
    else:
        _test()
"""


class _Tests(NamedTuple):
    opening: str  # the start of a function, which a base model continues
    program: str


class Code(Asked):
    method = f"pass@1, in a sandbox with {SECONDS} seconds and {MEMORY_BYTES >> 20} MiB"
    max_tokens = 512

    def check(self, has_judge: bool) -> None:
        check_sandbox()

    def read(self, fields: Fields) -> Iterator[Question]:
        question = question_in({"prompt": fields.get("text", "")} | fields)
        tests = as_texts(first_of(fields, *TESTS), "tests")
        setup = as_texts(first_of(fields, "test_setup_code", "test_imports", default=[]), "setup")
        program, opening = _calling_all("\n".join([*setup, *tests]), fields.get("entry_point")), ""
        if "entry_point" in fields and _parses(prompt := question.messages[-1].content):
            opening = prompt
        elif "test_list" in fields:  # only they tell the function's name
            question = question.with_note(f"It should pass this test:\n{tests[0]}")
        yield dataclasses.replace(question, expected=_Tests(opening, program))

    def ask(self, question: Question, shots: Sequence[Question], chat: bool, length: int) -> Ask:
        if question.expected.opening and not chat:
            return Ask(question.expected.opening, length, _NEXT_DEFINITION)
        noted = question.with_note("Answer with the whole code, in one Python block.")
        return super().ask(noted, shots, chat, length)

    def grade(self, question: Question, reply: Reply) -> Grade:
        opening, tests = question.expected
        if fenced := _FENCED.search(reply.text):
            code = f"{opening}\n{fenced[1]}"
        else:
            code = opening + reply.text if opening else reply.text.strip()
        failure = failure_of(f"{code}\n\n{tests}")
        return {"correct": failure is None, "failure": failure}

    def grade_all(
        self, questions: Sequence[Question], replies: Sequence[Reply], judge: Subject | None
    ) -> list[Grade]:
        seats = max(min(available_cores(), available_memory() // MEMORY_BYTES), 1)
        with ThreadPoolExecutor(seats) as pool:
            return list(pool.map(self.grade, questions, replies))


def _parses(source: str) -> bool:
    try:
        ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    return True


def _calling_all(tests: str, entry_point: object) -> str:
    """Tests that were only defined would pass any answer."""
    if not _parses(tests):
        raise BadRow("its tests are not valid Python")
    body = ast.parse(tests).body
    defined = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names = [node.name for node in defined if "test" in node.name.lower()]
    if entry_point and any(node.name == "check" for node in defined):
        return f"{tests}\ncheck({as_text(entry_point, 'entry_point')})"
    is_inert = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
    if not names and all(isinstance(node, is_inert) for node in body):
        raise BadRow("its tests run nothing: give asserts, test functions, or an entry_point")
    return tests + _RUN_TESTS.format(names=names) if names else tests
