"""The front's ways to the replicas on Ray: the board's store, the handle and its router."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncGenerator, Iterator, MutableMapping
from typing import Any

from ray.exceptions import RayActorError, RayTaskError
from ray.experimental import internal_kv
from ray.serve.request_router import RequestRouter

from tokenmill_serve.backend import NotBegun, Order, Progress
from tokenmill_serve.balance import PrefixHomes

_SMALL_PROMPT = 200_000
_DEATHS = 2  # an order may be what kills them, so it is not passed to every replica in turn
_PATIENCE_SECONDS = 60


class RayEntries(MutableMapping[str, bytes]):
    """In the cluster's own key-value store."""

    def __init__(self, service: str) -> None:
        self._namespace = f"tokenmill-{service}"

    def __getitem__(self, key: str) -> bytes:
        if (value := internal_kv._internal_kv_get(key, namespace=self._namespace)) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self._namespace)

    def __delitem__(self, key: str) -> None:
        internal_kv._internal_kv_del(key, namespace=self._namespace)

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, internal_kv._internal_kv_list("", namespace=self._namespace))

    def __len__(self) -> int:
        return len(internal_kv._internal_kv_list("", namespace=self._namespace))


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._homes: PrefixHomes[Any] = PrefixHomes()

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> Any:
        """Ranks of replicas. Serve takes the idlest of the first rank that has room."""
        if len(candidate_replicas) < 2 or not (pending_request and pending_request.args):
            return [candidate_replicas]
        ids = (replica.replica_id for replica in candidate_replicas)
        loads = {replica: self.replica_queue_len_cache.get(replica) or 0 for replica in ids}
        best = self._homes.choose(pending_request.args[0], loads)
        return [[r for r in candidate_replicas if r.replica_id == best], candidate_replicas]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        if pending_request.args:
            self._homes.note(pending_request.args[0], replica_id)


class RemoteReplicas:
    """The front's Backend. An order of which nothing has come back outlives its replica."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        # Or gRPC would send chunks, and Ray's token, through the proxy that `http_proxy` names.
        os.environ["grpc_proxy"] = ""  # noqa: SIM112

    async def generate(self, order: Order) -> AsyncGenerator[Progress, None]:
        begun, deaths, deadline = False, 0, time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                async with contextlib.aclosing(self._once(order)) as source:
                    async for progress in source:
                        begun = True
                        yield progress
                return
            except (RayActorError, NotBegun) as error:
                deaths += isinstance(error, RayActorError)
                if begun or deaths > _DEATHS or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.5)

    async def keep_awake(self) -> None:
        with contextlib.suppress(RayActorError):
            await self._handle.keep_awake.remote()

    async def _once(self, order: Order) -> AsyncGenerator[Progress, None]:
        # gRPC carries a chunk for half the work that Ray's objects take, but only up to 4 MB.
        small = order.alternatives is None and sum(map(len, order.prompts)) < _SMALL_PROMPT
        by_reference = not (small and order.stream)
        method = self._handle.options(
            method_name="generate", stream=True, _by_reference=by_reference
        )
        response, finished = method.remote(order), False
        try:
            async for progress in response:
                finished = progress.done
                yield progress
        except RayTaskError as error:
            raise error.cause from None
        finally:
            if not finished:
                response.cancel()
