"""The driver's end of wandb. Another process does the work, so an outage holds up nothing here."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from tokenmill.training.plan import Plan

log = logging.getLogger(__name__)

SECONDS_TO_FINISH, SECONDS_TO_STOP = 20, 5
# Neither in our session nor our descendant. Ctrl-C signals the one and Ray's stopping of a job the
# other, and wandb would end before the last checkpoint.
_APART = "setsid", "--fork", "sh", "-c", 'echo $$; "$@"; echo "ended $?"', "wandb"


@contextlib.contextmanager
def wandb_link(plan: "Plan") -> Iterator["WandbLink"]:
    """Within this, the run's checkpoints and evaluations reach wandb as they appear."""
    link, ended_well = WandbLink(plan), False
    try:
        yield link
        ended_well = True
    finally:
        link.close(ended_well)


class WandbLink:
    """Rows go through a file: a pipe would fill up, and a queue would grow in memory."""

    def __init__(self, plan: "Plan") -> None:
        self._plan, self._writer = plan, None
        if plan.run.wandb == "disabled":
            return
        try:
            self._writer = self._start()
        except OSError as error:
            log.warning("wandb will not record this run: %s", error)

    def log(self, row: dict[str, Any]) -> None:
        if self._writer:
            with contextlib.suppress(OSError):  # the disk is full
                self._spool.write(json.dumps(row).encode() + b"\n")

    def close(self, ended_well: bool) -> None:
        if not (writer := self._writer):
            return
        assert writer.stdin
        try:
            with contextlib.suppress(BrokenPipeError), writer.stdin:
                writer.stdin.write(b"well" if ended_well else b"")
            self._relay.join(SECONDS_TO_FINISH if ended_well else SECONDS_TO_STOP)
        finally:
            if self._relay.is_alive():
                _kill_with_descendants(self._shell)
            self._relay.join(1)
            self._spool.close()
        if not self._is_complete:
            log.warning("wandb may lack a part of this run. The same command sends the rest")

    def _start(self) -> subprocess.Popen[bytes]:
        plan = self._plan
        descriptor, spool = tempfile.mkstemp(prefix="tokenmill-wandb-")  # the writer unlinks it
        self._spool = os.fdopen(descriptor, "wb", buffering=0)
        order = {
            "folder": str(plan.folder),
            "mode": plan.run.wandb,
            "project": plan.run.wandb_project,
            "config": plan.resolved_config() | {"eval": plan.eval.model_dump(mode="json")},
        }
        self._spool.write(json.dumps(order).encode() + b"\n")
        writer = subprocess.Popen(
            [*_APART, sys.executable, "-P", "-m", "tokenmill.tracking.wandb_writer", spool],
            stdin=subprocess.PIPE,  # it closes when we end, even by SIGKILL
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"WANDB_ERROR_REPORTING": "false"},
        )
        assert writer.stdout
        writer.wait()
        self._shell, self._is_complete = psutil.Process(int(writer.stdout.readline())), False
        self._relay = threading.Thread(
            target=self._relay_warnings, args=[writer.stdout], daemon=True
        )
        self._relay.start()
        return writer

    def _relay_warnings(self, said: IO[bytes]) -> None:
        with said:
            for line in said:
                if line.startswith(b"ended "):
                    self._is_complete = line == b"ended 0\n"
                    return
                log.warning("%s", line.decode(errors="replace").rstrip())


def _kill_with_descendants(shell: psutil.Process) -> None:
    """wandb's own service is in another session."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*shell.children(recursive=True), shell]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
