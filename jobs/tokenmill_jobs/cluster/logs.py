"""Reads a job's log, and follows it while the job runs."""

import logging
import sys
import time
from collections.abc import Iterator

from tokenmill.errors import JobFailed
from tokenmill_jobs.cluster.api import ENDED, ClusterApi
from tokenmill_jobs.cluster.order import RESULT
from tokenmill_jobs.console import harmless
from tokenmill_jobs.direct_http import Unreachable

log = logging.getLogger(__name__)

_SECONDS_OF_SILENCE, _SECONDS_TO_START = 120, 30


def print_log(api: ClusterApi, name: str, follow: bool, all_to_stdout: bool = False) -> None:
    for line in log_lines(api, name, follow):
        is_result = all_to_stdout or line.startswith(RESULT)
        print(
            harmless(line.removeprefix(RESULT)),
            file=sys.stdout if is_result else sys.stderr,
            flush=True,
        )


def log_lines(api: ClusterApi, name: str, follow: bool) -> Iterator[str]:
    """It rides out a short break in the connection."""
    shown, heard, began = 0, time.monotonic(), time.monotonic()
    while True:
        try:
            status = api.job(name)["status"]
            ended, text = status in ENDED, "" if status == "PENDING" else api.logs(name)
        except (Unreachable, JobFailed):
            if not follow or time.monotonic() - heard > _SECONDS_OF_SILENCE:
                raise
            time.sleep(2)
            continue
        if status == "PENDING" and time.monotonic() - began > _SECONDS_TO_START:
            log.warning("%s is waiting for room in the cluster", name)
        *lines, _ = text.split("\n")
        yield from (line for line in lines[shown:] if not line.startswith("Running entrypoint"))
        if ended or not follow:
            return
        shown, heard = max(len(lines), shown), time.monotonic()
        time.sleep(0.3 + len(text) / 100_000)  # each look fetches the whole log
