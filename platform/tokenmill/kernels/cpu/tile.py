"""The register tile: the inner loop of every matrix product on the CPU.

Each output sums its terms in one fixed order whatever the tile's height, so a row's result does
not depend on the batch it is in.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmill.kernels.cpu.vector import (
    CPU_FEATURES,
    FLOATS,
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

TILE_ROWS = 8 if LANES == 32 else 4  # sums fill half of the registers
_PREFETCH_BYTES = 4096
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
        self.rows = builder.extract_value(array.shape, 0)
        self.stride = builder.extract_value(array.strides, 0)

    def row(self, index: Any, element: Any, skip_bytes: int = 0) -> Any:
        offset = self.builder.add(self.builder.mul(index, self.stride), I64(skip_bytes))
        start = self.builder.bitcast(self.data, cgutils.voidptr_t)
        return self.builder.bitcast(self.builder.gep(start, [offset]), element.as_pointer())


def _emit_tile(builder: Any, out: _Matrix, x: _Matrix, w: _Matrix, keep: Any, height: int) -> None:
    integer = w.dtype == types.int8
    sums = []
    for row in range(height):
        if integer:
            start = _INTS(None)
        else:
            before = builder.load(out.row(I64(row), FLOATS), align=4)
            start = builder.select(keep, before, FLOATS(None))
        sums.append(cgutils.alloca_once_value(builder, start))

    with cgutils.for_range(builder, w.rows) as loop:
        stored = ir.VectorType(w.element, 2 * LANES if integer else LANES)
        weights = builder.load(w.row(loop.index, stored), align=1)
        weights = builder.sext(weights, _PAIRS) if integer else widen(builder, weights, w.dtype)
        ahead = w.row(loop.index, ir.IntType(8), _PREFETCH_BYTES)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))
        for row, slot in enumerate(sums):
            # One fp32, or two int16 read as one word.
            factors = x.row(I64(row), I32 if integer else x.element)
            factor = broadcast(builder, builder.load(builder.gep(factors, [loop.index]), align=2))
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
def _tile(typing: Any, out: Any, x: Any, w: Any, keep: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        matrices = [
            _Matrix(context, builder, kind, value)
            for kind, value in zip((out, x, w), arguments, strict=False)
        ]
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", matrices[1].rows, I64(height))):
                _emit_tile(builder, matrices[0], matrices[1], matrices[2], arguments[3], height)

    return types.none(out, x, w, types.boolean), generate


@kernel
def multiply(out: Array, x: Array, w: Array, keep: bool) -> None:
    """out[:len(x), :LANES] = x @ w[:, :LANES], for up to TILE_ROWS rows of x.

    With floats, `keep` adds to what `out` held. With int8 `w`, `x` is int16, and a row of `w`
    interleaves two rows of the matrix.
    """
    _tile(out, x, w, keep)
