"""The whole path in one go, on text that every Python installation has: its standard library."""

import glob
import http.client
import json
import shlex
import sysconfig
from collections.abc import Iterator, Sequence

from tokenmill.errors import JobFailed
from tokenmill.machine import free_port
from tokenmill_jobs.config_files import load_config
from tokenmill_jobs.endpoint import Endpoint
from tokenmill_jobs.launcher import Launcher
from tokenmill_jobs.recipe import run_recipe
from tokenmill_jobs.serve_job import running_service

_PROMPT = "class Queue:\n    def __init__(self"
_NEXT_STEPS = """
That model trained for a minute or two. To go on:

  {tokenmill} serve {run}
  {tokenmill} generate {run} "def main("
  {tokenmill} run tiny data.inputs=YOUR_TEXT_FOLDER run.dir=runs/mine --serve
"""


def run_demo(command: str, overrides: Sequence[str]) -> None:
    modules = f"{glob.escape(sysconfig.get_path('stdlib'))}/*.py"
    config = load_config("demo", [f"data.inputs={modules}", *overrides])
    with Launcher() as launcher:
        run_recipe(launcher, config)
        endpoint = Endpoint(port=free_port())
        with running_service(launcher, config.run.dir, endpoint):
            print(f"\n{_PROMPT}", end="")
            for text in _stream(endpoint):
                print(text, end="", flush=True)
    print("\n" + _NEXT_STEPS.format(tokenmill=command, run=shlex.quote(config.run.dir)))


def _stream(endpoint: Endpoint) -> Iterator[str]:
    body = {"prompt": _PROMPT, "max_tokens": 100, "temperature": 0.7, "seed": 0, "stream": True}
    connection = http.client.HTTPConnection(endpoint.host, endpoint.port, timeout=60)
    connection.request("POST", "/v1/completions", json.dumps(body))
    with connection.getresponse() as response:
        if response.status != 200:
            raise JobFailed(f"the service answered {response.status}: {response.read().decode()}")
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]
