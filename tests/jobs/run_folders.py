"""Run folders for the dashboard's tests, made by the writers that training uses."""

import contextlib
import socket

from tokenmill.checkpoint.manifest import EVALS, CheckpointManifest, RunManifest, checkpoint_folder
from tokenmill.evaluation.results import TaskResult, save_result
from tokenmill.storage import Location
from tokenmill.tracking.metrics import MetricsFile
from tokenmill_jobs.dashboard.discovery import checked_roots
from tokenmill_jobs.dashboard.runs import Runs
from tokenmill_jobs.dashboard.server import create_app
from tokenmill_serve.listener import listening


def start_run(folder, rows=(), resumed_step=0):
    RunManifest().write(Location.of(folder))
    metrics = MetricsFile(Location.of(folder), resumed_step)
    for row in rows:
        metrics.append(row)
    metrics.upload()
    return metrics


def losses(first, last, loss=1.0):
    return [{"step": step, "loss": loss} for step in range(first, last + 1)]


def save_config(run, step, **config):
    manifest = CheckpointManifest(step=step, data="", config=config, state={}, files={})
    manifest.write(checkpoint_folder(Location.of(run), step))


def save_score(run, step, task, accuracy):
    interval = [accuracy - 0.125, accuracy + 0.125]
    summary = {"rows": 0, "accuracy": accuracy, "intervals": {"accuracy": interval}}
    folder = Location.of(run) / EVALS / f"step-{step:08d}"
    save_result(folder, "model", "identity", task, TaskResult(summary, []))


def app_for(*folders, host_names=()):
    return create_app(Runs(checked_roots([str(folder) for folder in folders])), host_names)


@contextlib.contextmanager
def dashboard_url(*folders):
    with socket.create_server(("127.0.0.1", 0)) as listener, listening(app_for(*folders), listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
