"""Where a real scheduler puts each pod."""

import itertools
import json
import uuid

import pytest

from tests.k8s.manifests import container_of, groups_of, only, pods_of

PODS, CLAIM = "namespaces/tokenmill/pods", "namespaces/tokenmill/persistentvolumeclaims"
# Each kind of node stands alone in a zone, so that a pod has no better place to prefer.
KINDS = "cpu", "cpu-spot", "gpu", "gpu-spot"


@pytest.fixture(scope="module")
def nodes(kubernetes):
    for kind in KINDS:
        room = {"cpu": "100k", "memory": "1Pi", "pods": "10k"}
        labels, taints = {"zone": kind, "pool": "1e3"}, []
        if "gpu" in kind:
            room["nvidia.com/gpu"] = "10k"
            taints.append({"key": "nvidia.com/gpu", "effect": "NoSchedule"})
        if "spot" in kind:  # as two clouds mark them
            key, value = (
                ("kubernetes.azure.com/scalesetpriority", "spot")
                if "gpu" in kind
                else ("karpenter.sh/capacity-type", "spot")
            )
            labels[key] = value
            taints += [{"key": key, "value": value, "effect": "NoSchedule"}] * ("gpu" in kind)
        node = {"metadata": {"name": kind, "labels": labels}, "spec": {"taints": taints}}
        kubernetes.call("POST", "nodes", node | {"status": {"capacity": room}})
    _bind_the_claim(kubernetes)


def _bind_the_claim(kubernetes):
    """As a storage driver would."""
    path = f"{CLAIM}/tokenmill-shared"
    claim = kubernetes.call("GET", path)
    volume = {
        "accessModes": claim["spec"]["accessModes"],
        "capacity": claim["spec"]["resources"]["requests"],
        "nfs": {"server": "nfs.invalid", "path": "/"},
    }
    kubernetes.call("POST", "persistentvolumes", {"metadata": {"name": "shared"}, "spec": volume})
    claim["spec"]["volumeName"] = "shared"
    claim["metadata"]["annotations"]["pv.kubernetes.io/bind-completed"] = "yes"
    kubernetes.call("PUT", path, claim)


def misplaced(kubernetes, objects):
    """Offers each pod each kind of node. It must take the kind that its group is named for, and
    no other. Returns the (role, kind) that went otherwise."""
    trial, expected = uuid.uuid4().hex, {}
    distinct = {json.dumps([role, _as_scheduled(pod)]) for role, pod in pods_of(objects)}
    for number, (text, kind) in enumerate(itertools.product(distinct, KINDS)):
        role, pod = json.loads(text)
        pod["metadata"] = {"name": (name := f"{trial}-{number}"), "labels": {"trial": trial}}
        pod["spec"]["nodeSelector"] = pod["spec"].get("nodeSelector", {}) | {"zone": kind}
        kubernetes.call("POST", PODS, pod)
        expected[name] = role, kind

    def decided():
        pods = kubernetes.call("GET", PODS, labelSelector=f"trial={trial}")["items"]
        return all(pod["status"].get("conditions") for pod in pods) and pods

    bound = {
        p["metadata"]["name"] for p in kubernetes.wait_until(decided) if "nodeName" in p["spec"]
    }
    return {
        (role, kind)
        for name, (role, kind) in expected.items()
        if (name in bound) != (kind == (role if role in KINDS else "cpu"))
    }


def _as_scheduled(pod):
    """Without what the scheduler ignores, so that fewer pods differ."""
    for container in pod["spec"]["containers"]:
        for key in ("env", "readinessProbe"):
            container.pop(key, None)
    return pod | {"metadata": {}}


def test_gpu_pods_bind_only_to_gpu_nodes_and_spot_pods_to_spot(kubernetes, nodes, objects):
    everything = list(itertools.chain(*objects.values()))
    assert {role for role, _ in pods_of(everything)} > set(KINDS)
    # Redis may go on any CPU node: it keeps its state on a volume.
    assert misplaced(kubernetes, everything) == {("tokenmill-redis", "cpu-spot")}


def test_a_group_that_forgets_its_gpus_or_their_taint_is_caught(kubernetes, nodes, objects):
    cluster = only(objects["overlays/gpu"], "RayCluster")
    del container_of(groups_of(cluster)["gpu"])["resources"]["limits"]["nvidia.com/gpu"]
    del groups_of(cluster)["gpu-spot"]["template"]["spec"]["tolerations"][0]
    assert misplaced(kubernetes, [cluster]) == {("gpu", "cpu"), ("gpu-spot", "gpu-spot")}
