"""Reads objects from the base, and fits them to a site."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tokenmill_jobs.kubernetes.site import Site

log = logging.getLogger(__name__)

Manifest = dict[str, Any]
GIB = 1 << 30
_BASE = Path(__file__).parent / "base"


class PodSize(NamedTuple):
    cores: int
    memory: float  # bytes
    gpus: int = 0


def common_objects(site: Site) -> list[Manifest]:
    """What all jobs and services of a namespace share."""
    (listing,) = _read("common/kustomization.yaml")
    objects = [found for name in listing["resources"] for found in _read(f"common/{name}")]
    for found in objects:
        found["metadata"]["name" if found["kind"] == "Namespace" else "namespace"] = site.namespace
    return [o for o in objects if site.has_volume or o["kind"] != "PersistentVolumeClaim"]


def workload(component: str, name: str, site: Site) -> dict[str, Manifest]:
    """The objects of the base's `job` or `service`, by their kind."""
    (listing,) = _read("workloads.yaml")
    items = listing["items"]
    own = [o for o in items if o["metadata"]["labels"]["app.kubernetes.io/component"] == component]
    # As text, to reach every reference to the name. That also undoes the anchors' sharing.
    own = json.loads(json.dumps(own).replace(f'"{own[0]["metadata"]["name"]}"', f'"{name}"'))
    for found in own:
        found["metadata"]["namespace"] = site.namespace
    if site.image is None:
        log.warning("The image is a placeholder: give --image, or set TOKENMILL_IMAGE")
    for part in _mappings(own):
        if "image" in part and site.image:
            part["image"] = site.image
        if "persistentVolumeClaim" in part and not site.has_volume:
            del part["persistentVolumeClaim"]
            part["emptyDir"] = {}
    return {found["kind"]: found for found in own}


def group_named(cluster: Manifest, name: str) -> Manifest:
    return next(group for group in cluster["workerGroupSpecs"] if group["groupName"] == name)


def worker_group(cluster: Manifest, site: Site, size: PodSize, most: int) -> Manifest:
    """The group that does the work at this site. It is the only choice, so it needs no priority."""
    group = group_named(cluster, ("gpu" if site.gpu else "cpu") + "-spot" * site.spot)
    del group["priority"]
    group["maxReplicas"] = most
    resize(group, size)
    if site.node_selector:
        group["template"]["spec"]["nodeSelector"] = site.node_selector
    return group


def resize(group: Manifest, size: PodSize) -> None:
    limits = {"cpu": str(size.cores), "memory": f"{math.ceil(size.memory / GIB)}Gi"}
    gpus = {"nvidia.com/gpu": str(size.gpus)} if size.gpus else {}
    group["template"]["spec"]["containers"][0]["resources"] = {"limits": limits | gpus}


def _read(name: str) -> list[Manifest]:
    return list(yaml.safe_load_all((_BASE / name).read_text()))


def _mappings(value: Any) -> Iterator[Manifest]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for part in value:
            yield from _mappings(part)
