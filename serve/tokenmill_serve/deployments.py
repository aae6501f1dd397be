"""The two Ray Serve deployments: an API front on a CPU, which routes to engine replicas."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.errors import UserError
from tokenmill_serve.backend import Order, Progress
from tokenmill_serve.settings import ServiceSettings

_READY_SECONDS = 5
_SMALL_PROMPT = 200_000
_SHARED = {
    "graceful_shutdown_timeout_s": 600,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False},
}


def _keep_listeners_private() -> None:
    """Serve opens a gRPC port on every interface, even in a cluster that lives on loopback."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


class EngineReplica:
    def __init__(self, settings: ServiceSettings) -> None:
        # Here, because the front and Serve's controller import this module and need no torch.
        from tokenmill.engine.loading import load_engine
        from tokenmill_serve.engine_thread import EngineThread

        _keep_listeners_private()
        model = ModelFolder.open(settings.model)
        self._thread = EngineThread(load_engine(model, settings.engine), model)

    async def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        async with contextlib.aclosing(self._thread.generate(order)) as source:
            async for progress in source:
                yield progress

    async def is_ready(self) -> bool:
        return await self._thread.is_ready()

    async def check_health(self) -> None:
        if self._thread.failure:
            raise self._thread.failure


class _Replicas:
    """The front's Backend."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        # Or gRPC would send chunks, and Ray's token, through the proxy that `http_proxy` names.
        os.environ["grpc_proxy"] = ""  # noqa: SIM112

    async def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        # gRPC carries a chunk for half the work that Ray's objects take, but only up to 4 MB.
        small = (
            order.stream
            and order.alternatives is None
            and sum(map(len, order.prompts)) < _SMALL_PROMPT
        )
        method = self._handle.options(method_name="generate", stream=True, _by_reference=not small)
        response, finished = method.remote(order), False
        try:
            async for progress in response:
                finished = progress.done
                yield progress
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
        return front_app(self._settings, self._engines)


def front_app(settings: ServiceSettings, engines: Any) -> Any:
    """The API, over a handle to the engine replicas."""
    from tokenmill_serve.api import create_app

    model = ModelFolder.open(settings.model, weights=False)
    return create_app(model, settings, _Replicas(engines))


def engine_replicas(settings: ServiceSettings, resources: dict[str, float]) -> Any:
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
    return serve.deployment(
        EngineReplica,
        max_ongoing_requests=4 * batch,  # Serve's default of five would starve an engine
        ray_actor_options=resources,
        **scaling,
        **_SHARED,
    ).bind(settings)


def with_front(settings: ServiceSettings, engines: Any) -> Any:
    """The whole service, for Serve's proxies to route to."""
    return serve.deployment(
        ApiFront,
        max_ongoing_requests=4 * settings.max_requests,
        ray_actor_options={"num_cpus": 0},
        **_SHARED,
    ).bind(settings, engines)
