"""Scores several endings of one context, and computes each token that they share only once.

The prefix cache shares whole blocks, and most questions are shorter than one. So the endings run
one after another, in sorted order, each in the blocks of the one before.
"""

import itertools
import operator
from collections.abc import Callable, Sequence

from tokenmill.engine.request import Output, Request, Score

Endings = tuple[Sequence[int], Sequence[Sequence[int]]]  # a context, and what may follow it


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, a, b)))


class Relay:
    def __init__(
        self,
        context: Sequence[int],
        endings: Sequence[Sequence[int]],
        request_for: Callable[[list[int]], Request],
    ) -> None:
        self._endings = [tuple(ending) for ending in endings]
        # For each ending in turn: how many scores it takes from the one before, and its own.
        self._parts: dict[tuple[int, ...], tuple[int, list[Score]]] = {}
        self._own: dict[Request, list[Score]] = {}
        for before, ending in itertools.pairwise([(), *sorted(set(self._endings))]):
            request = request_for([*context, *ending])
            shared = shared_length(before, ending)
            request.next_output = len(context) + shared
            self._parts[ending] = shared, self._own.setdefault(request, []) if ending else []
        self.requests = list(self._own)  # the first is to be run, and the others follow it
        for request, heir in itertools.pairwise(self.requests):
            request.heir, request.shareable = heir, len(context) - 1

    def add(self, output: Output) -> None:
        assert output.score
        self._own[output.request].append(output.score)

    def scores(self) -> list[list[Score]]:
        whole: dict[tuple[int, ...], list[Score]] = {}
        before: list[Score] = []
        for ending, (shared, own) in self._parts.items():
            before = whole[ending] = before[:shared] + own
        return [whole[ending] for ending in self._endings]
