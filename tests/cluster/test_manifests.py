"""What the manifests ask of KubeRay, done on a local Ray with its autoscaler and fake nodes.

These need kubectl on the PATH, to render the overlays.
"""

import collections
import contextlib
import json
import time

import openai
import pytest
import requests
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

from tests.clusters import jobs_cluster
from tests.helpers import read_metrics, sentences, wait_until
from tests.k8s.manifests import (
    cluster_of,
    container_of,
    generate,
    groups_of,
    kustomize,
    only,
    parse,
    serve_config,
)
from tests.serve.traffic import answer_of, save_variant, users
from tokenmill.machine import free_port

KEYS = {"api-key": "for-users", "admin-key": "for-operators"}


def localized(text, folder):
    """With folders of ours where pods have their mounts."""
    for mount in ("/shared", "/etc/tokenmill"):
        (folder / mount[1:]).mkdir(parents=True, exist_ok=True)
        text = text.replace(f" {mount}/", f" {folder}{mount}/")
    return parse(text)


class Operator:
    """Over the dashboard's API, as KubeRay is."""

    def __init__(self, cluster, agent_port):
        self._url, self.agent_port = cluster.url, agent_port
        self._headers = {"Authorization": f"Bearer {cluster.token}"}

    def call(self, method, path, body=None):
        reply = requests.request(method, self._url + path, json=body, headers=self._headers)
        assert reply.ok, reply.text
        return reply.json() if reply.content else None

    def _alive(self, what):
        time.sleep(0.5)
        found = self.call("GET", f"/api/v0/{what}?limit=1000")["data"]["result"]["result"]
        return [one for one in found if one["state"] == "ALIVE"]

    def _groups(self):
        return {n["node_id"]: n["labels"].get("group", "head") for n in self._alive("nodes")}

    def workers(self):
        """How many nodes each group has."""
        return collections.Counter(group for group in self._groups().values() if group != "head")

    def homes_of(self, actor):
        groups, actors = self._groups(), self._alive("actors")
        return [groups[a["node_id"]] for a in actors if actor in a["class_name"]]

    def submit(self, entrypoint):
        return "/api/jobs/" + self.call("POST", "/api/jobs/", {"entrypoint": entrypoint})["job_id"]

    def outcome(self, job):
        time.sleep(0.5)
        status = self.call("GET", job)["status"]
        return status not in ("PENDING", "RUNNING") and (status, self.call("GET", f"{job}/logs"))

    def deploy(self, config):
        """Returns the port that stands for the pods' `serve`."""
        config["http_options"] = {"host": "127.0.0.1", "port": free_port()}
        self.call("PUT", "/api/serve/applications/", config)

        def is_running():
            time.sleep(0.5)
            found = self.call("GET", "/api/serve/applications/")["applications"]["tokenmill"]
            assert found["status"] != "DEPLOY_FAILED", json.dumps(found)
            return found["status"] == "RUNNING"

        wait_until(is_running, 300)
        return config["http_options"]["port"]


@contextlib.contextmanager
def ray_for(found, folder):
    """Ray itself reads the worker groups, as it does in the head's pod."""
    spec = {"metadata": found["metadata"], "spec": cluster_of(found)}
    config, port, agent_port = (
        _derive_autoscaling_config_from_ray_cr(spec),
        free_port(),
        free_port(),
    )
    types = config["available_node_types"]
    head = types[FAKE_HEAD_NODE_TYPE] = types.pop(config["head_node_type"])
    for name, own in types.items():
        del own["resources"]["memory"]  # all share this machine's
        own["resources"]["object_store_memory"], own["labels"] = 100 << 20, {"group": name}
    config |= {"head_node_type": FAKE_HEAD_NODE_TYPE, "idle_timeout_minutes": 0.2}
    config["provider"] |= {
        "type": "external",  # Ray's wheel lacks the defaults that `fake_multinode` would read
        "module": f"{FakeMultiNodeProvider.__module__}.{FakeMultiNodeProvider.__name__}",
        "gcs_address": f"127.0.0.1:{port}",
        "head_node_id": FAKE_HEAD_NODE_ID,
        "launch_multiple": True,
    }
    (file := folder / "autoscaling.json").write_text(json.dumps(config))

    settings = only(parse(generate("--setup")), "ConfigMap", "tokenmill-environment")["data"]
    del settings["HOME"]  # the launcher gives the head one
    for variable in container_of(groups_of(found)["head"]).get("env", []):
        settings[variable["name"]] = KEYS[variable["valueFrom"]["secretKeyRef"]["key"]]
    settings |= {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "2",
        # A node fails if its agent takes 15 s to start, so the agent must not wait for a core.
        "RAY_worker_niceness": "15",
        "RAY_enable_worker_prestart": "0",
    }
    node = {
        "num_cpus": head["resources"]["CPU"],
        "gcs_server_port": port,
        "dashboard_agent_listen_port": agent_port,
        "autoscaling_config": str(file),
    }
    with jobs_cluster(folder, [node], settings) as cluster:
        yield Operator(cluster, agent_port)


