"""Checks a command on a cluster, submits it, and waits for its end."""

import contextlib
import glob
import json
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from tokenmill.errors import JobFailed, UserError
from tokenmill_jobs.cluster.api import CHECK, ENDED, ClusterApi
from tokenmill_jobs.cluster.logs import log_lines, print_log
from tokenmill_jobs.cluster.order import RESULT, STOPPED, VARIABLE, Order
from tokenmill_jobs.console import harmless, print_result
from tokenmill_jobs.direct_http import Unreachable

log = logging.getLogger(__name__)

_ENTRY = "exec python -m tokenmill_jobs.cluster.entry"
_SECONDS_TO_SAVE = 1800  # Ray would kill a stopped job after three
_LARGEST_ORDER = 120_000  # Linux allows a variable 128 KiB


def check_spelling(paths: Iterable[str | None]) -> None:
    """A path whose folder is not here may be the cluster's own, so that is checked there."""
    for path in filter(None, paths):
        folder = os.path.dirname(full := os.path.abspath(os.path.expanduser(path)))
        is_here = not os.path.isabs(path) or (folder != "/" and os.path.isdir(folder))
        if (
            is_here
            and "://" not in path
            and not (os.path.exists(full) or glob.glob(full, recursive=True))
        ):
            raise UserError(f"there is no {path}")


def check_on(
    api: ClusterApi, command: str, options: dict[str, Any], config: dict[str, Any] | None = None
) -> tuple[Order, dict[str, Any]]:
    """Runs the command's checks in a short job. Returns the order, and what they found."""
    log.info("Checking on the cluster")
    with contextlib.ExitStack() as stack:
        proof = ""
        with contextlib.suppress(OSError):  # a folder that cannot be written counts as not shared
            proof = stack.enter_context(
                tempfile.NamedTemporaryFile(prefix=".tokenmill-", dir=".")
            ).name
        order = Order(command, options, config, version("tokenmill"), os.getcwd(), proof)
        name = _submit(api, order, CHECK)
        lines = list(log_lines(api, name, follow=True))
    status = api.job(name)["driver_exit_code"]
    if status == 2:
        raise UserError(f"on the cluster, {lines[-1].removeprefix('Error: ')}")
    if status != 0:
        raise JobFailed("the cluster could not run tokenmill:\n" + "\n".join(lines[-20:]))
    found = next(json.loads(line.removeprefix(RESULT)) for line in lines if line.startswith(RESULT))
    return order._replace(folder=found["folder"], proof=None), found


def run_on(
    url: str, command: str, options: dict[str, Any], config: dict[str, Any] | None, detach: bool
) -> None:
    """Unless it detaches, this ends as the command would have here."""
    api = ClusterApi(url)
    order, found = check_on(api, command, options, config)
    for job in api.jobs():
        if job["status"] not in ENDED and (job["metadata"] or {}).get("writes") == found["writes"]:
            raise UserError(
                f"{job['submission_id']} is writing to {found['writes']}: stop it first"
            )
    name = _submit(api, order, command, found)
    if detach:
        print_result({"job": name}, options["as_json"])
        return
    log.info("Submitted %s. Ctrl-C leaves it running", name)
    try:
        print_log(api, name, follow=True)
    except (KeyboardInterrupt, Unreachable):
        log.warning("The job goes on. To stop it: tokenmill jobs stop %s --cluster %s", name, url)
        raise
    if (job := api.job(name))["status"] == "STOPPED":
        sys.exit(STOPPED)
    if job["status"] == "FAILED" and job["driver_exit_code"] in (1, 2, STOPPED):  # its log says why
        sys.exit(job["driver_exit_code"])
    if job["status"] == "FAILED":
        raise JobFailed(harmless(job["message"]))


def _submit(api: ClusterApi, order: Order, title: str, found: dict[str, Any] | None = None) -> str:
    name, found = f"{title.replace(' ', '-')}-{secrets.token_hex(4)}", found or {}
    if len(order.packed()) > _LARGEST_ORDER:
        raise UserError("too many files are named: name their folder, or put a glob in quotes")
    variables = {VARIABLE: order.packed(), "RAY_JOB_STOP_WAIT_TIME_S": str(_SECONDS_TO_SAVE)}
    job = {"submission_id": name, "entrypoint": _ENTRY, "runtime_env": {"env_vars": variables}}
    api.submit(job | {"metadata": {"writes": found.get("writes", "")}} | found.get("needs", {}))
    return name
