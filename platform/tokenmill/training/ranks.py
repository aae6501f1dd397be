"""This worker's place among the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world: int
    device: torch.device

    @staticmethod
    def current(gpu: bool) -> "Ranks":
        device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        return Ranks(dist.get_rank(), dist.get_world_size(), device)

    def sum(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each value summed over ranks, in fp64 on the CPU."""
        flat = torch.cat([v.to(self.device, torch.float64).flatten() for v in values.values()])
        if self.world > 1:
            dist.all_reduce(flat)
        parts = flat.cpu().split([value.numel() for value in values.values()])
        return {name: part.view_as(values[name]) for name, part in zip(values, parts, strict=True)}

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.world]

    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group)
        return values
