"""The two Ray Serve deployments: an API front on a CPU, which routes to engine replicas."""

import asyncio
import contextlib
import warnings
from collections.abc import AsyncGenerator
from typing import Any

import ray
from ray import serve

from tokenmill.process import uncollected
from tokenmill_serve.backend import Order, Progress
from tokenmill_serve.balance import wanted_replicas
from tokenmill_serve.board import Board
from tokenmill_serve.ray_links import PrefixRouter, RayEntries, RemoteReplicas
from tokenmill_serve.settings import ServiceSettings

_SHARED = {
    "graceful_shutdown_timeout_s": 600,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False},
}


def board_of(settings: ServiceSettings) -> Board:
    return Board(RayEntries(settings.identity))


def _keep_listeners_private() -> None:
    """Serve opens a gRPC port on every interface, even in a cluster that lives on loopback."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


class EngineReplica:
    async def __init__(self, settings: ServiceSettings) -> None:  # type: ignore[misc]
        # Here, because the front and Serve's controller import this module and need no torch.
        with uncollected():
            from tokenmill_serve.replica import Replica

        _keep_listeners_private()
        name = serve.get_replica_context().replica_id.unique_id
        self._replica = Replica(name, settings.engine, board_of(settings))
        await self._replica.start()
        self._running = asyncio.create_task(self._replica.run())

    async def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        async with contextlib.aclosing(self._replica.generate(order)) as source:
            async for progress in source:
                yield progress

    async def keep_awake(self) -> None:
        await self._replica.keep_awake()

    async def check_health(self) -> None:
        if self._running.done():
            self._running.result()
        self._replica.check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        report = self._replica.report()
        return {"choices": report.running + report.waiting, "kv_wanted": report.kv_wanted}

    async def __del__(self) -> None:
        if running := getattr(self, "_running", None):
            running.cancel()
            await asyncio.wait([running])


@serve.ingress()
class ApiFront:
    def __init__(self, settings: ServiceSettings, engines: Any) -> None:
        _keep_listeners_private()
        self._settings, self._engines = settings, engines

    def __serve_build_asgi_app__(self) -> Any:
        return front_app(self._settings, self._engines)


def front_app(settings: ServiceSettings, engines: Any) -> Any:
    """The API, over a handle to the engine replicas."""
    from tokenmill_serve.app import create_app

    return create_app(settings, board_of(settings), RemoteReplicas(engines))


def engine_replicas(settings: ServiceSettings, resources: dict[str, float]) -> Any:
    scaling = settings.scaling
    counts: dict[str, Any] = {"num_replicas": scaling.least}
    if scaling.most > scaling.least:
        counts = {
            "autoscaling_config": {
                "min_replicas": scaling.least,
                "initial_replicas": max(scaling.least, 1),  # so that a bad model fails the start
                "max_replicas": scaling.most,
                "target_ongoing_requests": scaling.target_requests,
                "policy": {"policy_function": wanted_replicas},
                "metrics_interval_s": 1,
                "look_back_period_s": 3,
                "upscale_delay_s": 3,
                "downscale_delay_s": scaling.down_after,
            }
        }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # metrics_interval_s is deprecated for what is not yet read
        return serve.deployment(
            EngineReplica,
            # Serve's default of five would starve an engine. The rest wait for any replica.
            max_ongoing_requests=2 * settings.engine.max_sequences,
            request_router_config={"request_router_class": PrefixRouter},
            health_check_period_s=2,
            ray_actor_options=resources,
            **counts,
            **_SHARED,
        ).bind(settings)


def with_front(settings: ServiceSettings, engines: Any, resources: dict[str, float]) -> Any:
    """The whole service, for Serve's proxies to route to. `resources` say where the front runs."""
    place = {"num_cpus": 0, "resources": resources}
    return serve.deployment(
        ApiFront, max_ongoing_requests=4 * settings.max_requests, ray_actor_options=place, **_SHARED
    ).bind(settings, engines)


def on_this_node() -> dict[str, float]:
    return {f"node:{ray.util.get_node_ip_address()}": 0.001}
