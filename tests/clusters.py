"""Real Ray clusters on loopback, with token auth."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tokenmill.machine import free_port
from tokenmill_jobs.launcher import PRIVATE_ENVIRONMENT, TUNING

# Each line on stdin is one order about the last node.
_SCRIPT = """
import json, sys
from tokenmill_jobs.launcher import make_ray_private
nodes = json.loads(sys.argv[1])
make_ray_private(jobs_api=nodes[0]["include_dashboard"])
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as PREEMPTION

cluster = Cluster()
add = lambda options: cluster.add_node(object_store_memory=100 << 20, **options)
*_, node = map(add, nodes)
print("address", cluster.address, flush=True)
for order in map(str.strip, sys.stdin):
    if order == "notice":
        GcsClient(cluster.address).drain_node(node.node_id, PREEMPTION, "test", 0)
    elif order == "remove":
        cluster.remove_node(node, allow_graceful=False)
    else:
        node = add(nodes[-1])
cluster.shutdown()
"""


@contextlib.contextmanager
def _started(folder, nodes, environment):
    command = [sys.executable, "-c", _SCRIPT, json.dumps(nodes)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=os.environ | environment, cwd=folder, **pipes) as process:
        address = next(line for line in process.stdout if line.startswith("address")).split()[1]
        yield address, process.stdin


@contextlib.contextmanager
def two_nodes(folder):
    """Of one core each. Yields the environment that joins them, and a stream for orders."""
    environment = PRIVATE_ENVIRONMENT | {
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        # So that Ray notices a dead node in seconds.
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_failure_threshold": "3",
    }
    nodes = [{"num_cpus": 1, "include_dashboard": False}] * 2
    with _started(folder, nodes, environment) as (address, orders):
        yield environment | {"RAY_ADDRESS": address}, orders


@contextlib.contextmanager
def jobs_cluster(folder, nodes, environment=()):
    """`nodes` are each one's options, the head's first. Yields its `url`, `token` and `address`."""
    port, token = free_port(), secrets.token_hex(16)
    head = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    nodes = [{"dashboard_agent_listen_port": 0} | node for node in [head | nodes[0], *nodes[1:]]]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    own = PRIVATE_ENVIRONMENT | TUNING | {"RAY_AUTH_TOKEN": token, "PATH": path} | dict(environment)
    # A job joins the cluster that was last started in its temporary folder.
    with (
        tempfile.TemporaryDirectory() as scratch,
        _started(folder, nodes, {"RAY_TMPDIR": scratch} | own) as (address, _),
    ):
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", token=token, address=address)
