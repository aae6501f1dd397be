"""Where a parameter's fp32 master lives, once ZeRO has flattened and split it."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from tokenmill.training.ranks import Ranks


@dataclass(frozen=True)
class Fragment:
    """This rank holds elements `start` to `end` of a parameter, from `offset` in a flat master.

    Optimizer state is laid out as its master is. Each element is on exactly one rank, except that
    without ZeRO every rank has all of them.
    """

    shape: tuple[int, ...]  # of the whole parameter, with all its experts
    master: Tensor
    offset: int
    start: int
    end: int
    replicated: bool = False

    def within(self, flat: Tensor) -> Tensor:
        return flat.detach().view(-1)[self.offset : self.offset + self.end - self.start]

    def assign(self, flat: Tensor, whole: Tensor) -> None:
        self.within(flat).copy_(whole.reshape(-1)[self.start : self.end])

    def gather(self, flat: Tensor, ranks: Ranks) -> Tensor:
        """It may be a view of `flat`."""
        if self.replicated or ranks.world == 1:
            return self.within(flat).view(self.shape)
        whole = torch.zeros(math.prod(self.shape), device=ranks.device)
        whole[self.start : self.end] = self.within(flat)
        dist.all_reduce(whole)
        return whole.view(self.shape)
