"""Two Ray nodes with the shards and the run folder behind an S3 API, and on no disk of theirs."""

import contextlib
import itertools
import signal

import pytest

from tests.clusters import two_nodes
from tests.end_to_end import conftest as end_to_end
from tests.helpers import plan_for, read_metrics, wait_until
from tests.workers import Workers
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import read_parameters
from tokenmill.checkpoint.manifest import newest_checkpoint

tokenmill = end_to_end.tokenmill  # the real command

# Constant, low rates: the run ends when we stop it, and rounding does not grow into divergence.
SETTINGS = {
    "steps": 10**6,
    "checkpoint_every": 10**6,
    "decay_share": 0,
    **dict.fromkeys(["learning_rate", "embedding_rate", "head_rate"], 2e-4),
    "compile": False,
    "sequence_length": 32,
    "batch_size": 8,
    "sample_prompts": [],
}


@pytest.fixture
def cluster(bucket, tmp_path):
    """It starts after the bucket, to have its address."""
    with two_nodes(tmp_path) as started:
        yield started


def test_a_run_on_s3_saves_on_notice_loses_a_node_and_gains_one(
    tokenmill, bucket, cluster, shards, tmp_path
):
    environment, orders = cluster
    data, run = bucket / "data", bucket / "run"
    sources = (
        shards.parent / "rows.jsonl",
        "--tokenizer",
        shards / "tokenizer",
        "--validation-fraction=0.05",
    )
    tokenmill("data", "build", *sources, "--out", data, environment=environment).finish()

    arguments = [f"train.{key}={value}" for key, value in SETTINGS.items()]
    arguments += ["model.size=1", "train.workers=1:2", f"data.path={data}", f"run.dir={run}"]
    job = tokenmill("train", "tiny", *arguments, "run.wandb=disabled", environment=environment)
    job.wait_for(lambda: "Training " in job.stderr)
    orders.write("notice\n")
    wait_until(lambda: newest_checkpoint(run))  # none is due, so this one answers the notice
    orders.write("remove\n")
    job.wait_for(lambda: "Training " in job.stderr.partition("1 worker")[2])
    orders.write("add\n")
    job.wait_for(
        lambda: "Training " in job.stderr.partition("1 worker")[2].partition("2 workers")[2]
    )
    job.finish(status=130, send=signal.SIGINT)

    rows = read_metrics(run)
    assert [count for count, _ in itertools.groupby(row["workers"] for row in rows)] == [2, 1, 2]
    with contextlib.closing(Workers(1, tmp_path / "store")) as worker:
        worker.train(plan_for(tmp_path / "whole", shards, {"size": 1}, **SETTINGS), len(rows))
    whole = read_metrics(tmp_path / "whole")
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in whole], rel=1e-4)
    assert len(dict(read_parameters(ModelFolder.open(str(run))))) > 10
