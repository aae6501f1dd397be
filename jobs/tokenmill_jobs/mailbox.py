"""The actor through which training workers and the driver talk."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class _Mailbox:
    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._stop = False

    def post(self, event: dict[str, Any]) -> bool:
        """Returns whether the driver wants the run stopped."""
        self._events.append(event)
        return self._stop

    def collect(self, stop: bool) -> list[dict[str, Any]]:
        events, self._events, self._stop = self._events, [], stop
        return events


def new_mailbox() -> Any:
    """On the driver's node, so that it outlives any worker's."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
