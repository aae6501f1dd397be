"""Picks each request's next token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenmill.engine.scheduler import Chunk
from tokenmill.kernels.interface import Draws, Kernels

_GREEDY_BELOW = 1e-6
_SMALLEST_TOP_P = 1e-9  # keeps the best token alone
_LARGEST_UNIFORM = 1 - 2**-24  # in fp32


class Sampler:
    def __init__(self, kernels: Kernels, vocabulary: int) -> None:
        self._kernels, self._vocabulary = kernels, vocabulary

    def sample(self, logits: Tensor, batch: Sequence[Chunk]) -> list[int]:
        requests = [chunk.request for chunk in batch if chunk.samples]
        if not requests:
            return []
        params = [request.params for request in requests]
        draws = Draws(
            torch.tensor(
                [p.temperature if p.temperature >= _GREEDY_BELOW else 0.0 for p in params]
            ),
            torch.tensor([max(p.top_k, 0) for p in params]),
            torch.tensor([max(p.top_p, _SMALLEST_TOP_P) for p in params]),
            torch.tensor([min(request.random.random(), _LARGEST_UNIFORM) for request in requests]),
        )
        return self._kernels.sample(logits, self._vocabulary, draws).tolist()
