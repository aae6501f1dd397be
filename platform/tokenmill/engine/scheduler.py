"""Decides what each step computes. There are no phases: one token budget closes the gaps."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.engine.blocks import BlockPool
from tokenmill.engine.request import Output, Request


class Chunk(NamedTuple):
    request: Request
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.request.tokens)


class Scheduler:
    def __init__(self, pool: BlockPool, step_tokens: int, max_sequences: int) -> None:
        self.pool, self._step_tokens, self._max_sequences = pool, step_tokens, max_sequences
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Also ends a request early. One that has already finished is ignored."""
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)
        self.pool.release(request)

    def schedule(self) -> list[Chunk]:
        batch: list[Chunk] = []
        budget = self._step_tokens
        while budget and (len(batch) < len(self.running) or self._admit()):
            request = self.running[len(batch)]
            if not self.pool.grow(request):
                self._preempt_youngest()
                continue
            end = min(len(request.tokens), request.computed + budget)
            batch.append(Chunk(request, request.computed, end))
            budget -= end - request.computed
        return batch

    def record(self, batch: Sequence[Chunk], tokens: Sequence[int]) -> list[Output]:
        """`tokens` has one entry for each chunk that samples."""
        sampled = [chunk.request for chunk in batch if chunk.samples]
        for chunk in batch:
            chunk.request.computed = chunk.end
        outputs = []
        for request, token in zip(sampled, tokens, strict=True):
            request.tokens.append(token)
            outputs.append(Output(request, token, request.finish_reason))
            if request.finish_reason:
                self.remove(request)
        return outputs

    def _admit(self) -> bool:
        has_seat = self.waiting and len(self.running) < self._max_sequences
        if not (has_seat and self.pool.grow(self.waiting[0])):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _preempt_youngest(self) -> None:
        """It keeps its tokens and computes them again, so the oldest request always finishes."""
        request = self.running.pop()
        self.pool.release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1
