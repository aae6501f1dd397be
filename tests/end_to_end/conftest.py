import contextlib
import os
import secrets
import subprocess
import sys

import psutil
import pytest

from tests.commands import Command
from tokenmill_jobs.launcher import PRIVATE_ENVIRONMENT


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These run one at a time, beside the other tests."""
    for item in items:
        if "end_to_end" in item.path.parts:
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture
def tokenmill(tmp_path):
    commands = []

    def start(*arguments, environment=None, wrapper=()):
        commands.append(Command(arguments, tmp_path, environment or {}, wrapper))
        return commands[-1]

    yield start
    for command in commands:
        for process in command.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        command.process.wait()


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
