"""What a service is started with."""

import hashlib
from dataclasses import dataclass, field

from tokenmill.engine.options import EngineOptions


def key_digest(key: str) -> bytes:
    """Deployments are given this, because Ray stores and may log their arguments."""
    return hashlib.sha256(key.encode()).digest()


@dataclass(frozen=True)
class ServiceSettings:
    model: str  # a folder that every node can read, or a Hub id
    name: str  # what replies call it
    min_replicas: int = 1
    max_replicas: int = 1
    key_digests: tuple[bytes, ...] = ()
    max_requests: int = 1024  # choices, running or waiting, before the next gets a 429
    engine: EngineOptions = field(default_factory=EngineOptions)
