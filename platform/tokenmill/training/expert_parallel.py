"""Experts spread over ranks: rows travel to the rank that has their expert, and back."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tokenmill.kernels.onednn import OneDnnKernels
from tokenmill.model.decoder import Decoder
from tokenmill.training.parameters import is_expert


def keep_local_experts(decoder: Decoder, ranks: int) -> Iterator[nn.Parameter]:
    """Shrinks each stack of experts to one rank's share, and yields it."""
    for name, stack in list(decoder.named_parameters()):
        if is_expert(name):
            owner, _, attribute = name.rpartition(".")
            local = nn.Parameter(stack.new_empty(len(stack) // ranks, *stack.shape[1:]))
            setattr(decoder.get_submodule(owner), attribute, local)
            yield local


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradients[0], *ctx.reverse), None, None, None


class ExpertParallelKernels(OneDnnKernels):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def run_experts(
        self, rows: Tensor, choices: Tensor, gate: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        group, local = self._group, len(gate)
        outgoing = torch.bincount(choices, minlength=group.size() * local)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        sent, received = (counts.view(-1, local).sum(1).tolist() for counts in (outgoing, incoming))

        arrived = _AllToAll.apply(rows, sent, received, group)
        experts = torch.arange(len(incoming), device=rows.device) % local
        wanted, order = experts.repeat_interleave(incoming).sort(stable=True)
        results = super().run_experts(arrived.index_select(0, order), wanted, gate, up, down)
        return _AllToAll.apply(results.index_select(0, order.argsort()), received, sent, group)
