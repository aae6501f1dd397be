"""Muon for hidden matrices and AdamW for the rest, on the flat partitions that ZeRO hands over."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tokenmill.training.config import TrainSection
from tokenmill.training.fragments import Fragment
from tokenmill.training.muon import Orthogonalizer
from tokenmill.training.parameters import Role
from tokenmill.training.ranks import Ranks

ADAM_BETAS, ADAM_EPS = (0.9, 0.95), 1e-10
MUON_MOMENTUM = 0.95


class ShardedOptimizer(torch.optim.Optimizer):
    """ZeRO clips the raw gradient, then calls `step` once for each flat partition."""

    def __init__(self, groups: list[dict[str, Any]], train: TrainSection) -> None:
        """Each group has `params` and a `role`."""
        super().__init__(groups, {"lr": 0.0})
        self._train = train
        self._orthogonalizers: dict[Tensor, Orthogonalizer] = {}
        self.updates = 0  # those applied before this one
        self.rate_share = 1.0
        self.accepts: Callable[[], bool] = lambda: True

    def allocate(
        self, fragments: Mapping[str, Fragment], roles: Mapping[str, Role], ranks: Ranks
    ) -> None:
        """Creates all state now, so that a checkpoint can be loaded into it."""
        names_in = defaultdict(list)
        for name, fragment in fragments.items():
            names_in[fragment.master].append(name)
        for master, names in names_in.items():
            kinds = ["mean", "mean_square"]
            if self._train.optimizer == "muon" and roles[names[0]] == "hidden":
                kinds = ["momentum"]
                self._orthogonalizers[master] = Orthogonalizer([fragments[n] for n in names], ranks)
            self.state[master] = {kind: torch.zeros_like(master) for kind in kinds}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if not self.accepts():
            return
        train = self._train
        peak = {
            "hidden": train.learning_rate,
            "embedding": train.embedding_rate,
            "head": train.head_rate,
        }
        for group in self.param_groups:
            rate = peak[group["role"]] * self.rate_share
            decay = train.weight_decay if group["role"] == "hidden" else 0.0
            for master in group["params"]:
                update = self._muon if master in self._orthogonalizers else self._adamw
                update(master, master.grad, rate, decay)

    def _muon(self, master: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        momentum = self.state[master]["momentum"].lerp_(gradient, 1 - MUON_MOMENTUM)
        update = gradient.lerp_(momentum, MUON_MOMENTUM)  # Nesterov
        self._orthogonalizers[master](update.view(-1))
        master.mul_(1 - rate * decay).sub_(update, alpha=rate)

    def _adamw(self, master: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        state = self.state[master]
        adamw(
            [master],
            [gradient],
            [state["mean"]],
            [state["mean_square"]],
            [],
            [torch.full((), float(self.updates), device=master.device)],
            fused=True,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=rate,
            weight_decay=decay,
            eps=ADAM_EPS,
            maximize=False,
        )
