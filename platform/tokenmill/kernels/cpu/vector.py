"""A vector of LANES floats for numba. LLVM lowers it to whatever registers the CPU has."""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

_features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
CPU_FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))
LANES = 32 if "avx512bw" in CPU_FEATURES else 16  # two registers on x86
# Without the instructions, LLVM would call helpers that numba cannot link.
_CONVERTS_HALVES = platform.machine() != "x86_64" or "f16c" in CPU_FEATURES
_EXPONENT_GAP = 2.0 ** (127 - 15)  # between the biases of fp32 and fp16

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), LANES)

# Kernels allocate nothing, so reference counts and exceptions would only cost time.
kernel: Callable[..., Any] = njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True)
inlined: Callable[..., Any] = njit(
    error_model="numpy", _nrt=False, no_cpython_wrapper=True, forceinline=True
)

# What numba compiles has numba's types, which mypy cannot follow.
Array = Any
Vector = Any


class _VectorType(types.Type):
    pass


class _HalfType(types.Type):
    """A 16-bit float in memory. Numba has none on the CPU."""


VECTOR, BFLOAT16, FLOAT16 = _VectorType("vector"), _HalfType("bfloat16"), _HalfType("half")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
register_model(_HalfType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I16))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def lanes_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def indices(values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(I32, len(values)), values)


def repeated(value: float, element: Any = I32) -> Any:
    return lanes_of(element)([value] * LANES)


def _constant(value: float) -> Any:
    return repeated(value, ir.FloatType())


