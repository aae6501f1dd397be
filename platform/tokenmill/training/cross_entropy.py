"""The output head and its loss, a slice of tokens at a time: the full logits never exist."""

from typing import Any

import torch
from torch import Tensor

from tokenmill.data.packing import NO_LABEL
from tokenmill.kernels.onednn import matmul
from tokenmill.training.execution import logit_rows


def cross_entropy_sum(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return _CrossEntropy.apply(hidden, weight, labels, torch.is_grad_enabled())


class _CrossEntropy(torch.autograd.Function):
    """Gradients are made in the forward pass, while each slice of logits is still there."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, learn: bool) -> Tensor:
        rows = logit_rows(len(weight), hidden.is_cuda)
        loss = torch.zeros((), device=hidden.device)
        if learn:
            by_hidden, by_weight = torch.empty_like(hidden), torch.zeros_like(weight)
            ctx.save_for_backward(by_hidden, by_weight)
        for start in range(0, len(hidden), rows):
            states, targets = hidden[start : start + rows], labels[start : start + rows, None]
            counted, targets = targets != NO_LABEL, targets.clamp(min=0)
            log_probabilities = matmul(states, weight.T).log_softmax(-1, dtype=torch.float32)
            loss -= (log_probabilities.gather(1, targets) * counted).sum()
            if learn:
                errors = log_probabilities.exp_().scatter_add_(1, targets, -counted.float())
                errors = errors.to(weight.dtype)
                torch.mul(matmul(errors, weight), counted, out=by_hidden[start : start + rows])
                by_weight += matmul(errors.T, states * counted)
        return loss

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        by_hidden, by_weight = ctx.saved_tensors
        return by_hidden * gradients[0], by_weight * gradients[0], None, None
