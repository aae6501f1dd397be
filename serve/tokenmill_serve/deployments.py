"""The two Ray Serve deployments: an API front on a CPU, which routes to engine replicas."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.request import SamplingParams
from tokenmill.errors import UserError
from tokenmill_serve.backend import TokenChunk
from tokenmill_serve.settings import ServiceSettings

_FRONT_REQUESTS = 4096
_DRAIN_SECONDS = 600
_READY_SECONDS = 5


def _keep_listeners_private() -> None:
    """Serve opens a gRPC port on every interface, even in a cluster that lives on loopback."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


class EngineReplica:
    def __init__(self, settings: ServiceSettings) -> None:
        # Here, because the front and Serve's controller import this module and need no torch.
        from tokenmill.engine.engine import Engine
        from tokenmill_serve.engine_thread import EngineThread

        _keep_listeners_private()
        engine = Engine.load(ModelFolder.open(settings.model), settings.engine)
        engine.generate([[0]], SamplingParams(max_tokens=1))  # loads the sampling kernel
        self._thread = EngineThread(engine)

    async def generate(
        self, prompt: list[int], params: SamplingParams, eager: bool
    ) -> AsyncGenerator[TokenChunk, None]:
        chunks = self._thread.generate(prompt, params, eager)
        try:
            async for chunk in chunks:
                yield chunk
        finally:
            await chunks.aclose()

    async def is_ready(self) -> bool:
        return await self._thread.is_ready()

    async def check_health(self) -> None:
        if self._thread.failure:
            raise self._thread.failure


class _Replicas:
    """The front's Backend."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._generate = handle, handle.options(method_name="generate", stream=True)

    async def generate(
        self, prompt: list[int], params: SamplingParams, eager: bool
    ) -> AsyncGenerator[TokenChunk, None]:
        response, finished = self._generate.remote(prompt, params, eager), False
        try:
            async for chunk in response:
                finished = chunk.finish_reason is not None
                yield chunk
        except RayTaskError as error:
            raise (error.cause if isinstance(error.cause, UserError) else error) from None
        finally:
            if not finished:
                response.cancel()

    async def is_ready(self) -> bool:
        try:
            return await asyncio.wait_for(self._handle.is_ready.remote(), _READY_SECONDS)
        except (TimeoutError, RayError):
            return False


@serve.ingress()
class ApiFront:
    def __init__(self, settings: ServiceSettings, engines: Any) -> None:
        _keep_listeners_private()
        self._settings, self._engines = settings, engines

    def __serve_build_asgi_app__(self) -> Any:
        from tokenmill_serve.api import create_app

        settings = self._settings
        model = ModelFolder.open(settings.model, weights=False)
        return create_app(model, settings.name, _Replicas(self._engines), settings.key_digest)


def application(settings: ServiceSettings, replica_resources: dict[str, float]) -> Any:
    batch = settings.engine.max_sequences
    scaling: dict[str, Any] = {"num_replicas": settings.min_replicas}
    if settings.max_replicas > settings.min_replicas:
        scaling = {
            "autoscaling_config": {
                "min_replicas": settings.min_replicas,
                "max_replicas": settings.max_replicas,
                "target_ongoing_requests": max(batch // 4, 1),
            }
        }
    # Serve's defaults, five requests to a replica and a short drain, would starve an engine.
    shared = {
        "graceful_shutdown_timeout_s": _DRAIN_SECONDS,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False},
    }
    engines = serve.deployment(
        EngineReplica,
        max_ongoing_requests=4 * batch,
        ray_actor_options=replica_resources,
        **scaling,
        **shared,
    )
    front = serve.deployment(
        ApiFront, max_ongoing_requests=_FRONT_REQUESTS, ray_actor_options={"num_cpus": 0}, **shared
    )
    return front.bind(settings, engines.bind(settings))
