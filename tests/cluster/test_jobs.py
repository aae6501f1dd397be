"""`--cluster` and `tokenmill jobs`, against two real Ray nodes with token auth."""

import json
import signal
import socket
from pathlib import Path

import openai
import pytest

from tests.clusters import jobs_cluster
from tests.commands import Command
from tests.helpers import read_metrics, sentences, wait_until, write_jsonl
from tokenmill.checkpoint.manifest import newest_checkpoint
from tokenmill.machine import free_port
from tokenmill.storage import Location
from tokenmill_jobs.cluster.api import ClusterApi
from tokenmill_jobs.cluster.order import VARIABLE, Order

SMALL = [
    *("tokenizer.vocab_size=340", "model.size=1", "train.workers=2", "train.compile=false"),
    *(
        "train.sequence_length=64",
        "train.batch_size=8",
        "train.decay_share=0",
        "run.wandb=disabled",
    ),
]
SECRET = "an-api-key-that-must-stay-here"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with jobs_cluster(tmp_path_factory.mktemp("cluster"), [{"num_cpus": 1}] * 2) as cluster:
        yield cluster


@pytest.fixture
def on_cluster(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
    commands = []

    def start(*arguments, **environment):
        commands.append(Command([*arguments, "--cluster", cluster.url], tmp_path, environment, ()))
        return commands[-1]

    yield start
    for command in commands:
        command.process.kill()
        command.process.wait()


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in sentences(900)])


def result(command):
    return json.loads(command.finish().stdout)


def test_a_recipe_is_followed_stopped_resumed_scored_and_served(
    on_cluster, cluster, corpus, tmp_path
):
    run = tmp_path / "run"
    recipe = ["run", "tiny", f"data.inputs={corpus}", f"run.dir={run}", *SMALL]
    endless = [*recipe, "train.steps=1000000", "train.checkpoint_every=1000000"]
    name = result(on_cluster(*endless, "--detach", "--json"))["job"]
    follower = on_cluster("jobs", "logs", name, "--follow")
    follower.wait_for(lambda: "tokens/s" in follower.stdout)
    assert f"{name} is writing to" in on_cluster(*endless).finish(2).stderr
    wait_until(lambda: (run / "metrics.jsonl").read_text().count("\n") > 60)
    assert result(on_cluster("jobs", "stop", name, "--json"))["status"] == "STOPPED"
    assert "Stopped. The same command resumes" in follower.finish().stdout
    step = newest_checkpoint(Location.of(run))[1].step
    assert step == len(read_metrics(run))

    resumed = on_cluster(*recipe, f"train.steps={step + 5}", "--json")
    assert result(resumed)["checkpoint"].endswith(f"{step + 5:08d}")
    assert f"is at step {step}" in resumed.stderr and "2 workers" in resumed.stderr
    assert [row["step"] for row in read_metrics(run)] == list(range(1, step + 6))

    scoring = on_cluster("eval", run, corpus, "--limit", 9, "--json", "--api-key", SECRET)
    assert result(scoring)["tasks"]["text"]["bits_per_byte"] < 2
    assert Path(result(scoring)["results"]).is_relative_to(scoring.cwd)

    port = free_port()
    server = on_cluster("serve", run, "--port", port, "--api-key", SECRET, "--detach").finish()
    assert "Serving at" in server.stderr
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=SECRET) as client:
        reply = client.completions.create(model="run", prompt="At 3 the otter", temperature=0)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
    assert reply.choices[0].text.startswith(" swims")
    older = run / "checkpoints" / f"step-{step:08d}"
    promotion = Command(["promote", older, "--url", f"http://127.0.0.1:{port}"], tmp_path, {}, ())
    assert older.name in promotion.finish().stdout

    listed = result(on_cluster("jobs", "list", "--json"))["jobs"]
    assert [job["status"] for job in listed] == ["STOPPED", "SUCCEEDED", "SUCCEEDED", "RUNNING"]
    api = ClusterApi(cluster.url)
    orders = [Order.unpack(job["runtime_env"]["env_vars"][VARIABLE]) for job in api.jobs()]
    stored = repr([orders, api.jobs(), api.serving(), [api.logs(job["job"]) for job in listed[:3]]])
    assert SECRET not in stored and cluster.token not in stored
    on_cluster("jobs", "stop", "tokenmill").finish()
    wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)))


def test_shards_are_built_there_and_an_interrupt_leaves_a_job_running(
    on_cluster, corpus, shards, tmp_path
):
    build = on_cluster(
        "data", "build", corpus, "--tokenizer", shards / "tokenizer", "--out", "d", "--json"
    )
    assert result(build)["documents"] == 900
    settings = [
        f"data.path={build.cwd / 'd'}",
        f"run.dir={tmp_path / 'run'}",
        "train.steps=1000000",
    ]
    training = on_cluster("train", "tiny", *settings, *SMALL)
    training.wait_for(lambda: "Submitted" in training.stderr)
    name = training.finish(130, send=signal.SIGINT).stderr.split("jobs stop ")[1].split()[0]
    assert result(on_cluster("jobs", "status", name, "--json"))["status"] in ("PENDING", "RUNNING")
    on_cluster("jobs", "stop", name).finish()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.workers=3", "there is room for 2"),
        ("train.device=cuda", "there is no GPU"),
        ("data.path=/no/such/mount", "on the cluster, /no/such/mount holds no finished shards"),
    ],
)
def test_what_cannot_run_there_is_never_submitted(on_cluster, cluster, shards, setting, message):
    before = ClusterApi(cluster.url).jobs()
    refused = on_cluster("train", "tiny", f"data.path={shards}", "run.dir=run", setting).finish(2)
    assert message in refused.stderr
    assert ClusterApi(cluster.url).jobs() == before


def test_a_wrong_token_and_a_wrong_name(on_cluster):
    assert "refused the token" in on_cluster("jobs", "list", RAY_AUTH_TOKEN="x").finish(2).stderr
    assert "set RAY_AUTH_TOKEN" in on_cluster("jobs", "list", RAY_AUTH_TOKEN="").finish(2).stderr
    assert "no such job" in on_cluster("jobs", "logs", "../none").finish(2).stderr
