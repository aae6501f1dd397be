"""The output head and its loss, a slice of tokens at a time: the full logits never exist."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokenmill.data.packing import NO_LABEL
from tokenmill.kernels.onednn import matmul
from tokenmill.training.execution import logit_rows


def cross_entropy_sum(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return _CrossEntropy.apply(hidden, weight, labels, torch.is_grad_enabled())


def token_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """For a loss that weighs each token in its own way, at the cost of making the logits twice."""
    return _TokenLogprobs.apply(hidden, weight, labels)


def _slices(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each with the log-probabilities of all tokens."""
    rows = logit_rows(len(weight), hidden.is_cuda)
    for part in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
        yield part, matmul(hidden[part], weight.T).log_softmax(-1, dtype=torch.float32)


def _losses_and_gradients(
    hidden: Tensor, weight: Tensor, labels: Tensor, scales: Tensor, learn: tuple[bool, bool]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each token's cross-entropy, and the gradients of their sum weighted by `scales`."""
    losses = torch.empty(len(hidden), device=hidden.device)
    by_hidden, by_weight = torch.empty_like(hidden) if learn[0] else None, None
    for part, log_probabilities in _slices(hidden, weight):
        targets, own = labels[part, None], scales[part, None].to(hidden.dtype)
        losses[part] = -log_probabilities.gather(1, targets)[:, 0]
        if any(learn):
            errors = log_probabilities.exp_().scatter_add_(
                1, targets, -torch.ones_like(own).float()
            )
            errors = errors.to(weight.dtype)
        if by_hidden is not None:
            torch.mul(matmul(errors, weight), own, out=by_hidden[part])
        if learn[1]:
            more = matmul(errors.T, hidden[part] * own)
            by_weight = more.contiguous() if by_weight is None else by_weight.add_(more)
    if learn[1] and by_weight is None:  # ZeRO goes wrong on a missing gradient
        by_weight = torch.zeros_like(weight)
    return losses, by_hidden, by_weight


class _CrossEntropy(torch.autograd.Function):
    """Gradients are made in the forward pass, while each slice of logits is still there."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, learn: bool) -> Tensor:
        counted, wanted = labels != NO_LABEL, (learn, learn and weight.requires_grad)
        losses, *ctx.gradients = _losses_and_gradients(
            hidden, weight, labels.clamp(min=0), counted, wanted
        )
        return (losses * counted).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        own = vars(ctx).pop("gradients")
        return *(part if part is None else part.mul_(gradients[0]) for part in own), None, None


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        return -_losses_and_gradients(hidden, weight, labels, labels, (False, False))[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        wanted = True, weight.requires_grad
        return *_losses_and_gradients(hidden, weight, labels, -gradients[0], wanted)[1:], None
