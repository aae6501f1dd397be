import math
import re
import signal
import socket
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from tests.commands import Command
from tests.helpers import read_metrics, write_jsonl
from tests.jobs.run_folders import app_for, losses, save_config, save_score, start_run
from tokenmill.checkpoint.manifest import StagesManifest
from tokenmill.errors import UserError
from tokenmill.machine import free_port
from tokenmill.storage import Location
from tokenmill_jobs.commands.dashboard import dashboard
from tokenmill_jobs.dashboard import history, runs
from tokenmill_jobs.dashboard.series import MOST_POINTS, Series

RELEASED = Path(__file__).parents[1] / "platform/training/released/format-1"


@pytest.fixture(autouse=True)
def eager_listings(monkeypatch):
    monkeypatch.setattr(runs, "_LOCAL_LISTING_SECONDS", 0)
    monkeypatch.setattr(runs, "_REMOTE_LISTING_SECONDS", 0)


class Page:
    """Asks what the page asks."""

    def __init__(self, *folders, **options):
        self.client = TestClient(app_for(*folders, **options), base_url="http://localhost:8050")

    def get(self, route, **query):
        return self.client.get(f"/api/{route}", params=query).raise_for_status().json()

    def names(self):
        return [status["name"] for status in self.get("runs")]

    def status(self, run):
        return next(status for status in self.get("runs", shown=run) if status["name"] == run)

    def curves(self, run, **query):
        self.status(run)
        return self.get("curves", run=run, **query)


def test_a_trained_run_shows_every_number_and_its_config():
    page, rows = Page(RELEASED), read_metrics(RELEASED / "run")
    assert page.names() == ["run"]
    assert page.curves("run") == {
        key: {"steps": list(range(1, 21)), "values": [row[key] for row in rows]}
        for key in rows[0].keys() - {"step"}
    }
    status = page.status("run")
    assert (status["step"], status["steps"], status["loss"]) == (20, 24, rows[-1]["loss"])
    assert page.get("details", run="run")["config"]["model.experts"] == 4


def test_rare_nested_and_missing_values(tmp_path):
    rows = [
        {"step": 1, "loss": 2, "epochs": {"books": 0.5}, "kl": math.nan},
        {"step": 2, "loss": math.inf, "skipped": "not finite", "expert_load": [[math.nan] * 2]},
        {"step": 3, "loss": 1.5, "validation_reward": -1.0, "samples": []},
        {"step": 4, "loss": math.nan, "skipped": "not finite"},
    ]
    start_run(tmp_path / "a", rows)
    assert Page(tmp_path).curves("a") == {
        "loss": {"steps": [1, 3], "values": [2, 1.5]},
        "epochs.books": {"steps": [1], "values": [0.5]},
        "validation_reward": {"steps": [3], "values": [-1]},
        "skipped_steps": {"steps": [2, 4], "values": [1, 2]},
    }


def test_a_run_is_followed_from_before_its_start_through_a_half_written_line(tmp_path):
    page = Page(tmp_path)
    assert page.names() == []
    metrics = start_run(tmp_path / "a")
    assert page.curves("a") == {}
    assert page.get("details", run="a")["config"] is None
    metrics.append({"step": 1, "loss": 3.0})
    with (tmp_path / "a/metrics.jsonl").open("a", buffering=1) as file:
        print('{"step": 2, "lo', end="", file=file, flush=True)
        assert page.curves("a")["loss"]["values"] == [3]
        before = page.status("a")["curves_version"]
        assert page.status("a")["curves_version"] == before
        print('ss": 2.5}', file=file)
    assert page.curves("a")["loss"]["values"] == [3, 2.5]
    assert page.status("a")["curves_version"] != before
    assert page.status("a")["bad_lines"] == 0


