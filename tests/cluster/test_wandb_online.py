"""The real wandb client, against a server of our own."""

import dataclasses
import json
import secrets
import signal
import time

import psutil
import pytest

from tests.cluster.wandb_server import wandb_server
from tests.commands import Command
from tests.helpers import read_metrics, wait_until
from tests.platform.tracking.runs import make_steps, score, wandb_plan
from tokenmill.tracking.wandb_link import SECONDS_TO_STOP, wandb_link

KEY = secrets.token_hex(20)


@pytest.fixture
def server(monkeypatch):
    with wandb_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("HF_TOKEN", KEY)
        yield server


def holds_the_key(folder):
    return [f for f in folder.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]


def test_restarts_make_one_run_and_the_next_stage_uses_its_checkpoint(
    server, shards, tmp_path, caplog
):
    plan = wandb_plan(tmp_path / "base", shards, "online")
    for first, steps in ((1, 8), (4, 9)):
        plan = dataclasses.replace(plan, train=plan.train.model_copy(update={"steps": steps}))
        with wandb_link(plan) as link:
            last = make_steps(plan, first, first + 2, link)
    score(plan, last, 0.75)
    with wandb_link(plan):
        pass
    (base,) = server.configs
    assert server.steps(base) == [1, 2, 3, 4, 5, 6]
    assert server.configs[base]["train"]["value"]["steps"] == 9
    assert json.loads(server.summaries[base])["eval/quiz/accuracy"] == 0.75
    models = [made for made in server.created if made["artifactTypeName"] == "model"]
    assert [json.loads(made["metadata"])["step"] for made in models] == [3, 6]

    tuned = dataclasses.replace(wandb_plan(tmp_path / "tuned", shards, "online"), init=str(last))
    with wandb_link(tuned) as link:
        make_steps(tuned, 1, 1, link)
    (second,) = server.configs.keys() - {base}
    assert server.configs[second]["lineage"]["value"] == [str(last)]
    assert {(use["runName"], use["artifactID"]) for use in server.used} == {
        (second, models[-1]["digest"])
    }
    assert not caplog.messages
    assert not holds_the_key(tmp_path)
    assert not any(KEY.encode() in body for body in server.bodies)


@pytest.mark.parametrize("outage", ["hanging", "failing"])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_an_outage_holds_up_nothing_and_is_made_up_for(
    server, shards, tmp_path, caplog, outage, from_the_start
):
    plan = wandb_plan(tmp_path, shards, "online")
    server.outage = outage if from_the_start else None
    with pytest.raises(KeyboardInterrupt), wandb_link(plan) as link:
        make_steps(plan, 1, 2, link)
        if not from_the_start:
            wait_until(lambda: server.history)
            server.outage = outage
        began = time.monotonic()
        make_steps(plan, 3, 3000, link)  # more than a pipe holds
        assert time.monotonic() - began < 3
        wait_until(lambda: server.refused)
        ours, began = [link._shell, *link._shell.children(True)], time.monotonic()
        raise KeyboardInterrupt
    assert time.monotonic() - began < SECONDS_TO_STOP + 2
    assert "The same command sends the rest" in caplog.text
    assert not psutil.wait_procs(ours, timeout=5)[1]

    server.outage = None
    with wandb_link(plan):
        pass
    (run,) = server.configs
    assert server.steps(run) == list(range(1, 3001))
    assert not holds_the_key(tmp_path)


def test_a_run_in_a_bucket_is_sent_as_it_goes(server, shards, bucket, caplog):
    plan = wandb_plan(bucket / "run", shards, "online")
    with wandb_link(plan) as link:
        link.log({"step": 1, "loss": 1.0})
        wait_until(lambda: server.history)
        score(plan, make_steps(plan, 2, 3, link), 0.5)
    (run,) = server.configs
    assert server.steps(run) == [1, 2, 3]
    assert json.loads(server.summaries[run])["eval/quiz/accuracy"] == 0.5
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]


def test_a_missing_key_is_a_warning(server, shards, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_API_KEY")
    plan = wandb_plan(tmp_path, shards, "online")
    with wandb_link(plan) as link:
        make_steps(plan, 1, 2, link)
    assert "wandb did not take the run" in caplog.text
    assert "API key" in caplog.text


def start_training(shards, folder, steps):
    train = ["train", "tiny", "model.size=1", f"data.path={shards}", f"run.dir={folder / 'run'}"]
    train += ["run.wandb=online", "train.sequence_length=32", "train.batch_size=4"]
    train += ["train.checkpoint_every=50", "train.compile=false", f"train.steps={steps}"]
    return Command(train, folder, {}, ())


def test_a_killed_command_leaves_no_writer_behind(server, shards, tmp_path):
    server.outage, job = "hanging", start_training(shards, tmp_path, 1_000_000)
    try:
        job.wait_for(lambda: server.refused)
    finally:
        job.finish(-signal.SIGKILL, send=signal.SIGKILL)


def test_the_command_trains_saves_and_stops_while_wandb_hangs(server, shards, tmp_path):
    run, server.outage = tmp_path / "run", "hanging"
    job = start_training(shards, tmp_path, 1_000_000)
    try:
        job.wait_for(lambda: server.refused)
        reached = len(read_metrics(run))
        job.wait_for(lambda: len(read_metrics(run)) > reached + 100)
    finally:
        began = time.monotonic()
        job.finish(130, send=signal.SIGTERM)
    assert time.monotonic() - began < SECONDS_TO_STOP + 15

    server.outage, steps = None, len(read_metrics(run)) + 5
    resumed = start_training(shards, tmp_path, steps).finish()
    assert "wandb" not in resumed.stderr
    (recorded,) = server.configs
    assert server.steps(recorded) == list(range(1, steps + 1))
    assert "samples" in json.loads(server.summaries[recorded])
    assert not holds_the_key(tmp_path)
