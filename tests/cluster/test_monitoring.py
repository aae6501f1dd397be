"""A real Prometheus, set up from k8s/monitoring, scrapes live runs and a live server."""

import contextlib
import json
import re
import signal
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
import yaml

from tests.clusters import jobs_cluster
from tests.commands import Command
from tests.helpers import build, wait_until, write_jsonl
from tests.platform.training.tuning import pairs
from tokenmill.machine import free_port
from tokenmill_jobs.launcher import PRIVATE_ENVIRONMENT

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "k8s/monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule["expr"] for group in RULES["groups"] for rule in group["rules"]}
DASHBOARDS = [json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))]
GRAFANA_VARIABLES = {
    "$namespace": "lab",
    "$run": ".+",
    "$service": "my-chat",
    "$__rate_interval": "1m",
}


def check_rules(folder, rules):
    (folder / "rules.yaml").write_text(rules)
    (folder / "test.yaml").write_text((FOLDER / "alerts.test.yaml").read_text())
    command = ["promtool", "test", "rules", "test.yaml"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_rules_pass_their_tests(tmp_path):
    outcome = check_rules(tmp_path, json.dumps(RULES))
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


def test_the_rules_tests_catch_an_alert_on_a_run_that_has_ended(tmp_path):
    careless = json.dumps(RULES).replace(" and ray_tokenmill_train_step", "")
    assert "stuck, then stopped" in check_rules(tmp_path, careless).stderr


def test_every_alert_is_tested_and_has_a_remedy():
    tests = yaml.safe_load((FOLDER / "alerts.test.yaml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == ALERTS.keys()
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^\| `(Tokenmill\w+)`", manual, re.MULTILINE)) == ALERTS.keys()


def scrape_config(monitor, ports, secrets):
    """What the operator makes of a PodMonitor, with a fixed pod in place of its discovery."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    secret = endpoint["authorization"]["credentials"]
    labels = {"namespace": "lab", "__meta_kubernetes_pod_label_ray_io_cluster": "my-chat-x7k2q"}
    names = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
    return {
        "job_name": f"lab/{monitor['metadata']['name']}",
        "scrape_interval": endpoint["interval"],
        "authorization": {"credentials": secrets[secret["name"], secret["key"]]},
        "static_configs": [{"targets": [f"127.0.0.1:{ports[endpoint['port']]}"], "labels": labels}],
        "relabel_configs": [
            {names.get(key, key): value for key, value in relabeling.items()}
            for relabeling in endpoint.get("relabelings", ())
        ],
    }


@pytest.fixture
def lab(tmp_path):
    ports, commands = {"metrics": free_port(), "serve": free_port(), "web": free_port()}, []
    head = {"num_cpus": 4, "metrics_export_port": ports["metrics"]}
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(jobs_cluster(tmp_path, [head]))
        secrets = {
            ("tokenmill-ray-token", "auth_token"): cluster.token,
            ("tokenmill-keys", "api-key"): "k",
        }
        monitors = yaml.safe_load_all((FOLDER / "pod-monitors.yaml").read_text())
        config = {
            "global": {"evaluation_interval": "5s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [scrape_config(monitor, ports, secrets) for monitor in monitors],
        }
        (tmp_path / "rules.yaml").write_text(json.dumps(RULES))
        (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
        options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=tsdb", "--log.level=error"]
        listen = f"--web.listen-address=127.0.0.1:{ports['web']}"
        prometheus = stack.enter_context(
            subprocess.Popen(["prometheus", *options, listen], cwd=tmp_path)
        )
        stack.callback(prometheus.terminate)
        began = time.time()

        def ask(route, **parameters):
            time.sleep(0.2)  # it is polled
            url = f"http://127.0.0.1:{ports['web']}/api/v1/{route}"
            with urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(parameters)}") as reply:
                return json.load(reply)["data"]

        def tokenmill(*arguments):
            joined = {"RAY_ADDRESS": cluster.address, "RAY_AUTH_TOKEN": cluster.token}
            commands.append(Command(arguments, tmp_path, PRIVATE_ENVIRONMENT | joined, ()))
            return commands[-1]

        yield SimpleNamespace(
            ask=ask,
            now=lambda query: ask("query", query=query)["result"],
            ever=lambda q: ask("query_range", query=q, start=began, end=time.time(), step=2)[
                "result"
            ],
            tokenmill=tokenmill,
            port=ports["serve"],
        )
        for process in (process for command in commands for process in command.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def stall_and_stop(lab, job, run):
    # The alert's own query, over a range that a test can wait for.
    stalled = ALERTS["TokenmillRunStalled"].replace("[5m]", "[50s]")
    job.wait_for(lambda: lab.now("changes(ray_tokenmill_train_step[50s]) > 1"))
    assert not lab.now(stalled)
    ours = psutil.Process().children(recursive=True)
    (worker,) = [p for p in ours if "RayTrainWorker" in " ".join(p.cmdline())]
    worker.suspend()
    try:
        (alert,) = job.wait_for(lambda: lab.now(stalled))
    finally:
        worker.resume()
    assert alert["metric"] == {"namespace": "lab", "run": str(run)}
    job.finish(130, send=signal.SIGTERM)


def serve_some_requests(lab, model):
    server = lab.tokenmill("serve", model, "--port", lab.port, "--api-key", "k")
    with server.client(lab.port, "k") as client:

        def is_measured():
            client.completions.create(model="run", prompt="At 3 the", max_tokens=8, temperature=0)
            with pytest.raises(openai.BadRequestError):
                client.completions.create(model="run", prompt="At 3 the", max_tokens=-1)
            return lab.now('rate(tokenmill_errors_total{status="400"}[1m]) > 0')

        server.wait_for(is_measured)
    server.finish(send=signal.SIGTERM)


@pytest.mark.timeout(1200)
def test_every_query_finds_what_runs_and_a_server_export(lab, shards, tokenizer, tmp_path):
    run, small = (
        tmp_path / "run",
        ["train.compile=false", "train.batch_size=4", "run.wandb=disabled"],
    )
    job = lab.tokenmill(
        *("train", "tiny-moe", "model.size=1", f"data.path={shards}", f"run.dir={run}", *small),
        *("train.steps=1000000", "train.sequence_length=128", "train.validate_every=10"),
    )
    job.wait_for((run / "metrics.jsonl").exists)
    stall_and_stop(lab, job, run)
    serve_some_requests(lab, run)

    # Two short runs, whose last figures must outlive them. One finishes and one diverges.
    questions = [{"question": f"Where is the otter at {n}?", "answer": "river"} for n in range(24)]
    prompts = write_jsonl(tmp_path / "prompts.jsonl", questions)
    lab.tokenmill(
        *("run", "grpo", f"model.init={run}", f"data.inputs={prompts}", *small),
        *(f"run.dir={tmp_path / 'grpo'}", "train.steps=3", "train.reply_tokens=4"),
    ).finish()
    build([write_jsonl(tmp_path / "pairs.jsonl", pairs(60))], tokenizer, tmp_path / "pairs")
    diverged = lab.tokenmill(
        *("train", "dpo", f"model.init={run}", f"data.path={tmp_path / 'pairs'}", *small),
        *(f"run.dir={tmp_path / 'dpo'}", "train.steps=50", "train.learning_rate=1e30"),
    ).finish(status=2)
    assert "skipped steps in a row" in diverged.stderr
    (alert,) = wait_until(lambda: lab.now('ALERTS{alertstate="firing"}'))
    assert alert["metric"]["alertname"] == "TokenmillRunSkippingSteps"
    assert alert["metric"]["run"] == str(tmp_path / "dpo")
    # Stopped, finished or failed, a run leaves nothing that could count as stalled.
    wait_until(lambda: not lab.now("ray_tokenmill_train_step"))
    assert not lab.now(ALERTS["TokenmillRunStalled"])

    def filled(query):
        return re.sub(r"\$\w+", lambda variable: GRAFANA_VARIABLES[variable[0]], query)

    for dashboard in DASHBOARDS:
        for variable in dashboard["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            assert lab.ask(f"label/{label}/values", **{"match[]": filled(series)}), variable
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            found = lab.ever(filled(target["expr"]))
            assert found, target
            assert (
                set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0]["metric"].keys()
            )
    for name, query in ALERTS.items():
        lab.now(query)
        selectors = re.findall(r"\b(?:(?:ray_)?tokenmill_\w+|up)(?:{.*?})?", query)
        assert selectors, name
        # The server made no errors of its own, so the client's stand in.
        assert all(lab.ever(selector.replace("5..", "4..")) for selector in selectors), name