def job_in(text, folder):
    objects = localized(text, folder)
    job = only(objects, "RayJob")
    recipe = only(objects, "ConfigMap", job["metadata"]["name"])["data"]["recipe.yaml"]
    (folder / "etc/tokenmill/recipe.yaml").write_text(recipe)
    (folder / "shared/text").mkdir()
    for number, text in enumerate(sentences(300)):
        (folder / f"shared/text/{number}.txt").write_text(text)
    return job


def client_at(port, key=KEYS["api-key"]):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)


@pytest.mark.parametrize("origin", ["overlay", "command"])
def test_the_entrypoint_trains_on_nodes_that_come_and_go(tmp_path, origin):
    if origin == "overlay":
        job = job_in(kustomize("overlays/cpu"), tmp_path)
        job["spec"]["entrypoint"] += " train.steps=5"
    else:
        settings = "data.inputs=text", "train.steps=5", "train.workers=2"
        job = job_in(generate("tiny", *settings, "--device=cpu"), tmp_path)
    least = groups_of(job)["cpu"]["minReplicas"]
    with ray_for(job, tmp_path) as ray:
        wait_until(lambda: ray.workers()["cpu"] == least)
        submitted = ray.submit(job["spec"]["entrypoint"])
        wait_until(lambda: ray.workers()["cpu"] or ray.outcome(submitted))
        status, logs = wait_until(lambda: ray.outcome(submitted), 400)
        assert status == "SUCCEEDED", logs
        (run,) = (tmp_path / "shared/runs").iterdir()
        assert [row["step"] for row in read_metrics(run)] == [1, 2, 3, 4, 5]
        wait_until(lambda: ray.workers().total() == least)


def test_the_gpu_job_calls_up_gpu_nodes_from_zero_and_then_spot_ones(tmp_path):
    """Its workers get their logical GPUs. They could not train on them, so it is stopped."""
    job = job_in(kustomize("overlays/gpu"), tmp_path)
    groups_of(job)["gpu"]["maxReplicas"] = 1
    with ray_for(job, tmp_path) as ray:
        assert not ray.workers()
        submitted = ray.submit(job["spec"]["entrypoint"] + " train.workers=2")
        wait_until(lambda: sorted(ray.homes_of("RayTrainWorker")) == ["gpu", "gpu-spot"], 300)
        ray.call("POST", f"{submitted}/stop")
        # Stopped before its first step, Ray Train leaves a request for them that lasts 180 s.
        wait_until(lambda: not ray.workers(), 300)


def test_the_serve_config_answers_behind_its_key_and_its_probes_pass(tmp_path):
    service = only(localized(kustomize("overlays/cpu"), tmp_path), "RayService")
    with ray_for(service, tmp_path) as ray:
        port = ray.deploy(serve_config(service))
        question = [{"role": "user", "content": "What is the capital of France?"}]
        ask = {"model": "any", "messages": question, "temperature": 0, "max_tokens": 12}
        assert "Paris" in client_at(port).chat.completions.create(**ask).choices[0].message.content
        with pytest.raises(openai.AuthenticationError):
            client_at(port, "another").chat.completions.create(**ask)
        assert (ray.homes_of("ApiFront"), ray.homes_of("EngineReplica")) == (["front"], ["cpu"])

        container, ports = container_of(groups_of(service)["cpu"]), {"serve": port}
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            target = container[probe]["httpGet"]  # a kubelet has no token
            own = ports.get(target["port"], ray.agent_port)
            assert requests.get(f"http://127.0.0.1:{own}{target['path']}").status_code == 200


def test_requests_call_up_gpu_nodes_and_quiet_removes_them(tmp_path, tokenizer):
    model = save_variant(tmp_path / "shared/model", tokenizer, 0)
    text = generate("/shared/model", "--like", model, "--replicas=0:2")
    service = only(localized(text, tmp_path), "RayService")
    config = serve_config(service)
    (application,) = config["applications"]
    # Each replica holds a logical GPU, and computes on a core.
    application["args"]["engine"] |= {"device": "cpu", "threads": 1}
    holding = {"num_gpus": 1, "num_cpus": application["args"]["cpus"]}
    application["deployments"] = [{"name": "EngineReplica", "ray_actor_options": holding}]
    application["args"]["scaling"] |= {"target_requests": 1, "down_after": 3}
    with ray_for(service, tmp_path) as ray:
        port = ray.deploy(config)
        wait_until(lambda: ray.workers() == {"front": 1})
        with users(client_at(port), 3) as answers:
            wait_until(lambda: ray.homes_of("EngineReplica") == ["gpu", "gpu"], 300)
            before = len(answers)
            wait_until(lambda: len(answers) > before + 9)
        assert set(answers) == {answer_of(model)}
        wait_until(lambda: ray.workers() == {"front": 1}, 300)
