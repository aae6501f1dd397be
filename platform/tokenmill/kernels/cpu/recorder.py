"""Collects kernel calls and lends them buffers, or runs them at once outside a recording."""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenmill.kernels.cpu.program import Argument, Call, assemble
from tokenmill.kernels.cpu.team import Team

# Python that runs between two kernels, given the number of live rows.
Interlude = Callable[[int], object]


class Recorder:
    def __init__(self, threads: int) -> None:
        self.team = Team(threads)
        self._calls: list[Call | Interlude] | None = None
        self._capacity = 1
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self._lent: dict[int, Tensor] = {}

    def buffer(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Uninitialised memory. A recording reuses it once the model drops its last view."""
        if self._calls is None:
            return torch.empty(shape, dtype=dtype)
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        memory = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        loan = memory.numpy()
        weakref.finalize(loan, free.append, memory)
        tensor = torch.from_numpy(loan).view(dtype).view(shape)
        self._lent[memory.data_ptr()] = memory
        return tensor

    def call(
        self,
        kernel: Any,
        *arguments: Argument,
        rows: int,
        pieces: int | None = None,
        pieces_per_row: int = 1,
    ) -> None:
        """By default a call is split by rows, into one piece for each thread."""
        held = [self._without_loan(a) if isinstance(a, Tensor) else a for a in arguments]
        call = Call(
            kernel, held, rows // self._capacity, pieces or self.team.threads, pieces_per_row
        )
        if self._calls is None:
            self.team.run(assemble([call]), 1)
        else:
            self._calls.append(call)

    def in_place(self, x: Tensor, change: Callable[[Tensor], object]) -> None:
        if self._calls is None:
            change(x)
        else:
            held = self._without_loan(x)
            self._calls.append(lambda rows: change(held[:rows]))

    def record(self, function: Callable[..., Tensor], *inputs: Tensor) -> "Recording":
        self._calls, self._capacity = [], len(inputs[0])
        try:
            output = function(*inputs)
            return Recording(self.team, self._calls, output)
        finally:
            self._calls, self._capacity = None, 1
            self._free, self._lent = defaultdict(list), {}

    def _without_loan(self, argument: Tensor) -> Tensor:
        """The same memory, held in a way that does not keep it from being lent again."""
        memory = self._lent.get(argument.untyped_storage().data_ptr())
        if memory is None:
            return argument
        typed = memory.view(argument.dtype)
        return typed.as_strided(argument.shape, argument.stride(), argument.storage_offset())


class Recording:
    def __init__(self, team: Team, calls: list[Any], output: Tensor) -> None:
        self._calls, self._output = calls, output
        self._parts: list[Interlude] = []
        for are_kernels, group in itertools.groupby(calls, lambda call: isinstance(call, Call)):
            run = list(group)
            self._parts += [partial(team.run, assemble(run))] if are_kernels else run

    def __call__(self, rows: int) -> Tensor:
        assert rows <= self._output.shape[0]
        for part in self._parts:
            part(rows)
        return self._output[:rows]
