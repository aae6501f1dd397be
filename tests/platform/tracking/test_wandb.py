import collections
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import wait_until
from tests.platform.tracking.runs import make_steps, score, wandb_plan
from tokenmill.storage import Location
from tokenmill.tracking.metrics import read_metrics
from tokenmill.tracking.wandb_link import wandb_link


def records(folder):
    """By type, as wandb's own reader gives them."""
    command = [Path(sys.executable).with_name("wandb"), "leet", "inspect", "--json", folder]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    found = collections.defaultdict(list)
    for record in map(json.loads, lines):
        found[record["type"]].append(record.get(record["type"]))
    return found


def test_a_run_reaches_wandb_whole_and_once(shards, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    plan = wandb_plan(tmp_path, shards, "offline")
    make_steps(plan, 1, 2)  # which wandb missed
    with wandb_link(plan) as link:
        make_steps(plan, 3, 4, link)
        last = make_steps(plan, 5, 6, link)
        score(plan, last, 0.75)
    with wandb_link(plan):  # the finished run's command again
        pass

    assert not caplog.messages
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    logged = records(folder)
    assert logged["run"][0]["config"]["update"]["train"]["steps"] == 8
    history = [record["item"] for record in logged["history"]]
    losses = [(row["step"], row["loss"]) for row in history if "loss" in row]
    assert losses == [(step, 1 / step) for step in range(1, 7)]
    (scores,) = [row for row in history if "eval/step" in row]
    assert (scores["eval/step"], scores["eval/quiz/accuracy"]) == (6, 0.75)
    models = [artifact for artifact in logged["artifact"] if artifact["type"] == "model"]
    assert [max(model["aliases"]) for model in models] == [f"step-0000000{n}" for n in (2, 4, 6)]

    def table(name):
        files = folder.glob(f"files/media/table/{name}_*")
        return max((json.loads(file.read_text())["data"] for file in files), key=len)

    assert table("samples") == [[step, f"text of {step}"] for step in (2, 4, 6)]
    assert table("evaluations") == [[6, "quiz", "accuracy", 0.75, 0.1, 0.9, 9]]


def test_it_outlives_the_signal_that_ray_sends_to_a_whole_job(shards, tmp_path):
    plan, others = (
        wandb_plan(tmp_path, shards, "offline"),
        psutil.Process().children(recursive=True),
    )
    with wandb_link(plan) as link:
        make_steps(plan, 1, 2, link)
        wait_until(lambda: list(tmp_path.glob("wandb/offline-run-*/*.wandb")))
        for process in set(psutil.Process().children(recursive=True)) - set(others):
            process.terminate()
        make_steps(plan, 3, 4, link)
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    history = [record["item"] for record in records(folder)["history"]]
    assert [row["step"] for row in history if "loss" in row] == [1, 2, 3, 4]


def test_a_folder_that_was_refused_is_left_alone(shards, tmp_path):
    plan = wandb_plan(tmp_path, shards, "offline")
    make_steps(plan, 1, 2)
    with pytest.raises(KeyError), wandb_link(plan):
        raise KeyError
    assert not (tmp_path / "wandb").exists()


def test_a_half_written_row_is_not_read(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "lo')
    assert read_metrics(Location.of(tmp_path)) == [{"step": 1}]
