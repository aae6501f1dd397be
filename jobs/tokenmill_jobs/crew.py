"""How many training workers to ask for, and what each takes of a node."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenmill.errors import UserError
from tokenmill.training.config import TrainSection

Nodes = Sequence[Mapping[str, float]]
_MANY = 4096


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


def live_nodes() -> Nodes:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def possible_nodes() -> Nodes:
    """Those that the autoscaler may add up to, or else those that there are."""
    import ray

    config = ray._private.state.state.get_cluster_config()
    groups = config.node_group_configs if config else []
    most = ((dict(g.resources), g.max_count if 0 <= g.max_count < _MANY else _MANY) for g in groups)
    allowed = [resources for resources, count in most for _ in range(count)]
    return max(live_nodes(), allowed, key=len)


def _has_gpu(nodes: Nodes) -> bool:
    return any(node.get("GPU") for node in nodes)


def _on_gpus(device: str | None, nodes: Nodes) -> bool:
    return device == "cuda" or (device != "cpu" and _has_gpu(nodes))


def check_room(key: str, count: int, device: str | None, nodes: Nodes, gpus_each: int = 1) -> bool:
    """Returns whether they will run on GPUs."""
    gpu = _on_gpus(device, nodes)
    needs = {"GPU": float(gpus_each)} if gpu else {"CPU": 1.0}
    if (seats := Crew(count, count, needs).seats(nodes)) < count:
        if gpu and not _has_gpu(nodes):
            raise UserError("there is no GPU: set the device to cpu, or leave it out")
        each = f"{gpus_each} GPU{'s' * (gpus_each > 1)}" if gpu else "a core"
        raise UserError(f"there is room for {seats} with {each} each, not for {count}: see {key}")
    return gpu


def choose_crew(train: TrainSection, nodes: Nodes, can_grow: bool, possible: Nodes = ()) -> Crew:
    """Workers share out the cores. A cluster that `can_grow` may be asked for more than it has."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    gpu = _on_gpus(train.device, [*nodes, *possible])
    least, most = train.workers or [max(gpus, 1) if gpu else 1] * 2
    if gpu and (not can_grow or _has_gpu(possible)):
        check_room("train.workers and train.device", least, "cuda", possible or nodes)
    if not any(node.get("GPU" if gpu else "CPU") for node in nodes):  # they start from zero
        nodes = possible
    if gpu:
        shares = [node.get("CPU", 1) / node["GPU"] for node in nodes if "GPU" in node]
    else:
        cores = [node["CPU"] for node in nodes if "CPU" in node]
        shares = [count / math.ceil(most / len(cores)) for count in cores]
    share = min(shares, default=1)
    # Ray takes whole cores, or a part of one.
    resources = {"CPU": int(share) or math.floor(share * 100) / 100}
    return Crew(least, most, resources | ({"GPU": 1} if gpu else {}))
