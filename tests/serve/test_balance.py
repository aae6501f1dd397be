from types import SimpleNamespace

import pytest

from tokenmill.engine.request import SamplingParams
from tokenmill_serve.backend import Order
from tokenmill_serve.balance import PrefixHomes, wanted_replicas


def order(prompt, version="v1", salt=""):
    return Order(version, [prompt], SamplingParams(cache_salt=salt), stream=False)


def test_an_order_goes_to_its_longest_prefix_unless_that_is_busier():
    homes, system = PrefixHomes(), [1] * 64
    homes.note(order(system + [2] * 64), "a")
    homes.note(order(system + [3] * 64), "b")
    follow_up, even = order(system + [2] * 90), {"a": 2, "b": 1, "c": 0}
    assert homes.choose(follow_up, even) == "a"
    assert homes.choose(follow_up, even | {"a": 3}) == "b"
    assert homes.choose(follow_up, {"a": 9, "b": 9, "c": 0}) == "c"
    assert homes.choose(follow_up, {"c": 5}) == "c"
    for stranger in (order([4] * 200), order(system, version="v2"), order(system, salt="mine")):
        assert homes.choose(stranger, even) == "c"


@pytest.mark.parametrize(
    ("orders", "choices", "kv_wanted", "replicas"),
    [(0, 0, 0, 0), (80, 10, 0.1, 2.5), (1, 64, 0.1, 2), (2, 2, 1.6, 2)],
)
def test_the_queue_or_the_cache_decides(orders, choices, kv_wanted, replicas):
    context = SimpleNamespace(
        total_num_requests=orders,
        current_num_replicas=1,
        target_num_replicas=1,
        aggregated_metrics={"choices": {"a": choices}, "kv_wanted": {"a": kv_wanted}},
        config=SimpleNamespace(target_ongoing_requests=32),
    )
    assert wanted_replicas(context)[0] == replicas


@pytest.mark.parametrize("target", [0, 1])
def test_a_first_replica_that_is_still_loading_is_kept(target):
    context = SimpleNamespace(
        total_num_requests=0,
        current_num_replicas=0,
        target_num_replicas=target,
        aggregated_metrics=None,
        config=SimpleNamespace(target_ongoing_requests=32),
    )
    assert wanted_replicas(context)[0] == target
