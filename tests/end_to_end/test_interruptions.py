"""However a run is cut short, the same command ends with the very same losses."""

import contextlib
import os
import random
import signal
import time

import psutil

from tests.helpers import plan_for, read_metrics
from tests.workers import Workers

SETTINGS = {
    "steps": 150,
    "sequence_length": 32,
    "batch_size": 8,
    "checkpoint_every": 4,
    "workers": 2,
}


def steps_logged(run):
    with contextlib.suppress(OSError):
        return (run / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def curve(run):
    return [(row["step"], row["loss"], row["grad_norm"]) for row in read_metrics(run)]


def test_signals_and_kills_leave_the_curve_bit_equal(tokenmill, shards, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    with contextlib.closing(Workers(2, tmp_path / "store")) as workers:
        workers.train(plan_for(whole, shards, {"size": 1}, **SETTINGS | {"checkpoint_every": 999}))
    epoch_end = next(row["step"] for row in read_metrics(whole) if row["epoch"] >= 1)
    arguments = [f"train.{key}={value}" for key, value in SETTINGS.items()]
    arguments += ["model.size=1", f"data.path={shards}", f"run.dir={run}", "run.wandb=disabled"]
    arguments += ["train.sample_prompts=[]"]

    def start():
        return tokenmill("train", "tiny", *arguments)

    # A worker dies at the end of an epoch, and the job replaces it.
    job = start()
    job.wait_for(lambda: steps_logged(run) >= epoch_end - 1)
    next(p for p in job.processes() if "RayTrainWorker" in " ".join(p.cmdline())).kill()
    job.wait_for(lambda: "A worker failed" in job.stderr)
    assert "another process is training" in start().finish(status=2).stderr

    # The whole job dies in the middle of a save.
    job.wait_for(lambda: steps_logged(run) >= epoch_end + 12)
    everything = job.processes()
    while not list(run.glob("checkpoints/*/.model*.partial")):
        assert job.process.poll() is None
    for process in sorted(everything, key=psutil.Process.create_time, reverse=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.finish(status=-signal.SIGKILL, send=signal.SIGKILL)

    # Only the command dies, at a random moment. Ray must not outlive it.
    job, reached = start(), steps_logged(run)
    job.wait_for(lambda: steps_logged(run) > reached + 4)
    time.sleep(random.Random(0).uniform(0, 0.3))
    os.kill(job.process.pid, signal.SIGKILL)
    job.finish(status=-signal.SIGKILL, send=signal.SIGKILL)

    # SIGTERM saves the very step that it reached.
    job = start()
    job.wait_for(lambda: "Training " in job.stderr)
    job.finish(status=130, send=signal.SIGTERM)
    assert steps_logged(run) < SETTINGS["steps"]
    assert (run / f"checkpoints/step-{steps_logged(run):08d}/tokenmill.json").exists()

    start().finish()
    assert curve(run) == curve(whole)
    assert len(list(run.glob("checkpoints/*"))) == 5
