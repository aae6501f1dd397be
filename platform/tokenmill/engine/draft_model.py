"""Guesses with a smaller model, whose cache has the same block ids as the larger one's."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import Chunk, Request
from tokenmill.engine.runner import Runner
from tokenmill.engine.sampler import Sampler
from tokenmill.kernels.interface import BLOCK_TOKENS
from tokenmill.model.decoder import Decoder

_FIRST_ODDS = 0.7
_LEARNING_RATE = 0.08
_RECOVERY_RATE = 0.004  # without guesses there is no evidence, so hope slowly returns
_LEAST_COST = 0.05  # Python's part of a step


@dataclass
class _Progress:
    blocks: list[int]  # the request's own list, which a preemption replaces
    computed: int
    odds: float = _FIRST_ODDS
    guesses: list[int] = field(default_factory=list)  # for the tokens from `computed` on


class DraftModel:
    def __init__(
        self, decoder: Decoder, blocks: int, options: EngineOptions, vocabulary: int, cost: float
    ) -> None:
        self.cost, self._context = max(cost, _LEAST_COST), decoder.config.context
        self._runner, self._step_tokens = Runner(decoder, blocks, options), options.step_tokens
        self._sampler = Sampler(decoder.kernels, vocabulary)
        self._progress: WeakKeyDictionary[Request, _Progress] = WeakKeyDictionary()
        self._digests: dict[int, bytes] = {}  # of the full blocks that this model has computed

    def odds(self, request: Request) -> Iterator[float]:
        progress = self._progress.get(request)
        if progress is None or progress.blocks is not request.blocks:
            progress = self._progress[request] = _Progress(request.blocks, self._cached(request))
        if not progress.guesses:
            progress.odds += _RECOVERY_RATE * (_FIRST_ODDS - progress.odds)
        pairs = zip(progress.guesses, request.tokens[progress.computed :], strict=False)
        for number, (guess, token) in enumerate(pairs, start=1):
            progress.odds += _LEARNING_RATE * ((guess == token) - progress.odds)
            if guess != token:
                break
            progress.computed += number < len(progress.guesses)  # the last was never fed back
        progress.guesses = []
        return itertools.repeat(progress.odds, self._context - len(request.tokens))

    def draft(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        batch = [self._catch_up(request, self._step_tokens // len(counts)) for request in counts]
        while batch:
            guesses = self._sampler.sample(self._runner.forward(batch), batch).tokens()
            following = []
            for chunk, guess in zip(batch, guesses, strict=True):
                made = self._progress[chunk.request].guesses
                made.append(guess)
                if len(made) < counts[chunk.request]:
                    following.append(Chunk(chunk.request, chunk.end, [guess], 1))
            batch = following
        return {request: self._progress[request].guesses for request in counts}

    def _cached(self, request: Request) -> int:
        pairs = zip(request.blocks, request.digests, strict=False)
        same = itertools.takewhile(lambda pair: self._digests.get(pair[0]) == pair[1], pairs)
        return len(list(same)) * BLOCK_TOKENS

    def _catch_up(self, request: Request, budget: int) -> Chunk:
        """Computes a request's tokens, but for up to `budget` last ones, which it returns."""
        progress, tokens = self._progress[request], request.tokens
        start = min(progress.computed, len(tokens) - 1)
        for index in range(start // BLOCK_TOKENS, len(request.digests)):
            self._digests[request.blocks[index]] = request.digests[index]
        while len(tokens) - start > budget:
            end = min(start + self._step_tokens, len(tokens) - 1)
            self._runner.forward([Chunk(request, start, tokens[start:end], 0)])
            start = end
        progress.computed = len(tokens)
        return Chunk(request, start, tokens[start:], 1)
