"""What a real API server accepts."""

import pytest
import yaml

from tests.k8s.control_plane import Refused
from tests.k8s.manifests import cluster_of, container_of, groups_of, only, pods_of


def dry_run(kubernetes, text):
    options = "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict"
    return kubernetes.kubectl("apply", "-n", "tokenmill", *options, "-f", "-", text=text)


def admit_pods(kubernetes, objects):
    """Pod Security looks only at Pods. The namespace is the base's, so its label is tested too."""
    pods = [pod for _, pod in pods_of(objects)]
    for pod in pods:
        pod["metadata"]["name"] = "trial"
        strict = {"dryRun": "All", "fieldValidation": "Strict"}
        kubernetes.call("POST", "namespaces/tokenmill/pods", pod, **strict)
    return len(pods)


def test_every_manifest_passes_a_strict_dry_run(kubernetes, rendered, objects):
    accepted = dry_run(kubernetes, "\n---\n".join(rendered.values()))
    assert len(accepted.splitlines()) == sum(map(len, objects.values()))


def test_a_misspelt_field_does_not(kubernetes, objects):
    job = only(objects["overlays/gpu"], "RayJob")
    groups_of(job)["gpu"]["maxReplica"] = 3
    with pytest.raises(Refused, match="maxReplica"):
        dry_run(kubernetes, yaml.safe_dump(job))


def test_every_pod_is_restricted(kubernetes, objects):
    counts = {name: admit_pods(kubernetes, own) for name, own in objects.items()}
    assert [name for name, count in counts.items() if not count] == ["monitoring"]


@pytest.mark.parametrize(
    ("part", "key"),
    [
        (lambda job: container_of(groups_of(job)["gpu-spot"]), "securityContext"),
        (lambda job: groups_of(job)["head"]["template"]["spec"], "securityContext"),
        (lambda job: cluster_of(job)["autoscalerOptions"], "securityContext"),
        (lambda job: job["spec"], "submitterPodTemplate"),
    ],
    ids=["worker", "head", "autoscaler", "submitter"],
)
def test_one_without_its_security_context_is_not(kubernetes, objects, part, key):
    job = only(objects["overlays/gpu"], "RayJob")
    del part(job)[key]
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        admit_pods(kubernetes, [job])
