"""A service on two Ray nodes, under load that rises, stops and returns."""

import json
import signal
import time

import openai
import psutil
import pytest

from tests.clusters import two_nodes
from tests.helpers import wait_until
from tests.serve.service import read_metrics
from tests.serve.traffic import answer_of, ask, save_variant, users
from tokenmill.machine import free_port
from tokenmill_jobs.admin_job import send_order


@pytest.fixture
def cluster(tmp_path):
    with two_nodes(tmp_path) as started:
        yield started


def test_replicas_and_weights_change_and_no_request_fails(tokenmill, cluster, tokenizer, tmp_path):
    (environment, _), port = cluster, free_port()
    folders = [save_variant(tmp_path / f"v{number}", tokenizer, number) for number in range(3)]
    scaling = ["--replicas=0:2", "--target-requests=1", "--scale-down-after=3"]
    server = tokenmill("serve", folders[0], "--port", port, *scaling, environment=environment)
    answers, url = list(map(answer_of, folders)), f"http://127.0.0.1:{port}"

    def replicas():
        time.sleep(0.3)
        return read_metrics(port)["replicas",]

    def change_weights(*numbers):
        for number in numbers:
            assert (
                send_order(url, None, "promote", model=folders[number])["version"]
                == answers[number][0]
            )
            assert ask(client) == answers[number]

    with server.client(port) as client:
        assert (ask(client), replicas()) == (answers[0], 1)
        with users(client, 5) as rising:
            change_weights(1, 2, 0, 1)  # while the second replica starts
            wait_until(lambda: replicas() == 2)
            change_weights(2, 0, 1)
        wait_until(lambda: replicas() == 0)
        with users(client, 1) as returning:
            wait_until(lambda: returning)
            assert replicas() == 1
            change_weights(2, 0)
            assert (
                json.loads(tokenmill("rollback", "--url", url, "--json").finish().stdout)["source"]
                == folders[2]
            )
        assert set(rising + returning) == set(answers)

        with users(client, 3) as results:
            wait_until(lambda: results)
            victims = [
                p for p in cluster_processes(tmp_path) if "EngineReplica" in " ".join(p.cmdline())
            ]
            for victim in victims:
                victim.kill()
            psutil.wait_procs(victims, 10)
            before = len(results)
            wait_until(lambda: len(results) > before + 9)
    failures = [result for result in results if result != answers[2]]
    assert victims
    assert len(failures) <= 3
    for streamed, error in failures:
        assert (streamed, type(error), error.message) == (
            True,
            openai.APIError,
            "the engine failed while answering",
        )
    server.finish(send=signal.SIGTERM)


def cluster_processes(folder):
    """Those that this test's cluster started."""
    (head,) = (
        p for p in psutil.Process().children() if p.status() != "zombie" and p.cwd() == str(folder)
    )
    return [p for p in head.children(recursive=True) if p.status() != "zombie"]
