"""A real Ray cluster on loopback, with token auth and the Jobs API."""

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

_SCRIPT = """
import json, sys
from tokenmill_jobs.launcher import make_ray_private
make_ray_private(jobs_api=True)
from ray.cluster_utils import Cluster

cluster = Cluster()
for node in json.loads(sys.argv[1]):
    cluster.add_node(object_store_memory=100 << 20, **node)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextlib.contextmanager
def jobs_cluster(folder, nodes, environment=()):
    """`nodes` are each one's options, the head's first. Yields its `url`, `token` and `address`."""
    port, token = free_port(), secrets.token_hex(16)
    head = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    nodes = [{"dashboard_agent_listen_port": 0} | node for node in [head | nodes[0], *nodes[1:]]]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    own = PRIVATE_ENVIRONMENT | TUNING | {"RAY_AUTH_TOKEN": token, "PATH": path} | dict(environment)
    command = [sys.executable, "-c", _SCRIPT, json.dumps(nodes)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # A job joins the cluster that was last started in its temporary folder.
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            command, env=os.environ | {"RAY_TMPDIR": scratch} | own, cwd=folder, **pipes
        ) as process,
    ):
        address = next(line for line in process.stdout if line.startswith("address")).split()[1]
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", token=token, address=address)
