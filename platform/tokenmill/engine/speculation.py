"""Adds guessed tokens to a step, where that pays.

The model draws at each guessed position just as it would have later, and a guess is kept only if it
is what was drawn. So a request gets the same tokens, whatever the guesses.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

from tokenmill.engine.request import Chunk, Request
from tokenmill.engine.scheduler import Scheduler

_LONGEST_DRAFT = 15
_LEAST_GAIN = 1.02  # for each further guess


class Drafter(Protocol):
    cost: float  # of one round of guesses, as a share of a step

    def odds(self, request: Request) -> Iterator[float]:
        """For each guess in turn, the chance that it is right if those before it are."""

    def draft(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]: ...


class Speculation:
    def __init__(self, drafter: Drafter, scheduler: Scheduler, fixed_cost: int) -> None:
        """A step takes as long as `fixed_cost` tokens do, before it has any."""
        self._drafter, self._scheduler, self._fixed_cost = drafter, scheduler, fixed_cost
        self.drafted = 0

    def extend(self, batch: list[Chunk]) -> list[Chunk]:
        """Guesses take only the budget and the blocks that are left over."""
        rows, counts = sum(len(chunk.tokens) for chunk in batch), {}
        spare = self._scheduler.step_tokens - rows
        for request, start, tokens, _ in batch:
            if len(tokens) == 1 and start + 1 == len(request.tokens) and not request.steered:
                room = min(spare, request.max_length - start - 2, _LONGEST_DRAFT)
                count = self._best_count(request, room, rows, len(batch))
                if count and self._scheduler.pool.grow(request, start + 1 + count):
                    counts[request], spare = count, spare - count
        if not counts:
            return batch
        drafts = self._drafter.draft(counts)
        self.drafted += sum(counts.values())
        return [
            Chunk(request, start, tokens + drafts.get(request, []), picks + counts.get(request, 0))
            for request, start, tokens, picks in batch
        ]

    def _best_count(self, request: Request, room: int, rows: int, requests: int) -> int:
        """The count that gives the most tokens in a given time, if all requests were alike."""
        cost = float(self._fixed_cost + rows)
        each = requests + self._drafter.cost * (self._fixed_cost + requests)
        count, all_right, expected = 0, 1.0, 1.0
        for odds in self._drafter.odds(request):
            all_right *= odds
            if count >= room or 1 + all_right / expected < _LEAST_GAIN * (1 + each / cost):
                break
            count, expected, cost = count + 1, expected + all_right, cost + each
        return count
