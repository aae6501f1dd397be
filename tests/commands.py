"""Runs the installed command, and keeps track of every process that it starts."""

import contextlib
import os
import signal
import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path

import openai
import psutil

from tests.helpers import wait_until

PROGRAM = Path(sys.executable).with_name("tokenmill")


class Command:
    """`tokenmill ARGUMENTS`, in its own session as under a terminal."""

    def __init__(self, arguments, folder, environment, wrapper, program=PROGRAM, cwd=None):
        own = folder / uuid.uuid4().hex
        own.mkdir()
        self.cwd, self._mark = cwd or own, own.name
        self._out, self._err = own / "stdout", own / "stderr"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*wrapper, program, *map(str, arguments)],
                stdout=out,
                stderr=err,
                cwd=self.cwd,
                # Everything that it starts inherits this mark, whatever it is reparented to.
                env=os.environ | environment | {"TEST_COMMAND": self._mark, "SPT_NOENV": "1"},
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TEST_COMMAND") == self._mark]

    def wait_for(self, condition):
        def check():
            assert self.process.poll() is None, self.stderr
            return condition()

        return wait_until(check, seconds=300)

    def client(self, port, api_key="none"):
        def healthy():
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

        self.wait_for(healthy)
        return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key, max_retries=0)

    def finish(self, status=0, send=None):
        """Signals go to the whole group, as Ctrl-C does."""
        if send:
            os.killpg(self.process.pid, send)
        assert self.process.wait(400) == status, self.stderr
        if send == signal.SIGKILL:
            wait_until(lambda: not self.processes())
        else:
            assert self.processes() == []
            assert "Traceback" not in self.stderr
        return self
