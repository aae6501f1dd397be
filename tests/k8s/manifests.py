"""Renders manifests as a user would, and takes them apart."""

import copy
import os
import subprocess
import tempfile
from pathlib import Path

import typer
import yaml
from typer.testing import CliRunner

from tokenmill_jobs.commands.k8s import k8s

K8S = Path(__file__).parents[2] / "k8s"
_CLUSTER_KEYS = {"RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}
_app = typer.Typer()
_app.command()(k8s)


def generate(*arguments):
    """What `tokenmill k8s` prints."""
    result = CliRunner().invoke(_app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def kustomize(resource, *components, **settings):
    """Through a kustomization of the user's own."""
    with tempfile.TemporaryDirectory() as folder:
        resources, *components = (os.path.relpath(K8S / p, folder) for p in (resource, *components))
        own = {"resources": [resources], "components": components} | settings
        Path(folder, "kustomization.yaml").write_text(yaml.safe_dump(own))
        command = ["kubectl", "kustomize", folder]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def parse(text):
    return list(yaml.load_all(text, yaml.CSafeLoader))


def only(objects, kind, name=None):
    (found,) = (o for o in objects if o["kind"] == kind and name in (None, o["metadata"]["name"]))
    return found


def cluster_of(found):
    """None unless it is one of KubeRay's."""
    if found["kind"] == "RayCluster":
        return found["spec"]
    return found["spec"][_CLUSTER_KEYS[found["kind"]]] if found["kind"] in _CLUSTER_KEYS else None


def groups_of(found):
    cluster = cluster_of(found)
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"]} | workers


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def serve_config(service):
    return yaml.safe_load(service["spec"]["serveConfigV2"])


def pods_of(objects):
    """Yields (role, Pod) for each template, with the containers that KubeRay would add."""
    for found in objects:
        for role, template in _templates(copy.deepcopy(found)):
            yield role, {"apiVersion": "v1", "kind": "Pod"} | template


def _templates(found):
    if found["kind"] == "StatefulSet":
        template, claims = found["spec"]["template"], found["spec"]["volumeClaimTemplates"]
        own = [{"name": claim["metadata"]["name"], "emptyDir": {}} for claim in claims]
        template["spec"]["volumes"] = own
        yield found["metadata"]["name"], template
    if not (cluster := cluster_of(found)):
        return
    for role, group in groups_of(found).items():
        spec, ray = group["template"]["spec"], container_of(group)
        if role != "head":
            context = {"securityContext": ray.get("securityContext")}
            spec["initContainers"] = [{"name": "wait-gcs-ready", "image": ray["image"]} | context]
        elif cluster.get("enableInTreeAutoscaling"):
            context = {"securityContext": cluster["autoscalerOptions"].get("securityContext")}
            spec["containers"].append({"name": "autoscaler", "image": ray["image"]} | context)
        yield role, group["template"]
    if found["kind"] == "RayJob":
        default = {"metadata": {}, "spec": {"containers": [{"name": "submitter", "image": "ray"}]}}
        yield "submitter", found["spec"].get("submitterPodTemplate", default)
