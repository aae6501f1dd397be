"""The register tile: the inner loop of every matrix product on the CPU.

Each output sums its terms in one fixed order whatever the tile's height, so a row's result does
not depend on the batch it is in.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmill.kernels.cpu.vector import (
    CPU_FEATURES,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Array,
    broadcast,
    call_llvm,
    indices,
    kernel,
    lanes_of,
    multiply_add,
    widen,
)
from tokenmill.kernels.rounding import GROUP

TILE_ROWS = 8 if LANES == 32 else 4  # sums fill half of the registers
_INTS = lanes_of(I32)
_PAIRS = ir.VectorType(I16, 2 * LANES)


def _add_pair_products(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """sums[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1], from int16 to int32."""

    def pick(vector: Any, lanes: range) -> Any:
        return builder.shuffle_vector(vector, vector, indices(lanes))

    if "avx2" not in CPU_FEATURES:
        wide = ir.VectorType(I32, 2 * LANES)
        products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
        even, odd = (pick(products, range(first, 2 * LANES, 2)) for first in (0, 1))
        return builder.add(sums, builder.add(even, odd))

    halves, register = [], ir.VectorType(I32, LANES // 2)
    for half in (0, 1):
        operands = [pick(pairs, range(half * LANES, (half + 1) * LANES)) for pairs in (a, b)]
        before = pick(sums, range(half * LANES // 2, (half + 1) * LANES // 2))
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 32 else "llvm.x86.avx2.pmadd.wd"
        halves.append(builder.add(before, call_llvm(builder, name, register, *operands)))
    return builder.shuffle_vector(*halves, indices(range(LANES)))


class _Matrix:
    """A numba matrix whose rows are contiguous."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.builder, self.dtype, self.data = builder, kind.dtype, array.data
        self.element = context.get_data_type(kind.dtype)
        self.itemsize = context.get_abi_sizeof(self.element)
        self.rows = builder.extract_value(array.shape, 0)
        self.stride = builder.extract_value(array.strides, 0)

    def row(self, index: Any, element: Any, skip_bytes: int = 0) -> Any:
        offset = self.builder.add(self.builder.mul(index, self.stride), I64(skip_bytes))
        start = self.builder.bitcast(self.data, cgutils.voidptr_t)
        return self.builder.bitcast(self.builder.gep(start, [offset]), element.as_pointer())


def _float_factors(builder: Any, w: _Matrix, line: Any) -> Iterator[tuple[Any, Any]]:
    """(index into a row of x, weights) for each product that a line of `w` takes part in."""
    yield line, widen(builder, builder.load(w.row(line, lanes_of(w.element)), align=1), w.dtype)


def _int8_factors(builder: Any, w: _Matrix, line: Any) -> Iterator[tuple[Any, Any]]:
    stored = builder.load(w.row(line, ir.VectorType(I8, 2 * LANES)), align=1)
    yield line, builder.sext(stored, _PAIRS)


def _int4_factors(builder: Any, w: _Matrix, line: Any) -> Iterator[tuple[Any, Any]]:
    steps = builder.load(w.row(line, lanes_of(I8)), align=1)
    twice = builder.shuffle_vector(steps, steps, indices(i // 2 for i in range(2 * LANES)))
    steps = builder.sext(twice, _PAIRS)
    for pair in range(GROUP // 2):
        words = builder.load(w.row(line, _PAIRS, LANES + pair // 4 * 4 * LANES), align=1)
        on_top = builder.shl(words, _PAIRS([pair % 4 * 4] * 2 * LANES))
        levels = builder.ashr(on_top, _PAIRS([12] * 2 * LANES))
        yield builder.add(builder.mul(line, I64(GROUP // 2)), I64(pair)), builder.mul(levels, steps)


def _emit_tile(
    builder: Any, out: _Matrix, x: _Matrix, w: _Matrix, keep: Any, ahead: Any, height: int
) -> None:
    integer = x.dtype == types.int16
    if not integer:
        factors, line_bytes = _float_factors, w.itemsize * LANES
    elif w.dtype == types.int8:
        factors, line_bytes = _int8_factors, 2 * LANES
    else:
        factors, line_bytes = _int4_factors, (1 + GROUP // 2) * LANES
    sums = []
    for row in range(height):
        if integer:
            start = _INTS(None)
        else:
            before = builder.load(out.row(I64(row), FLOATS), align=4)
            start = builder.select(keep, before, FLOATS(None))
        sums.append(cgutils.alloca_once_value(builder, start))

    with cgutils.for_range(builder, w.rows) as loop:
        for offset in range(0, line_bytes, 64):
            later = builder.gep(w.row(loop.index, I8, offset), [ahead])
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), later, I32(0), I32(3), I32(1))
        for index, weights in factors(builder, w, loop.index):
            for row, slot in enumerate(sums):
                # One fp32, or two int16 read as one word.
                inputs = x.row(I64(row), I32 if integer else x.element)
                factor = broadcast(builder, builder.load(builder.gep(inputs, [index]), align=2))
                if integer:
                    pairs = builder.bitcast(factor, _PAIRS)
                    after = _add_pair_products(builder, pairs, weights, builder.load(slot))
                else:
                    after = multiply_add(builder, factor, weights, builder.load(slot))
                builder.store(after, slot)

    for row, slot in enumerate(sums):
        result = builder.sitofp(builder.load(slot), FLOATS) if integer else builder.load(slot)
        builder.store(result, out.row(I64(row), FLOATS), align=4)


@intrinsic
def _tile(typing: Any, out: Any, x: Any, w: Any, keep: Any, ahead: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        results, inputs, weights = (
            _Matrix(context, builder, kind, value)
            for kind, value in zip((out, x, w), arguments, strict=False)
        )
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", inputs.rows, I64(height))):
                _emit_tile(builder, results, inputs, weights, arguments[3], arguments[4], height)

    return types.none(out, x, w, types.boolean, types.int64), generate


@kernel
def multiply(out: Array, x: Array, w: Array, keep: bool, ahead: int) -> None:
    """out[:len(x), :LANES] = x @ w[:, :LANES], for up to TILE_ROWS rows of x.

    If `x` is fp32, `keep` adds to what `out` held. If it is int16, `w` is a panel of integers.
    What lies `ahead` bytes past `w` is fetched meanwhile.
    """
    _tile(out, x, w, keep, ahead)
