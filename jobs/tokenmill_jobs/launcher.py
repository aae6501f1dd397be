"""The only way that tokenmill starts Ray: private to this machine, and gone when we are."""

import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

from tokenmill.machine import available_cores
from tokenmill_jobs.signals import interrupt, on_stop_signals

log = logging.getLogger(__name__)


PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this means "listen on loopback"
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_AUTH_MODE": "token",
}
TUNING = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    # At Ray's own periods, its housekeeping takes an eighth of a core from the engine.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_task_events_report_interval_ms": "5000",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a late call from a thread would start a second Ray
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_watchdogs: list[subprocess.Popen[Any]] = []


def make_ray_private(jobs_api: bool = False) -> None:
    """Every Ray node that this process starts from now on keeps to this machine."""
    if "ray" in sys.modules and any(os.environ.get(k) != v for k, v in PRIVATE_ENVIRONMENT.items()):
        raise RuntimeError("Ray was imported before the launcher could configure it")
    os.environ.update(PRIVATE_ENVIRONMENT)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    from ray._private import node, services

    # Even with the dashboard and usage reports off, this process asks cloud metadata addresses
    # where it is. Only the Jobs API needs it, and the log monitor.
    if jobs_api:
        node.Node.start_api_server = _kept_home(node.Node.start_api_server)
    else:
        node.Node.start_api_server = node.Node.start_log_monitor = lambda *_, **__: None
    if sys.platform == "linux":
        services.ConsolePopen = _start_apart


def _kept_home(start: Callable[..., None]) -> Callable[..., None]:
    """Ray asks nobody where it is if its home has this file. Jobs keep the user's own home."""

    from unittest import mock

    def start_there(node: Any, **options: Any) -> None:
        home = Path(node.get_session_dir_path())
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.dict(os.environ, HOME=str(home), RAY_USAGE_STATS_REPORT_URL="nowhere:"):
            start(node, **options)

    return start_there


def _start_apart(*arguments: Any, **options: Any) -> subprocess.Popen[Any]:
    """A signal to our process group must not end Ray before a checkpoint is saved."""
    process = subprocess.Popen(*arguments, **options, start_new_session=True)
    # Its input closes if we die, even by SIGKILL. Ray's agents would linger for a minute.
    watch = ["sh", "-c", f"read _; kill -9 -{process.pid} 2>/dev/null"]
    _watchdogs.append(subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True))
    return process


class Launcher:
    """Starts Ray on first need. With RAY_ADDRESS set, it joins that cluster instead."""

    def __init__(self) -> None:
        self._address = os.environ.get("RAY_ADDRESS") or "local"
        self.embedded = self._address == "local"
        self._started = False
        self._strangers: list[psutil.Process] = []

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        if self._started:
            return
        self._started, self._strangers = True, psutil.Process().children(recursive=True)
        for name, value in TUNING.items():
            os.environ.setdefault(name, value)
        log.info("Starting Ray" if self.embedded else "Joining the Ray cluster")
        if self.embedded:
            make_ray_private()
        import ray

        # Ray stores and logs the driver's command line, which may hold an API key.
        ray._private.utils.get_entrypoint_name = lambda: "tokenmill"
        # ray.init puts in its own SIGTERM handler; leaving this block restores ours.
        with on_stop_signals(interrupt):
            ray.init(
                self._address,
                # Ray would count cores that a scheduler such as Slurm has not given us.
                num_cpus=available_cores() if self.embedded else None,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )

    def __exit__(self, *error: object) -> None:
        if not self._started:
            return
        with on_stop_signals(signal.SIG_IGN):
            ours = [
                p for p in psutil.Process().children(recursive=True) if p not in self._strangers
            ]
            if ray := sys.modules.get("ray"):
                ray.shutdown()
            for process in ours:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(ours, timeout=5)
