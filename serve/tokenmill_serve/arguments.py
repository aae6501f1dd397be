"""The `args` of the service in a Ray Serve config."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt

from tokenmill.engine.options import EngineOptions
from tokenmill_serve.settings import Scaling

IMPORT_PATH = "tokenmill_serve.application:build"
APPLICATION = "tokenmill"

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class ServiceArguments(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    state: str | None = None  # None: a temporary file on the front's node
    follow: bool = False
    scaling: Scaling = Scaling()
    max_requests: PositiveInt | None = None
    engine: EngineOptions = EngineOptions()  # with `device: cuda`, a replica takes its GPUs
    cpus: NonNegativeFloat = 1  # for each replica
    front_resources: dict[str, float] = {}  # these choose the nodes that the API front may run on
    # SHA-256, in place of TOKENMILL_API_KEY and TOKENMILL_ADMIN_KEY in the cluster's environment.
    api_key_digests: list[Digest] = []
    admin_key_digest: Digest | None = None
    allow_open: bool = False
