"""Tasks whose reply is Python, scored by unit tests."""

import ast
import dataclasses
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tokenmill.data.records import BadRow
from tokenmill.errors import UserError
from tokenmill.evaluation.fields import Fields, as_text, as_texts, first_of
from tokenmill.evaluation.questions import Asked, Grade, Question, question_in
from tokenmill.evaluation.sandbox import MEMORY_BYTES, SECONDS, check_sandbox, failure_of
from tokenmill.evaluation.subject import Ask, Reply, Subject
from tokenmill.machine import available_cores, available_memory

TESTS = ("tests", "test", "test_list")
_LANGUAGE = re.compile(r"\A[\w+]*\n")
_NEXT_DEFINITION = ["\nclass ", "\ndef ", "\nif __name__", "\nprint("]
# An answer's own main block is not run, but the tests' is. We run their cases ourselves.
_AS_MAIN = '__name__ = "__main__"; __import__("unittest").main = lambda *_, **__: None\n'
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
        question = question_in({"prompt": fields["text"]} | fields if "text" in fields else fields)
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
        written, _, after = reply.text.partition("```")
        if opening and written[:1] in ("\n", " ", "\t") and written.strip():  # it went on with it
            code = opening + written
        else:
            code = f"{opening}\n{_LANGUAGE.sub('', after).partition('```')[0] or written.strip()}"
        failure = failure_of(f"{code}\n\n{tests}")
        if failure is None and _pass_unanswered(opening, tests):
            raise UserError(
                f"these tests pass without any answer, so they check nothing:\n{tests[:400]}"
            )
        return {"correct": failure is None, "failure": failure}

    def grade_all(
        self, questions: Sequence[Question], replies: Sequence[Reply], judge: Subject | None
    ) -> list[Grade]:
        seats = max(min(available_cores(), available_memory() // MEMORY_BYTES), 1)
        with ThreadPoolExecutor(seats) as pool:
            return list(pool.map(self.grade, questions, replies))


@functools.cache
def _pass_unanswered(opening: str, tests: str) -> bool:
    """Remembered, because training grades many replies to each question."""
    return failure_of(f"{opening}\n{tests}") is None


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
    tree = ast.parse(tests)
    if absent := _imported(tree) - sys.stdlib_module_names:
        raise BadRow(
            f"its tests import {min(absent)}, and the sandbox has only the standard library"
        )
    defined = {n.name: n for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    opening = _AS_MAIN if "__name__" in tests or "unittest" in tests else ""
    if entry_point and "check" in defined:
        return f"{opening}{tests}\ncheck({as_text(entry_point, 'entry_point')})"
    names = [name for name, node in defined.items() if _is_test(node)]
    is_inert = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign
    if not names and all(isinstance(node, is_inert) for node in tree.body):
        raise BadRow("its tests run nothing: give asserts, test functions, or an entry_point")
    return opening + tests + (_RUN_TESTS.format(names=names) if names else "")


def _is_test(node: ast.FunctionDef | ast.ClassDef) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(getattr(member, "name", "").startswith("test") for member in node.body)
    return node.name.startswith("test") and not node.args.args


def _imported(tree: ast.Module) -> set[str]:
    names = [a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names]
    names += [node.module or "." for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}