def broadcast(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(lanes_of(scalar.type)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(single, single, indices([0] * LANES))


def widen(builder: Any, stored: Any, dtype: Any) -> Any:
    """LANES stored numbers as fp32."""
    if dtype == BFLOAT16:
        bits = builder.shl(builder.zext(stored, lanes_of(I32)), repeated(16))
        return builder.bitcast(bits, FLOATS)
    if dtype == FLOAT16 and not _CONVERTS_HALVES:
        shifted = builder.shl(builder.sext(stored, lanes_of(I32)), repeated(13))
        bits = builder.and_(shifted, repeated(0x8FFFE000 - 2**32))
        return builder.fmul(builder.bitcast(bits, FLOATS), _constant(_EXPONENT_GAP))
    if dtype == FLOAT16:
        return builder.fpext(builder.bitcast(stored, lanes_of(ir.HalfType())), FLOATS)
    return builder.sitofp(stored, FLOATS) if dtype == types.int8 else stored


def _drop_bits(builder: Any, vector: Any, count: int) -> Any:
    """Of each float's bits, rounding to the nearest even."""
    bits = builder.bitcast(vector, lanes_of(I32))
    odd = builder.and_(builder.lshr(bits, repeated(count)), repeated(1))
    rounded = builder.add(builder.add(bits, repeated(2 ** (count - 1) - 1)), odd)
    return builder.lshr(rounded, repeated(count))


def _narrow(builder: Any, vector: Any, dtype: Any) -> Any:
    """fp32 rounded to the nearest `dtype`."""
    if dtype == BFLOAT16:
        return builder.trunc(_drop_bits(builder, vector, 16), lanes_of(I16))
    if dtype == FLOAT16:
        for beyond, limit in ((">", 65504.0), ("<", -65504.0)):  # rather than infinity
            limits = _constant(limit)
            vector = builder.select(builder.fcmp_ordered(beyond, vector, limits), limits, vector)
        if _CONVERTS_HALVES:
            return builder.bitcast(builder.fptrunc(vector, lanes_of(ir.HalfType())), lanes_of(I16))
        rebased = builder.fmul(vector, _constant(1 / _EXPONENT_GAP))
        bits = _drop_bits(builder, rebased, 13)
        sign = builder.and_(builder.lshr(bits, repeated(3)), repeated(0x8000))
        return builder.trunc(builder.or_(bits, sign), lanes_of(I16))
    if isinstance(dtype, types.Integer):
        rounded = call_llvm(builder, f"llvm.rint.v{LANES}f32", FLOATS, vector)
        stored = lanes_of(ir.IntType(dtype.bitwidth))
        return builder.trunc(builder.fptosi(rounded, lanes_of(I32)), stored)
    return vector


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == VECTOR:
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Numba code generation for `emit(builder, *vectors)`. Scalars are broadcast."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    return generate


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a, b: (VECTOR(a, b), _lanewise(emit)))


def _define_operator(symbols: tuple[Any, Any], instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b))
    for symbol in symbols:
        overload(symbol, jit_options={"forceinline": True})(
            lambda a, b: (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None
        )


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")

maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return VECTOR(value), _lanewise(lambda builder, vector: vector)


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return types.float32(VECTOR, types.int64), generate


@intrinsic
def as_float(typing: Any, stored: Any) -> Any:
    """One element of an array of any type that `load` reads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        widened = widen(builder, broadcast(builder, arguments[0]), stored)
        return builder.extract_element(widened, I32(0))

    return types.float32(stored), generate


@intrinsic
def if_at_least(typing: Any, x: Any, floor: Any, value: Any) -> Any:
    """`value` in the lanes where `x >= floor`, zero in the others."""

    def emit(builder: Any, x: Any, floor: Any, value: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", x, floor), value, FLOATS(None))

    return VECTOR(x, floor, value), _lanewise(emit)


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        while (half := vector.type.count // 2) > 0:
            low, high = (
                builder.shuffle_vector(vector, vector, indices(range(start, start + half)))
                for start in (0, half)
            )
            vector = combine(builder, low, high)
        return builder.extract_element(vector, I32(0))

    return intrinsic(lambda typing, vector: (types.float32(vector), _lanewise(emit)))


total = _reduction(lambda builder, a, b: builder.fadd(a, b))
largest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    """e**x to fp32 rounding, as 2**n * e**r. Zero below -80, so nothing is ever subnormal."""

    def emit(builder: Any, x: Any) -> Any:
        x = builder.select(builder.fcmp_ordered(">", x, _constant(88)), _constant(88), x)
        twos = builder.fmul(x, _constant(1.4426950408889634))
        n = call_llvm(builder, f"llvm.rint.v{LANES}f32", FLOATS, twos)
        # ln 2 in two parts, the first exact in fp32 when multiplied by n.
        r = multiply_add(builder, n, _constant(-0.693359375), x)
        r = multiply_add(builder, n, _constant(2.1219444005469057e-4), r)
        series = _constant(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = multiply_add(builder, series, r, _constant(1 / factorial))
        exponent = builder.add(builder.fptosi(n, lanes_of(I32)), repeated(127))
        power = builder.bitcast(builder.shl(exponent, repeated(23)), FLOATS)
        underflows = builder.fcmp_ordered("<", x, _constant(-80))
        return builder.select(underflows, FLOATS(None), builder.fmul(series, power))

    return VECTOR(x), _lanewise(emit)


class _Window:
    """The LANES elements of a row from `start`, of which the last may lie past its end."""

    def __init__(self, context: Any, builder: Any, kind: Any, row: Any, start: Any) -> None:
        array = context.make_array(kind)(context, builder, row)
        self.type = lanes_of(context.get_data_type(kind.dtype))
        self.pointer = builder.bitcast(builder.gep(array.data, [start]), self.type.as_pointer())
        left = builder.sub(builder.extract_value(array.shape, 0), start)
        self.whole = builder.icmp_signed(">=", left, I64(LANES))
        ahead = broadcast(builder, builder.trunc(left, I32))
        self.mask = builder.icmp_signed("<", indices(range(LANES)), ahead)
        element = self.type.element
        self.suffix = f"v{LANES}{'f32' if element == ir.FloatType() else element}.p0"


@intrinsic
def load_or(typing: Any, row: Any, start: Any, fill: Any) -> Any:
    """`row[start : start + LANES]` as fp32, with `fill` past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        window = _Window(context, builder, row, *arguments[:2])
        result = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(window.whole, likely=True) as (whole, partial):
            with whole:
                stored = builder.load(window.pointer, align=1)
                builder.store(widen(builder, stored, row.dtype), result)
            with partial:
                operands = window.pointer, I32(1), window.mask, window.type(None)
                name = f"llvm.masked.load.{window.suffix}"
                loaded = widen(builder, call_llvm(builder, name, window.type, *operands), row.dtype)
                filler = _as_vector(context, builder, arguments[2], fill)
                builder.store(builder.select(window.mask, loaded, filler), result)
        return builder.load(result)

    return VECTOR(row, types.int64, fill), generate


@inlined
def load(row: Array, start: int) -> Vector:
    return load_or(row, start, 0.0)


@intrinsic
def store(typing: Any, row: Any, start: Any, vector: Any) -> Any:
    """Writes the lanes that fit, rounded to the row's type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        window = _Window(context, builder, row, *arguments[:2])
        value = _narrow(builder, arguments[2], row.dtype)
        with builder.if_else(window.whole, likely=True) as (whole, partial):
            with whole:
                builder.store(value, window.pointer, align=1)
            with partial:
                operands = value, window.pointer, I32(1), window.mask
                call_llvm(builder, f"llvm.masked.store.{window.suffix}", ir.VoidType(), *operands)

    return types.none(row, types.int64, VECTOR), generate