@pytest.mark.parametrize("last", [7, 10, 14])
def test_a_resumed_run_replaces_the_rows_past_its_checkpoint(tmp_path, last):
    start_run(tmp_path / "a", [*losses(1, 9), {"step": 10, "loss": 1.0, "samples": ["lost"]}])
    page = Page(tmp_path)
    assert page.status("a")["step"] == 10
    start_run(tmp_path / "a", losses(6, last, loss=2.0), resumed_step=5)
    assert page.client.get("/api/row?run=a&key=samples&step=10").status_code == 404
    assert page.curves("a")["loss"]["values"] == [1] * 5 + [2] * (last - 5)
    assert page.get("details", run="a")["steps_with"]["samples"] == []


def test_a_long_file_is_read_in_parts_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(runs, "_READING_SECONDS", 0)
    parsed, parse = [], history.arrow_json.read_json
    monkeypatch.setattr(
        history.arrow_json, "read_json", lambda text: parsed.append(text.size()) or parse(text)
    )
    metrics = start_run(tmp_path / "a", losses(1, 100))
    page = Page(tmp_path)
    assert (page.names(), parsed) == (["a"], [])
    shares = [page.status("a")["share_read"] for _ in range(3)]
    assert 0 < shares[0] < shares[1] < shares[2] == 1
    metrics.append({"step": 101, "loss": 1.0, "samples": ["é\n"]})
    assert page.curves("a")["loss"]["steps"] == list(range(1, 102))
    assert sum(parsed) == (tmp_path / "a/metrics.jsonl").stat().st_size
    assert page.get("row", run="a", key="samples", step=101)["samples"] == ["é\n"]


def test_bad_lines_are_counted_and_the_rest_is_shown(tmp_path):
    file = write_jsonl(tmp_path / "metrics.jsonl", losses(1, 3))
    bad = b'\0\0\xff\n\n[1]\n{"loss": 9}\n{"step": 2, "loss": 9}\n{"step": 1e30, "loss": 9}\n'
    rest = b'{"step": 4, "loss": "text"}\n{"step": 5, "loss": 2, "samples": ["x"]}\n'
    file.write_bytes(file.read_bytes() + bad + rest)
    page, name = Page(tmp_path), tmp_path.name
    assert page.curves(name) == {"loss": {"steps": [1, 2, 3, 5], "values": [1, 1, 1, 2]}}
    assert page.status(name)["bad_lines"] == 6
    assert page.get("row", run=name, key="samples", step=5)["samples"] == ["x"]


def test_a_million_steps_are_thinned_with_their_spikes_and_zoom_to_single_steps():
    steps, series = np.arange(1, 1_000_001), Series()
    values = np.ones(len(steps))
    values[[123_455, 777_776]] = 50, -3
    for part in np.array_split(np.arange(len(steps)), 7):
        series.extend(steps[part], values[part])
    curve = series.curve(0, history.LAST_STEP)
    assert MOST_POINTS / 2 <= len(curve["steps"]) <= MOST_POINTS
    assert (max(curve["high"]), min(curve["low"]), curve["values"][-1]) == (50, -3, 1)
    assert abs(curve["steps"][np.argmax(curve["high"])] - 123_456) < 1000
    assert series.curve(123_455, 123_457) == {
        "steps": [123_454, 123_455, 123_456, 123_457, 123_458],
        "values": [1, 1, 50, 1, 1],
    }


def test_new_scores_and_configs_appear_and_a_damaged_one_is_passed_over(tmp_path):
    start_run(run := tmp_path / "a", losses(1, 20))
    save_score(run, 10, "quiz", 0.25)
    save_config(run, 10, train={"steps": 20})
    page = Page(run)
    before = page.status("a")["details_version"]
    save_score(run, 10, "exam", 0.5)
    save_score(run, 20, "quiz", 0.75)
    save_score(run, 15, "quiz", 0.5)
    (run / "evals/step-00000015/tokenmill.json").write_text("{")
    save_config(run, 20, train={"steps": 40})
    status = page.status("a")
    assert (status["steps"], status["details_version"] != before) == (40, True)
    assert [tuple(score.values()) for score in page.get("details", run="a")["scores"]] == [
        (10, "quiz", "accuracy", 0.25, [0.125, 0.375]),
        (10, "exam", "accuracy", 0.5, [0.375, 0.625]),
        (20, "quiz", "accuracy", 0.75, [0.625, 0.875]),
    ]


