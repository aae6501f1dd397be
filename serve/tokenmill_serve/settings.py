"""What a service is started with."""

import hashlib
import uuid
from dataclasses import dataclass, field

from tokenmill.engine.options import EngineOptions


def key_digest(key: str) -> bytes:
    """Deployments are given this, because Ray stores and may log their arguments."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


@dataclass(frozen=True)
class Scaling:
    least: int = 1
    most: int = 1
    target_requests: int = 32  # for each replica
    down_after: float = 300  # seconds


@dataclass(frozen=True)
class ServiceSettings:
    model: str  # a folder that every node can read, or a Hub id
    name: str  # what replies call it
    state: str  # the file that remembers promotions
    admin_digest: bytes
    key_digests: tuple[bytes, ...] = ()
    max_requests: int = 1024  # choices, running or waiting, before the next gets a 429
    follow_seconds: float | None = None  # between looks for a new checkpoint
    scaling: Scaling = Scaling()
    engine: EngineOptions = field(default_factory=EngineOptions)
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
