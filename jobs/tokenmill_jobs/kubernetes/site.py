"""Where in Kubernetes the work goes, and what its pods call the user's files."""

import logging
import os
import posixpath
import re
from dataclasses import dataclass, field

from tokenmill.errors import UserError
from tokenmill.planning.gpus import Gpu

log = logging.getLogger(__name__)

SHARED = "/shared"
PATH_STARTS = ("/", "~", ".")  # no Hub id begins so
_LONGEST_NAME = 47  # KubeRay adds to it
_LABEL = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"


def _check(option: str, text: str, pattern: str, remedy: str) -> None:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise UserError(f"{option} {text}: {remedy}")


def check_name(option: str, name: str) -> str:
    remedy = f"use up to {_LONGEST_NAME} small letters, digits and inner hyphens, a letter first"
    _check(option, name, rf"[a-z]([a-z0-9-]{{0,{_LONGEST_NAME - 2}}}[a-z0-9])?", remedy)
    return name


def name_after(verb: str, path: str) -> str:
    words = re.findall("[a-z0-9]+", posixpath.basename(path.rstrip("/")).lower())
    return "-".join([verb, *words])[:_LONGEST_NAME].rstrip("-")


@dataclass(frozen=True)
class Site:
    namespace: str
    storage: str  # the shared volume, or a folder in a bucket
    image: str | None = None
    gpu: Gpu | None = None
    spot: bool = False
    node_selector: dict[str, str] = field(default_factory=dict)  # for the workers

    def __post_init__(self) -> None:
        check_name("--namespace", self.namespace)
        remedy = f"give a folder in {SHARED}, or on s3:// or gs://"
        _check("--storage", self.storage, rf"{SHARED}(/.*)?|(s3|gs)://[^/].*", remedy)
        if self.image is not None:
            _check("--image", self.image, r"\w[\w.:/@-]*", "give REGISTRY/NAME:TAG")
        for pair in map("=".join, self.node_selector.items()):
            pattern = rf"([a-z0-9]([a-z0-9.-]*[a-z0-9])?/)?{_LABEL}=({_LABEL})?"
            _check("--node-selector", pair, pattern, "that is not a label that a node can have")

    @property
    def has_volume(self) -> bool:
        return "://" not in self.storage

    def keeps(self, path: str) -> bool:
        """Whether all pods see it, and it outlasts them."""
        on_volume = f"{posixpath.normpath(path)}/".startswith(f"{SHARED}/")
        return "://" in path or (self.has_volume and on_volume)

    def path(self, name: str) -> str:
        """The storage stands for the working directory."""
        if not (name.startswith(("/", "~")) or "://" in name):
            inner = posixpath.normpath(name)
            if inner.split("/")[0] == "..":
                raise UserError(f"{name} leads out of {self.storage}: give a path within it")
            name = posixpath.join(self.storage, inner).removesuffix("/.")
        if not self.keeps(name):
            log.warning("Pods will find %s only if the image holds it", name)
        return name

    def model(self, name: str) -> str:
        """A MODEL that is no path here is a Hub id."""
        return self.path(name) if name.startswith(PATH_STARTS) or os.path.exists(name) else name
