"""What the loop asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from tokenmill.kernels.interface import Routing
from tokenmill.model.decoder import Decoder
from tokenmill.model.moe import balance_loss, expert_tokens, router_z_loss
from tokenmill.training.execution import Execution
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks

if TYPE_CHECKING:
    from tokenmill.training.zero import ZeroModel

Batch = TypeVar("Batch")
Sums = dict[str, Tensor]

_OF_EXPERTS = {"balance_loss": "rows", "router_z_loss": "tokens"}


class Objective(ABC, Generic[Batch]):
    """It supplies micro-batches, sums over each, and the counts that divide those sums.

    All ranks call each method together, but for `read`, which runs ahead on another thread.
    """

    divisors: ClassVar[dict[str, str]]  # each sum that is reported -> its count

    def __init__(self, plan: Plan, execution: Execution, ranks: Ranks) -> None:
        self.plan, self.train, self.execution, self.ranks = plan, plan.train, execution, ranks

    @abstractmethod
    def read(self, first_sample: int) -> Any:
        """This rank's data, of the step that begins with that sample."""

    @abstractmethod
    def batches(self, read: Any, model: "ZeroModel") -> list[Batch]:
        """Every rank has as many."""

    @abstractmethod
    def sums(self, decoder: Decoder, batch: Batch) -> Sums: ...

    @abstractmethod
    def counts(self, batches: Sequence[Batch]) -> Sums:
        """With `rows` and `tokens`."""

    @abstractmethod
    def validate(self, model: "ZeroModel") -> dict[str, Any]: ...

    @abstractmethod
    def progress(self, samples_seen: int) -> dict[str, Any]:
        """With `epoch`."""

    def prepare(self, model: "ZeroModel", samples: range) -> None:
        """With those still to come. The run's weights are loaded later, so it may load others."""

    def module(self, decoder: Decoder) -> nn.Module:
        return _Summing(decoder, self)

    def loss(self, sums: Sums, counts: Sums) -> Tensor:
        means = self._means(sums, counts)
        extra = (getattr(self.train, name) * means[name] for name in _OF_EXPERTS if name in means)
        return sum(extra, means["loss"])

    def metrics(self, sums: Sums, counts: Sums) -> dict[str, Any]:
        metrics = {name: float(mean) for name, mean in self._means(sums, counts).items()}
        if (tokens := sums.get("expert_tokens")) is not None:
            metrics["max_expert_load"] = float((tokens / tokens.mean(1, keepdim=True)).max())
        return metrics

    def totals(self, model: "ZeroModel", batches: Sequence[Batch]) -> tuple[Sums, Sums]:
        """The sums and counts of all ranks."""
        sums = add_up(model.forward(batch) for batch in batches)
        return self.ranks.sum(sums), self.ranks.sum(self.counts(batches))

    def validation_metrics(self, sums: Sums, counts: Sums) -> dict[str, Any]:
        means = self._means(sums, counts)
        metrics: dict[str, Any] = {
            f"validation_{n}": float(means[n]) for n in self.divisors if n in means
        }
        if (tokens := sums.get("expert_tokens")) is not None:
            shares = tokens / tokens.sum(1, keepdim=True)
            metrics["expert_load"] = shares.round(decimals=4).tolist()
        return metrics

    def _means(self, sums: Sums, counts: Sums) -> Sums:
        divisors = (self.divisors | _OF_EXPERTS).items()
        return {name: sums[name] / max(int(counts[by]), 1) for name, by in divisors if name in sums}


class _Summing(nn.Module):
    """ZeRO gathers weights only within a module's call."""

    def __init__(self, decoder: Decoder, objective: Objective[Any]) -> None:
        super().__init__()
        self.decoder, self._objective = decoder, objective

    def forward(self, batch: Any, compute: Any = None) -> Any:
        return (compute or self._objective.sums)(self.decoder, batch)


def expert_sums(routings: Sequence[Routing], present: Tensor) -> Sums:
    """`present` is [rows, length], and the routings are of those tokens."""
    if not routings:
        return {}
    return {
        "balance_loss": torch.stack([balance_loss(r, present).sum() for r in routings]).mean(),
        "router_z_loss": torch.stack([router_z_loss(r, present) for r in routings]).mean(),
        "expert_tokens": torch.stack([expert_tokens(r, present) for r in routings]),
    }


def add_up(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        total = {name: value.detach().double() + total.get(name, 0) for name, value in part.items()}
    return total
