"""Runs a table of kernel calls on a team of threads, without returning to Python in between.

A call is cut into pieces that threads claim as they come free. So a thread that starts late, or
that the system lends to the HTTP server, holds up no more than the piece it has.
"""

import queue
import threading
import weakref
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenmill.kernels.cpu.vector import I32, I64, Array, call_llvm

_ADDRESS, _ROWS, _PIECES, _PIECES_PER_ROW, _ARGUMENTS = range(5)  # the columns of a call
_SPINS_BEFORE_YIELD = 2000
# About a millisecond, which spans the Python between two steps. Waking from sleep is slower.
_YIELDS_BEFORE_SLEEP = 3000


class Team:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._runs = np.zeros(8, np.int64)  # the first counts the runs begun
        self._inboxes = [queue.SimpleQueue[Any]() for _ in range(threads - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=_help, args=[inbox], name="kernels", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, table: np.ndarray, rows: int) -> None:
        # Fresh counters: a helper that wakes after the end finds nothing to claim in its own.
        job = table, rows, np.zeros((len(table), 16), np.int64), self._runs, int(self._runs[0]) + 1
        if len(table) > 1 or rows * table[0, _ROWS] * table[0, _PIECES_PER_ROW] > 1:
            for inbox in self._inboxes:
                inbox.put(job)
            _work(*job, True)
        else:
            _work(table, rows, job[2], np.zeros(1, np.int64), 0, True)


def _help(inbox: queue.SimpleQueue[Any]) -> None:
    while job := inbox.get():
        _work(*job, False)


@numba.njit(nogil=True, cache=True)
def _work(table: Array, rows: int, progress: Array, runs: Array, run: int, leads: bool) -> None:
    if leads:  # only now, when the GIL is free for the helpers to fetch their job
        _increment(runs)
    for index in range(len(table)):
        call, claimed, finished = table[index], progress[index, :8], progress[index, 8:]
        live = rows * call[_ROWS]
        pieces = min(call[_PIECES], live * call[_PIECES_PER_ROW])
        piece = _increment(claimed)
        while piece < pieces:
            _call_address(call[_ADDRESS], call[_ARGUMENTS:].ctypes.data, live, piece, pieces)
            _increment(finished)
            piece = _increment(claimed)
        spins = 0
        while _observe(finished) < pieces:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                _yield_core()
    for _ in range(0 if leads else _YIELDS_BEFORE_SLEEP):
        if _observe(runs) > run:
            break
        _yield_core()


@intrinsic
def _increment(typing: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", data, I64(1), "acq_rel")

    return types.int64(counter), generate


@intrinsic
def _observe(typing: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.load_atomic(data, "acquire", 8)

    return types.int64(counter), generate


@intrinsic
def _yield_core(typing: Any) -> Any:
    return types.int32(), lambda context, builder, *_: call_llvm(builder, "sched_yield", I32)


@intrinsic
def _call_address(typing: Any, address: Any, words: Any, rows: Any, piece: Any, pieces: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer()
        builder.call(builder.inttoptr(arguments[0], function), arguments[1:])

    return types.none(*[types.int64] * 5), generate