def test_runs_are_found_in_folders_and_stages_and_named_apart(tmp_path):
    for name in ("x/a", "x/a/stages/sft-1", "x/sweep/b", "x/.hidden", "y/a"):
        start_run(tmp_path / name)
    StagesManifest(base="", runs=["sft-1"]).write(Location.of(tmp_path / "x/a/stages"))
    (tmp_path / "x/damaged").mkdir()
    (tmp_path / "x/damaged/tokenmill.json").write_text("{")
    x, y = tmp_path / "x", tmp_path / "y"
    assert Page(x).names() == ["a", "a/stages/sft-1", "sweep/b"]
    assert Page(x / "a", x / "a").names() == ["a", "a/stages/sft-1"]
    assert Page(x / "a", y / "a").names() == ["x/a", "x/a/stages/sft-1", "y/a"]
    assert Page(y, y / "a").names() == ["y/a"]


def test_a_run_on_an_object_store_is_followed(bucket):
    metrics = start_run(run := bucket / "runs/a", losses(1, 2))
    save_config(run, 2, train={"steps": 9})
    save_score(run, 2, "quiz", 0.5)
    page = Page(bucket / "runs")
    assert page.status("a")["steps"] == 9
    metrics.append({"step": 3, "loss": 0.5, "samples": ["hello"]})
    metrics.upload()
    assert page.curves("a")["loss"]["values"] == [1, 1, 0.5]
    assert page.get("row", run="a", key="samples", step=3)["samples"] == ["hello"]
    assert page.get("details", run="a")["scores"][0]["value"] == 0.5


def test_only_our_own_names_and_files_are_served():
    client = Page(RELEASED, host_names=["Lab.example"]).client

    def answer(host):
        return client.get("/api/runs", headers={"host": host}).status_code

    for host in ("localhost", "127.0.0.1:9", "[::1]:8050", "lab.example:80"):
        assert answer(host) == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "", "["):
        assert answer(host) == 403
    for path in ("/%2e%2e/server.py", f"/api/curves?run={RELEASED}/run", "/docs"):
        assert client.get(path).status_code == 404
    index = client.get("/")
    assert "default-src 'self'" in index.headers["content-security-policy"]
    assets = set(re.findall(r'(?:src|href)="([^"]+)"', index.text)) - {"data:,"}
    assert {client.get(f"/{asset}").status_code for asset in assets} == {200}


def test_mistakes_name_their_remedy(tmp_path):
    with pytest.raises(UserError, match="missing is not a folder"):
        dashboard([str(tmp_path / "missing")])
    with pytest.raises(UserError, match="shards is not a run"):
        dashboard([str(RELEASED / "shards")])
    with pytest.raises(UserError, match=r"no login.*--allow-open"):
        dashboard([str(RELEASED)], host="0.0.0.0", port=free_port())
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="--port"):
        dashboard([str(RELEASED)], port=taken.getsockname()[1])


def test_the_command_serves_without_heavy_imports_until_it_is_stopped(tmp_path):
    arguments = ["dashboard", RELEASED, "--port", free_port()]
    command = Command(arguments, tmp_path, {"PYTHONPROFILEIMPORTTIME": "1"}, [])
    try:
        url = command.wait_for(lambda: re.search(r"is at (\S+)\n", command.stderr))[1]
        with urllib.request.urlopen(f"{url}/api/runs?shown=run") as answer:
            assert b'"step":20' in answer.read()
    finally:
        command.finish(send=signal.SIGTERM)
    imported = set(re.findall(r"\| +(\w+)$", command.stderr, re.MULTILINE))
    assert imported & {"pyarrow", "torch", "ray", "pandas"} == {"pyarrow"}
