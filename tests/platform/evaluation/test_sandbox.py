import shutil
import socket

import pytest

from tokenmill.errors import UserError
from tokenmill.evaluation import sandbox
from tokenmill.evaluation.sandbox import failure_of
from tokenmill.evaluation.subject import Reply
from tokenmill.evaluation.tasks import KINDS

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
FUNCTION = {
    "prompt": 'def double(x):\n    """Twice x."""\n',
    "test": "def check(f):\n    assert f(2) == 4",
    "entry_point": "double",
}
MAIN = "def run_test(x): assert double(x) == 4\nif __name__ == '__main__': run_test(2)"
CASE = (
    "import unittest\nclass Tests(unittest.TestCase):\n def test_it(s): s.assertEqual(double(2), 4)"
)


@needs_sandbox
@pytest.mark.parametrize(
    ("program", "failure"),
    [
        ("import json, math, threading; threading.Thread(target=print).start()", None),
        ("open('own', 'w').write('x'); print('x' * 10**7)", None),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("import os; os._exit(0)", "ended early"),
        ("bytearray(2 << 30)", "MemoryError"),
        ("import os; os.fork()", "not implemented"),
        ("open('/usr/planted', 'w')", "Read-only"),
        ("[open(str(n), 'wb', 0).write(bytes(1 << 20)) for n in range(99)]", "No space"),
    ],
)
def test_limits(program, failure):
    assert failure in failure_of(program) if failure else failure_of(program) is None


@needs_sandbox
def test_it_has_no_time_to_spare_and_reaches_nothing_of_ours(tmp_path, monkeypatch):
    assert "over 0.5 seconds" in failure_of("while True: pass", seconds=0.5)
    (file := tmp_path / "private").write_text("x")
    assert "FileNotFoundError" in failure_of(f"open({str(file)!r})")
    monkeypatch.setenv("SECRET", "x")
    assert "KeyError" in failure_of("import os; os.environ['SECRET']")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        assert "ConnectionRefusedError" in failure_of(connect)


@needs_sandbox
@pytest.mark.parametrize(
    ("row", "reply"),
    [
        (FUNCTION, "    return {} * x"),
        (FUNCTION, "    return {} * x\n```\nThat is all."),
        ({"prompt": "?", "tests": MAIN}, "double = lambda x: {} * x"),
        (FUNCTION, "Here:\n```python\ndef double(x):\n    return {} * x\n```\nDone."),
        ({"text": "Double.", "test_list": ["assert double(2) == 4"]}, "double = lambda x: {} * x"),
        (
            {"prompt": "?", "tests": "def test_it(): assert double(2) == 4"},
            "double = lambda x: {}*x",
        ),
        ({"prompt": "?", "tests": CASE}, "double = lambda x: {} * x"),
    ],
)
def test_right_code_passes_and_wrong_code_fails(row, reply):
    replies = [Reply(reply.format(factor), True) for factor in (2, 3)]
    grades = KINDS["code"].grade_all([*KINDS["code"].read(row)] * 2, replies, None)
    assert [grade["correct"] for grade in grades] == [True, False]


@needs_sandbox
def test_tests_that_pass_anything_are_refused():
    (question,) = KINDS["code"].read({"prompt": "?", "tests": "if 0: assert f()"})
    with pytest.raises(UserError, match="check nothing"):
        KINDS["code"].grade(question, Reply("x = 1", True))


def test_without_a_sandbox_code_is_refused(monkeypatch):
    sandbox.check_sandbox.cache_clear()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="install bubblewrap"):
        KINDS["code"].check(has_judge=False)
