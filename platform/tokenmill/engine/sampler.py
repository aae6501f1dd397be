"""Picks each request's next tokens."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from tokenmill.engine.request import Chunk, Request, Score
from tokenmill.engine.steering import steer
from tokenmill.engine.transfer import download, upload
from tokenmill.kernels.interface import Draws, Kernels

_GREEDY_BELOW = 1e-6
_SMALLEST_TOP_P = 1e-9  # keeps the best token alone
_KEY_STRIDE = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, so that keys spread evenly

Scores = Callable[[], dict[int, Score]]  # by row. Calling it waits for the device


class Picks:
    """A batch's tokens, which the device may still be drawing."""

    def __init__(self, batch: Sequence[Chunk], tokens: Tensor, scores: Scores = dict) -> None:
        self.batch, self.on_device = batch, tokens
        self.tokens, self.scores = download(tokens), scores

    def last_rows(self) -> dict[Request, int]:
        ends = itertools.accumulate(chunk.picks for chunk in self.batch)
        return {chunk.request: end - 1 for chunk, end in zip(self.batch, ends, strict=True)}


class Sampler:
    def __init__(self, kernels: Kernels, vocabulary: int) -> None:
        self._kernels, self._vocabulary = kernels, vocabulary

    def sample(self, logits: Tensor, batch: Sequence[Chunk]) -> Picks:
        rows = [(chunk.request, position) for chunk in batch for position in chunk.picked]
        if not rows:
            return Picks(batch, logits.new_empty(0))
        scored = {n: r.alternatives for n, (r, _) in enumerate(rows) if r.alternatives is not None}
        if scored:  # now, because steering changes the logits
            wanted = upload(np.array(list(scored)), logits.device)
            logprobs = logits[wanted, : self._vocabulary].float().log_softmax(-1)
        steered = [(n, r) for n, (r, at) in enumerate(rows) if r.steered and at == len(r.tokens)]
        steer(self._kernels, logits, steered)

        columns = zip(*(_draw(*row) for row in rows), strict=True)
        kinds = np.float32, np.int64, np.float32, np.float32, np.int64
        draws = (
            upload(np.array(*pair), logits.device) for pair in zip(columns, kinds, strict=True)
        )
        tokens = self._kernels.sample(logits, self._vocabulary, Draws(*draws))
        if not scored:
            return Picks(batch, tokens)
        known = [r.tokens[position] if position < len(r.tokens) else -1 for r, position in rows]
        given = upload(np.array(known), logits.device)
        tokens = given.where(given >= 0, tokens)
        return Picks(batch, tokens, _scores(logprobs, tokens[wanted], scored))


def _scores(logprobs: Tensor, tokens: Tensor, alternatives: dict[int, int]) -> Scores:
    best = logprobs.topk(min(max(alternatives.values()), logprobs.shape[1]))
    own = logprobs.gather(1, tokens[:, None])[:, 0]
    columns = [download(column) for column in (tokens, own, best.indices, best.values)]

    def read() -> dict[int, Score]:
        lines = zip(alternatives.items(), *(column() for column in columns), strict=True)
        return {
            row: Score(token, logprob, list(zip(ids, values, strict=True))[:count])
            for (row, count), token, logprob, ids, values in lines
        }

    return read


def _draw(request: Request, position: int) -> tuple[float, int, float, float, int]:
    params = request.params
    return (
        params.temperature if params.temperature >= _GREEDY_BELOW else 0,
        max(params.top_k, 0),
        max(params.top_p, _SMALLEST_TOP_P),
        params.min_p,
        (request.key + position * _KEY_STRIDE) % 2**63,
    )
