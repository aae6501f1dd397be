"""How many training workers to ask for, and what each takes of a node."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenmill.errors import UserError
from tokenmill.training.config import TrainSection

Nodes = Sequence[Mapping[str, float]]


@dataclass(frozen=True)
class Crew:
    least: int
    most: int
    resources: dict[str, float]

    @property
    def gpu(self) -> bool:
        return "GPU" in self.resources

    def seats(self, nodes: Nodes) -> int:
        """How many workers these nodes could hold."""
        needs = self.resources.items()
        return sum(min(int(node.get(name, 0) / need) for name, need in needs) for node in nodes)


def choose_crew(train: TrainSection, nodes: Nodes, can_grow: bool) -> Crew:
    """Workers share out the cores. A cluster that `can_grow` may be asked for more than it has."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    gpu = gpus > 0 if train.device == "auto" else train.device == "cuda"
    least, most = train.workers or [max(gpus, 1) if gpu else 1] * 2
    if gpu and least > gpus and not can_grow:
        raise UserError(
            f"training needs {least} GPUs and there are {gpus}: see train.workers, train.device"
        )
    if gpu:
        shares = [node.get("CPU", 1) / node["GPU"] for node in nodes if "GPU" in node]
    else:
        cores = [node["CPU"] for node in nodes if "CPU" in node]
        shares = [count / math.ceil(most / len(cores)) for count in cores]
    share = min(shares, default=1)
    # Ray takes whole cores, or a part of one.
    resources = {"CPU": int(share) or math.floor(share * 100) / 100}
    return Crew(least, most, resources | ({"GPU": 1} if gpu else {}))
