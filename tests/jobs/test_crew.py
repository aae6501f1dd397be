import pytest

from tokenmill.errors import UserError
from tokenmill.training.config import TrainSection
from tokenmill_jobs.crew import Crew, choose_crew

LAPTOP, HEAD, GPU_NODE = {"CPU": 8}, {"memory": 1}, {"CPU": 36, "GPU": 8}


@pytest.mark.parametrize(
    ("settings", "nodes", "crew", "seats"),
    [
        ({}, [LAPTOP], Crew(1, 1, {"CPU": 8}), 1),
        ({"workers": 3}, [LAPTOP], Crew(3, 3, {"CPU": 2}), 4),
        ({"workers": 24}, [LAPTOP], Crew(24, 24, {"CPU": 0.33}), 24),
        ({}, [HEAD, GPU_NODE, GPU_NODE], Crew(16, 16, {"CPU": 4, "GPU": 1}), 16),
        ({"device": "cpu"}, [GPU_NODE], Crew(1, 1, {"CPU": 36}), 1),
        ({"device": "cuda", "workers": "8:64"}, [HEAD], Crew(8, 64, {"CPU": 1, "GPU": 1}), 0),
    ],
)
def test_workers_share_out_the_nodes(settings, nodes, crew, seats):
    assert choose_crew(TrainSection(**settings), nodes, can_grow=True) == crew
    assert crew.seats(nodes) == seats


def test_one_machine_is_not_asked_for_gpus_that_it_lacks():
    with pytest.raises(UserError, match="room for 8 with 1 GPU each, not for 9"):
        choose_crew(TrainSection(workers=9), [GPU_NODE], can_grow=False)


def test_a_cluster_at_zero_is_judged_by_the_nodes_that_it_may_add():
    head, possible = [{"memory": 1}], [{"CPU": 12, "GPU": 2}] * 4
    crew = choose_crew(TrainSection(workers=8), head, True, possible)
    assert crew.resources == {"CPU": 6, "GPU": 1}
    with pytest.raises(UserError, match="room for 8 with 1 GPU each, not for 9"):
        choose_crew(TrainSection(workers=9), head, True, possible)
