"""Turns kernel calls into a table of addresses and arguments, for a team to run."""

import functools
import hashlib
import logging
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from tokenmill.kernels.cpu.vector import BFLOAT16, FLOAT16, I32, I64, inlined

log = logging.getLogger(__name__)

Argument = Tensor | int | float

_DTYPES = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int64: types.int64,
    torch.int32: types.int32,
    torch.int16: types.int16,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
}


class Share(NamedTuple):
    """A kernel's first argument: how many rows are live, and which piece of the work to do."""

    rows: int
    piece: int
    pieces: int


@inlined
def portion(share: Share, count: int) -> range:
    """This piece's part of `range(count)`."""
    return range(count * share.piece // share.pieces, count * (share.piece + 1) // share.pieces)


@dataclass(frozen=True)
class Call:
    kernel: Any
    arguments: Sequence[Argument]
    rows: int  # for each row that the program is run with
    pieces: int
    pieces_per_row: int

    def words(self) -> list[int]:
        kinds, words = [], []
        for argument in self.arguments:
            if isinstance(argument, Tensor):
                assert argument.is_contiguous()
                kinds.append((argument.dtype, argument.ndim))
                words += [argument.data_ptr(), *argument.shape]
            elif isinstance(argument, float):
                kinds.append((torch.float32, 0))
                words += struct.unpack("i", struct.pack("f", argument))
            else:
                kinds.append((torch.int64, 0))
                words.append(argument)
        address = _entry_point(self.kernel, tuple(kinds)).address
        return [address, self.rows, self.pieces, self.pieces_per_row, *words]


def assemble(calls: Sequence[Call]) -> np.ndarray:
    """The table that a team runs. It holds addresses, so the calls must outlive it."""
    lines = [call.words() for call in calls]
    table = np.zeros((len(lines), max(map(len, lines))), np.int64)
    for row, line in zip(table, lines, strict=True):
        row[: len(line)] = line
    return table


_specializations: dict[str, tuple[Any, list[Any]]] = {}


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@functools.cache
def _entry_point(kernel: Any, kinds: tuple[tuple[torch.dtype, int], ...]) -> Any:
    """`kernel` behind one C signature, compiled for these argument types and cached on disk."""
    name = f"{kernel.__name__}_{hashlib.sha256(repr(kinds).encode()).hexdigest()[:12]}"
    # Numba keys its cache on what a function closes over, but watches only that function's file.
    key = f"{name} {_source_digest()}"
    _specializations[key] = (
        kernel,
        [
            types.Array(_DTYPES[dtype], ndim, "C") if ndim else _DTYPES[dtype]
            for dtype, ndim in kinds
        ],
    )

    def entry(words: int, rows: int, piece: int, pieces: int) -> None:
        _invoke(key, words, Share(rows, piece, pieces))

    # Its own index file: processes that add to a shared one can overwrite each other's entries.
    entry.__qualname__ = name
    compiled = numba.cfunc(types.none(*[types.int64] * 4), cache=True)(entry)
    if not compiled.cache_hits:
        _say_compiling()
    return compiled


@functools.cache
def _say_compiling() -> None:
    log.info("Compiling kernels for this processor. They are kept for the next time")


@intrinsic(prefer_literal=True)
def _invoke(typing: Any, key: Any, words: Any, share: Any) -> Any:
    """Rebuilds a kernel's arguments from the words of its call, and calls it."""
    kernel, kinds = _specializations[key.literal_value]
    callee = typing.resolve_value_type(kernel)
    callee_signature = typing.resolve_function_type(callee, (share, *kinds), {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = builder.inttoptr(arguments[1], I64.as_pointer())
        stream = (builder.load(builder.gep(start, [I64(index)])) for index in range(1 << 16))
        values = [arguments[2]]
        for kind in kinds:
            word = next(stream)
            if isinstance(kind, types.Array):
                word = _array_at(
                    context, builder, kind, word, [next(stream) for _ in range(kind.ndim)]
                )
            elif kind == types.float32:
                word = builder.bitcast(builder.trunc(word, I32), ir.FloatType())
            values.append(word)
        context.get_function(callee, callee_signature)(builder, values)

    return types.none(key, words, share), generate


def _array_at(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    element = context.get_data_type(kind.dtype)
    strides = [I64(context.get_abi_sizeof(element))]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    context.populate_array(
        array,
        data=builder.inttoptr(address, element.as_pointer()),
        shape=cgutils.pack_array(builder, shape),
        strides=cgutils.pack_array(builder, strides),
        itemsize=strides[-1],
        meminfo=None,
    )
    return array._getvalue()
