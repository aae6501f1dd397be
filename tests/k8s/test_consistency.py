"""What an API server accepts, and the operator, Ray or the service would not."""

import json
import re
from importlib.metadata import version

import pytest
import yaml
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from tests.k8s.manifests import (
    K8S,
    cluster_of,
    container_of,
    groups_of,
    only,
    pods_of,
    serve_config,
)
from tokenmill_jobs.launcher import TUNING
from tokenmill_serve.arguments import IMPORT_PATH, ServiceArguments
from tokenmill_serve.deployments import _SHARED as DEPLOYMENT


def check_cluster(found):
    cluster = cluster_of(found)
    assert cluster["rayVersion"] == version("ray"), "version"
    assert cluster["authOptions"]["mode"] == "token", "token"
    assert len(groups_of(found)) == 1 + len(cluster["workerGroupSpecs"]), "names"
    assert all(g["minReplicas"] <= g["maxReplicas"] for g in cluster["workerGroupSpecs"]), "range"


def check_service(found):
    config, groups = serve_config(found), groups_of(found)
    (application,) = config["applications"]
    ServeDeploySchema.model_validate(config)
    # Ray ignores the keys that it does not know.
    assert config.keys() <= ServeDeploySchema.model_fields.keys(), "keys"
    assert application.keys() <= ServeApplicationSchema.model_fields.keys(), "keys"
    assert application["import_path"] == IMPORT_PATH
    given = ServiceArguments(**application["args"])
    assert given.front_resources.keys() <= groups["front"]["resources"].keys(), "front"
    needs = {"cpu": given.cpus}
    if given.engine.device == "cuda":
        needs["nvidia.com/gpu"] = given.engine.tensor_parallel
    room = 0
    for group in (group for name, group in groups.items() if name not in ("head", "front")):
        limits = container_of(group)["resources"]["limits"]
        room += group["maxReplicas"] * min(int(limits.get(k, 0)) // n for k, n in needs.items())
    assert room >= given.scaling.most, "room"


def of_kinds(objects, *kinds):
    return [found for own in objects.values() for found in own if found["kind"] in kinds]


def test_clusters_and_serve_configs_make_sense(objects):
    for found in of_kinds(objects, "RayCluster", "RayJob", "RayService"):
        check_cluster(found)
    for found in of_kinds(objects, "RayService"):
        check_service(found)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        (version("ray"), "2.0.0", "version"),
        ("mode: token", "mode: disabled", "token"),
        ("groupName: gpu-spot", "groupName: gpu", "names"),
        ("minReplicas: 1", "minReplicas: 9", "range"),
        ("proxy_location", "proxy_place", "keys"),
        ("scaling:", "scale:", "scale"),
        ("{front: 1}", "{api: 1}", "front"),
        ("most: 8", "most: 9", "room"),
    ],
)
def test_broken_ones_do_not(objects, right, wrong, complaint):
    text = yaml.safe_dump(only(objects["overlays/gpu"], "RayService"), width=1 << 16)
    broken = yaml.safe_load(text.replace(right, wrong))
    with pytest.raises((AssertionError, ValueError), match=complaint):
        check_cluster(broken)
        check_service(broken)


def test_pods_are_tuned_as_the_launcher_is_and_outlast_their_work(objects):
    settings = only(objects["setup"], "ConfigMap", "tokenmill-environment")["data"]
    assert TUNING.items() <= settings.items()
    drain = int(settings["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert drain > DEPLOYMENT["graceful_shutdown_timeout_s"]
    assert drain > int(settings["RAY_JOB_STOP_WAIT_TIME_S"])
    for found in of_kinds(objects, "RayCluster", "RayJob", "RayService"):
        for role, group in groups_of(found).items():
            ray = container_of(group)
            assert {"configMapRef": {"name": "tokenmill-environment"}} in ray["envFrom"]
            assert {"metrics": 8080, "serve": 8000}.items() <= {
                port["name"]: port["containerPort"] for port in ray["ports"]
            }.items()
            mounts = [mount["mountPath"] for mount in ray["volumeMounts"]]
            assert f"{settings['HOME']}/ray_bootstrap_config.yaml" in mounts
            if (role, found["kind"]) != ("head", "RayService"):
                assert group["template"]["spec"]["terminationGracePeriodSeconds"] > drain


def test_policies_and_budgets_select_their_pods(objects):
    for policy in (o for o in objects["setup"] if o["kind"] == "NetworkPolicy"):
        selector = policy["spec"]["podSelector"]["matchLabels"].items()
        for own in objects.values():
            assert all(selector <= pod["metadata"]["labels"].items() for _, pod in pods_of(own))
    for name, engines in {"overlays/gpu": {"gpu", "gpu-spot"}, "gpu service": {"gpu"}}.items():
        budget = only(objects[name], "PodDisruptionBudget")["spec"]["selector"]["matchLabels"]
        labelled = ((role, pod["metadata"]["labels"]) for role, pod in pods_of(objects[name]))
        assert {role for role, labels in labelled if budget.items() <= labels.items()} == engines


def test_each_reference_is_to_an_object_or_to_a_secret_of_the_runbook(objects):
    runbook = (K8S.parent / "docs/kubernetes.md").read_text()
    known = set(re.findall(r"create secret generic (\S+)", runbook))
    for name, own in objects.items():
        common = [] if "overlays" in name else objects["setup"]
        names = known | {found["metadata"]["name"] for found in own + common}
        text = json.dumps([found for found in own if found["kind"] != "PrometheusRule"])
        assert set(re.findall(r'[nN]ame": "(tokenmill-[\w-]+)', text)) <= names, name


def test_components_and_options_agree(rendered, objects):
    for name in ("gpu in a queue and a bucket", "queued job"):
        job = only(objects[name], "RayJob")
        (group,) = cluster_of(job)["workerGroupSpecs"]
        assert "kueue.x-k8s.io/queue-name" in job["metadata"]["labels"]
        assert not cluster_of(job).get("enableInTreeAutoscaling")
        assert group["groupName"].startswith("gpu")
        assert group["replicas"] == group["minReplicas"] == group["maxReplicas"] > 1
        assert "tokenmill-shared" not in rendered[name]
    assert all(found in objects["overlays/cpu"] for found in objects["setup"])
