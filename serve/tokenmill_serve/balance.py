"""How many replicas the load needs, and which of them an order should go to."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from tokenmill_serve.backend import Order

Replica = TypeVar("Replica", bound=Hashable)

_KV_TARGET = 0.8
_PREFIX_STEP, _COMPARED_TOKENS, _REMEMBERED_PREFIXES = 64, 16_384, 50_000


def wanted_replicas(context: Any) -> tuple[float, dict[str, Any]]:
    """A policy for Ray Serve, which adds the delays and the bounds."""
    reported = context.aggregated_metrics or {}
    choices, cache = (sum(reported.get(name, {}).values()) for name in ("choices", "kv_wanted"))
    # Serve counts the orders that no replica has yet, but not the choices within one.
    queue = max(context.total_num_requests, choices) / context.config.target_ongoing_requests
    # Serve takes a first replica that is still loading for an idle one, and would stop it.
    starting = context.target_num_replicas > 0 and not context.current_num_replicas
    return max(queue, cache / _KV_TARGET, float(starting)), {}


class PrefixHomes(Generic[Replica]):
    """Where prefixes were last sent, and so are probably cached."""

    def __init__(self) -> None:
        self._homes: OrderedDict[int, Replica] = OrderedDict()

    def choose(self, order: Order, loads: Mapping[Replica, int]) -> Replica:
        idlest = min(loads, key=loads.__getitem__)
        tolerated = loads[idlest] + max(2, loads[idlest] // 4)
        for prefix in reversed(list(_prefixes(order))):
            home = self._homes.get(prefix)
            if home is not None and home in loads and loads[home] <= tolerated:
                return home
        return idlest

    def note(self, order: Order, replica: Replica) -> None:
        for prefix in _prefixes(order):
            self._homes[prefix] = replica
            self._homes.move_to_end(prefix)
        while len(self._homes) > _REMEMBERED_PREFIXES:
            self._homes.popitem(last=False)


def _prefixes(order: Order) -> Iterator[int]:
    prompt = order.prompts[0]
    prefix = hash((order.version, order.params.adapter, order.params.cache_salt))
    for end in range(_PREFIX_STEP, min(len(prompt), _COMPARED_TOKENS) + 1, _PREFIX_STEP):
        yield (prefix := hash((prefix, *prompt[end - _PREFIX_STEP : end])))
