"""Decides what each step computes. There are no phases: one token budget closes the gaps."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from tokenmill.engine.blocks import BlockPool
from tokenmill.engine.request import PENDING, Chunk, Output, Request, Score


class Scheduler:
    def __init__(self, pool: BlockPool, step_tokens: int, max_sequences: int) -> None:
        self.pool, self.step_tokens, self._max_sequences = pool, step_tokens, max_sequences
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, request: Request) -> None:
        request.ended = request.finish_reason is not None  # it may ask for no output at all
        if not request.ended:
            self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Also ends a request early. One that has already ended is ignored."""
        if not request.ended:
            request.ended = True
            (self.running if request.blocks else self.waiting).remove(request)
            self.pool.release(request)

    def schedule(self) -> list[Chunk]:
        """It may be called once more before a batch is recorded."""
        batch: list[Chunk] = []
        budget, seen = self.step_tokens, 0
        while budget and (seen < len(self.running) or self._admit()):
            request = self.running[seen]
            start = request.computed
            # A request's last token is never computed, as nothing follows it.
            end = min(max(len(request.tokens), start + 1), request.max_length - 1, start + budget)
            if not self.pool.grow(request, end):
                self._preempt_youngest()
                continue
            if end > start:
                picks = max(end - max(start, request.next_output - 1), 0)
                batch.append(Chunk(request, start, request.tokens[start:end] or [PENDING], picks))
                request.computed = end
                self.pool.publish(request)
            budget, seen = budget - (end - start), seen + 1
        return batch

    def record(
        self, batch: Sequence[Chunk], tokens: Iterable[int], scores: Mapping[int, Score]
    ) -> list[Output]:
        """`tokens` has an entry for each pick, and `scores` for some, by their number."""
        picks = ((chunk, position) for chunk in batch for position in chunk.picked)
        outputs = []
        for number, ((chunk, position), token) in enumerate(zip(picks, tokens, strict=True)):
            request, before = chunk.request, chunk.tokens[position - 1 - chunk.start]
            # Dropped: a pick that follows a wrong draft, or that a preemption repeated.
            if request.ended or position != request.next_output:
                continue
            if before not in (request.tokens[position - 1], PENDING):
                continue
            if position == len(request.tokens):
                request.tokens.append(token)
                if position > chunk.picked.start:  # after a draft that proved right
                    request.computed = max(request.computed, position)
            request.next_output += 1
            reason = request.finish_reason
            outputs.append(Output(request, position, token, reason, scores.get(number)))
            if reason and request.heir:
                self._hand_over(request, request.heir)
            elif reason:
                self.remove(request)
        return outputs

    def _hand_over(self, request: Request, heir: Request) -> None:
        """The two have the same tokens before the heir's first output."""
        line = self.running if request.blocks else self.waiting
        line[line.index(request)] = heir
        heir.blocks, heir.computed = request.blocks, min(request.computed, heir.next_output - 1)
        request.blocks, request.ended = [], True

    def _admit(self) -> bool:
        has_seat = self.waiting and len(self.running) < self._max_sequences
        if not (has_seat and self.pool.admit(self.waiting[0])):
            return False
        request = self.waiting.popleft()
        self.running.append(request)
        if request.cached is None:
            request.cached = request.computed
        return True

    def _preempt_youngest(self) -> None:
        """It keeps its tokens and computes them again, so the oldest request always finishes."""
        request = self.running.pop()
        self.pool.release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1
