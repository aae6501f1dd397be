import json
import os
import shutil
from pathlib import Path

import pytest

from tests.k8s.control_plane import ControlPlane
from tests.k8s.manifests import generate, kustomize, parse

_PROGRAMS = "etcd", "kube-apiserver", "kube-scheduler", "kubectl", "openssl"
_LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def pytest_sessionstart():
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        pytest.exit(f"{', '.join(missing)} must be on the PATH: see docs/kubernetes.md", 2)
    if not Path(os.environ.get("CRDS") or "none").is_dir():
        pytest.exit("set CRDS to a folder with the CRDs of KubeRay and prometheus-operator", 2)


@pytest.fixture(scope="session")
def rendered(tmp_path_factory):
    """Every overlay, component and kind of generated manifest, as text."""
    shape = tmp_path_factory.mktemp("model") / "config.json"
    shape.write_text(json.dumps(_LLAMA_70B))
    model, bucket = ["/shared/models/large", "--like", shape], ["--storage", "s3://lab/team"]
    texts = {name: kustomize(name) for name in ("overlays/cpu", "overlays/gpu", "monitoring")}
    return texts | {
        "cpu in a queue": kustomize("overlays/cpu", "components/kueue"),
        "gpu in a queue and a bucket": kustomize(
            "overlays/gpu", "components/kueue", "components/object-storage"
        ),
        "setup": generate("--setup"),
        "cpu job": generate("tiny", "--device=cpu", "--spot", "train.workers=2:3", "--name=y"),
        "gpu job": generate("7b", "--node-selector=pool=1e3", "--image=example.com/mill:1"),
        "queued job": generate("moe-30b", "--queue=research", "--spot", *bucket),
        "cpu service": generate(*model, "--device=cpu", "--replicas=0:2", "--quantize=int8"),
        "gpu service": generate(*model, "--follow", "--replicas=3:8"),
        "spot service": generate("s3://lab/large", "--like", shape, "--spot", "--json", *bucket),
    }


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    """With the CRDs, and the base's own namespace."""
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        plane.kubectl("create", "--validate=false", "--recursive", "-f", os.environ["CRDS"])
        plane.kubectl("apply", "-f", "-", text=kustomize("base/common"))
        plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield plane
    finally:
        plane.stop()


@pytest.fixture(scope="session")
def _parsed(rendered):
    parsed = {name: parse(text) for name, text in rendered.items()}
    return json.dumps({name: own[0].get("items", own) for name, own in parsed.items()})


@pytest.fixture
def objects(_parsed):
    """Of each of `rendered`. A test may change them."""
    return json.loads(_parsed)
