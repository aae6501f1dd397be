import os
import sys

import boto3
import pytest
import torch
from hypothesis import HealthCheck, settings
from moto.server import ThreadedMotoServer

from tests.helpers import build, sentences, small_tokenizer, write_jsonl
from tests.workers import Workers
from tokenmill.machine import free_port
from tokenmill.storage import Location
from tokenmill_jobs.cli import main

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (Ray's tests are the slowest: let them lead)
torch.set_num_threads(1)  # two tests run at once, and torch's threads spin while they wait

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tokenizer():
    return small_tokenizer()


@pytest.fixture(scope="session")
def shards(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("corpus")
    corpus = write_jsonl(folder / "rows.jsonl", [{"text": text} for text in sentences(150, seed=1)])
    build([corpus], tokenizer, folder / "shards")
    return folder / "shards"


@pytest.fixture
def bucket(monkeypatch):
    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    boto3.Session().client("s3").create_bucket(Bucket=f"lab-{port}")
    yield Location.of(f"s3://lab-{port}")
    server.stop()


@pytest.fixture
def tokenmill(monkeypatch, capsys, tmp_path):
    """In this process, for whatever needs no Ray. Returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tokenmill_jobs.console.show_logs", lambda: None)
    monkeypatch.setattr(
        "tokenmill_jobs.launcher.Launcher.start", lambda _: pytest.fail("Ray started")
    )

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tokenmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def _workers(world, tmp_path_factory):
    workers = Workers(world, tmp_path_factory.mktemp("group") / "store")
    yield workers
    workers.close()


@pytest.fixture(scope="session")
def one(tmp_path_factory):
    yield from _workers(1, tmp_path_factory)


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    yield from _workers(2, tmp_path_factory)
