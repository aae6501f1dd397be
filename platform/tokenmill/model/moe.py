"""A dropless top-k mixture of experts."""

import torch
from torch import Tensor, nn

from tokenmill.kernels.interface import Kernels, Routing
from tokenmill.model.config import ModelConfig


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        experts, width, inner = config.experts, config.width, config.mlp_width
        self.router = nn.Linear(width, experts, bias=False)
        # Stacked, so an idle expert still has a gradient: ZeRO goes wrong on a missing one.
        self.gate = nn.Parameter(torch.empty(experts, inner, width))
        self.up = nn.Parameter(torch.empty(experts, inner, width))
        self.down = nn.Parameter(torch.empty(experts, width, inner))

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        top_k, normalize = self.config.experts_per_token, self.config.normalize_routing
        routing = self.kernels.route(x, self.router, top_k, normalize)
        return self.kernels.mix_experts(x, routing, self.gate, self.up, self.down), routing


def balance_loss(routing: Routing, present: Tensor) -> Tensor:
    """The Switch Transformer balance loss of each packed row: 1 when its experts share evenly.

    `present` [rows, length] is False at padding. Each row is judged alone, so the loss does not
    depend on how rows are split over micro-batches and workers.
    """
    probabilities = routing.logits.float().softmax(-1)
    experts, top_k = probabilities.shape[1], routing.choices.shape[1]
    chosen = torch.zeros_like(probabilities).scatter_(1, routing.choices, 1 / top_k)
    share = (present / present.sum(1, keepdim=True).clamp(min=1)).unsqueeze(-1)
    load, importance = (
        (per_token.view(*present.shape, experts) * share).sum(1)
        for per_token in (chosen, probabilities)
    )
    return experts * (load * importance).sum(-1)


def router_z_loss(routing: Routing, present: Tensor) -> Tensor:
    """Summed over tokens. It keeps the router's logits small, where bf16 is precise."""
    return (routing.logits.float().logsumexp(-1).square() * present.flatten()).sum()


def expert_tokens(routing: Routing, present: Tensor) -> Tensor:
    """How many tokens each expert received."""
    counts = torch.zeros(routing.logits.shape[1], device=present.device)
    taken = present.view(-1, 1).expand_as(routing.choices).float()
    return counts.index_add_(0, routing.choices.flatten(), taken.flatten())
