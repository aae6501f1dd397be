"""Replays small steps as CUDA graphs, as launching their kernels takes longer than they run."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_MOST_ROWS = 256


def _padded(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 16 else rows + -rows % 16


class Graphs:
    """A graph is recorded for each padded size, the first time that it is needed."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        self._function, self._inputs = function, inputs
        self._replays: dict[int, Callable[[], Tensor]] = {}
        # Shared, as a result need last only until the next run.
        self._pool = torch.cuda.graph_pool_handle() if inputs[0].is_cuda else None

    def __call__(self, rows: int) -> Tensor:
        if rows > _MOST_ROWS:
            return self._run(rows)
        size = min(_padded(rows), len(self._inputs[0]))
        if size > rows:
            for tensor in self._inputs:
                tensor[rows:size].zero_()
        if size not in self._replays:
            self._replays[size] = self._record(size)
        return self._replays[size]()[:rows]

    def _run(self, rows: int) -> Tensor:
        return self._function(*(tensor[:rows] for tensor in self._inputs))

    def _record(self, rows: int) -> Callable[[], Tensor]:
        if self._pool is None:  # under Triton's interpreter
            return functools.partial(self._run, rows)
        self._run(rows)  # packs weights and compiles kernels, which a graph must not hold
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            output = self._run(rows)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
