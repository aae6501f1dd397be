"""Two Ray nodes with the shards and the run folder behind an S3 API, and on no disk of theirs."""

import contextlib
import itertools
import os
import secrets
import signal
import subprocess
import sys

import pytest

from tests.end_to_end import conftest as end_to_end
from tests.helpers import plan_for, read_metrics, wait_until
from tests.workers import Workers
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import read_parameters
from tokenmill.checkpoint.manifest import newest_checkpoint
from tokenmill_jobs.launcher import PRIVATE_ENVIRONMENT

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


# Each line on stdin is one order about the second node.
CLUSTER = """
import sys
from tokenmill_jobs.launcher import make_ray_private
make_ray_private()
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as PREEMPTION

cluster = Cluster()
add = lambda: cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
add()
node = add()
print("address", cluster.address, flush=True)
for order in map(str.strip, sys.stdin):
    if order == "notice":
        GcsClient(cluster.address).drain_node(node.node_id, PREEMPTION, "test", 0)
    elif order == "remove":
        cluster.remove_node(node, allow_graceful=False)
    else:
        node = add()
cluster.shutdown()
"""


@pytest.fixture
def cluster(bucket, tmp_path):
    """Two nodes of one core. They start after the bucket, to have its address."""
    environment = PRIVATE_ENVIRONMENT | {
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        # So that Ray notices a dead node in seconds.
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_failure_threshold": "3",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", CLUSTER]
    with subprocess.Popen(command, env=os.environ | environment, cwd=tmp_path, **pipes) as process:
        address = next(line for line in process.stdout if line.startswith("address")).split()[1]
        yield environment | {"RAY_ADDRESS": address}, process.stdin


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
    job.wait_for(lambda: "1 worker" in job.stderr)
    orders.write("add\n")
    job.wait_for(lambda: job.stderr.count("2 workers") == 2)
    job.finish(status=130, send=signal.SIGINT)

    rows = read_metrics(run)
    assert [count for count, _ in itertools.groupby(row["workers"] for row in rows)] == [2, 1, 2]
    with contextlib.closing(Workers(1, tmp_path / "store")) as worker:
        worker.train(plan_for(tmp_path / "whole", shards, {"size": 1}, **SETTINGS), len(rows))
    whole = read_metrics(tmp_path / "whole")
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in whole], rel=1e-4)
    assert len(dict(read_parameters(ModelFolder.open(str(run))))) > 10
