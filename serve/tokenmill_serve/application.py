"""Builds the service from a Ray Serve config, as KubeRay and `serve --cluster` deploy it."""

import os
import secrets
import tempfile
from typing import Any

from tokenmill.artifacts import fingerprint
from tokenmill.errors import UserError, checked
from tokenmill.storage import Location
from tokenmill_serve.arguments import ServiceArguments
from tokenmill_serve.board import Version, Wish
from tokenmill_serve.deployments import board_of, engine_replicas, with_front
from tokenmill_serve.settings import key_digest
from tokenmill_serve.startup import check_service, service_settings


def build(args: dict[str, Any]) -> Any:
    """Serve calls this in a task on the cluster."""
    given = checked(ServiceArguments, **args)
    keys = _digests(given.api_key_digests, "TOKENMILL_API_KEY")
    if not (keys or given.allow_open):
        raise UserError("the service has no API key: set TOKENMILL_API_KEY, or allow_open")
    # Without an admin key, nobody can change the model.
    admin, *_ = (
        *_digests([given.admin_key_digest or ""], "TOKENMILL_ADMIN_KEY"),
        secrets.token_bytes(),
    )
    if admin in keys:
        raise UserError("the admin key must differ from every API key")
    name = f"tokenmill-serve-{os.getuid()}-{fingerprint(given.model)[:12]}.json"
    state = Location.of(given.state or os.path.join(tempfile.gettempdir(), name))
    gpus = given.engine.tensor_parallel if given.engine.device == "cuda" else 0
    own = {
        "device": given.engine.device or "cpu",
        "threads": given.engine.threads or max(int(given.cpus), 1),
    }
    first, engine = check_service(
        given.model, state, given.follow, given.engine.model_copy(update=own)
    )
    settings = service_settings(
        given.model, state, admin, keys, given.max_requests, given.follow, given.scaling, engine
    )
    board_of(settings).post_wish(Wish(current=Version.of(first)))
    engines = engine_replicas(settings, {"num_cpus": given.cpus, "num_gpus": gpus})
    return with_front(settings, engines, given.front_resources)


def _digests(given: list[str], variable: str) -> tuple[bytes, ...]:
    inherited = [key_digest(os.environ[variable])] if os.environ.get(variable) else []
    return tuple([bytes.fromhex(digest) for digest in given if digest] or inherited)
