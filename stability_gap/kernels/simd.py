"""The AVX2 building blocks that Numba's vectoriser does not find by itself.

They take raw addresses and check nothing. Numba's cache watches only the
file that defines a compiled function: after a change here, delete `kernels/__pycache__`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR_BYTES = 32

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_I32, 8)
_FLOATS = ir.VectorType(ir.FloatType(), 8)
_SHORTS = ir.VectorType(_I16, 16)


def _at(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    base = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(base, [_I64(offset)]), kind.as_pointer())


def _load(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.load(_at(builder, address, offset, kind), align=1)


def _store(builder: Any, value: Any, address: Any, offset: int = 0) -> None:
    builder.store(value, _at(builder, address, offset, value.type), align=1)


def _call(builder: Any, name: str, *arguments: Any, returns: Any = None) -> Any:
    signature = ir.FunctionType(returns or arguments[0].type, [a.type for a in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _broadcast(builder: Any, scalar: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(None), scalar, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, kind.count)(None))


def _float_step(builder: Any, total: Any, factor: Any, row: Any) -> Any:
    return _call(builder, "llvm.fma.v8f32", factor, row, total)


def _q15_step(builder: Any, total: Any, factor: Any, row: Any) -> Any:
    return builder.add(total, _call(builder, "llvm.x86.avx2.pmul.hr.sw", factor, row))


def _row_adder(kind: Any, step: Callable[..., Any], vectors: int) -> Any:
    """Build `add(out, panel, index, value, count)`: out += Σ value[i] · panel[index[i]].

    `out` and each row of `panel` are `vectors` registers wide, and the sum stays in registers.
    Indices (16 bits) and values lie 4 bytes apart, so two 16-bit lists can share their words.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        out, panel, index, value, count = arguments
        offsets = range(0, vectors * VECTOR_BYTES, VECTOR_BYTES)
        totals = [cgutils.alloca_once_value(builder, _load(builder, out, o, kind)) for o in offsets]
        with cgutils.for_range(builder, count) as loop:
            entry = builder.mul(loop.index, _I64(4))
            number = builder.zext(_load(builder, builder.add(index, entry), 0, _I16), _I64)
            row = builder.add(panel, builder.mul(number, _I64(vectors * VECTOR_BYTES)))
            scalar = _load(builder, builder.add(value, entry), 0, kind.element)
            factor = _broadcast(builder, scalar, kind)
            for total, offset in zip(totals, offsets, strict=True):
                weights = _load(builder, row, offset, kind)
                builder.store(step(builder, builder.load(total), factor, weights), total)
        for total, offset in zip(totals, offsets, strict=True):
            _store(builder, builder.load(total), out, offset)
        return context.get_dummy_value()

    @intrinsic
    def add(context: Any, out: Any, panel: Any, index: Any, value: Any, count: Any) -> Any:
        return types.void(*[types.intp] * 5), generate

    return add


add_80_floats = _row_adder(_FLOATS, _float_step, 10)
add_80_q15 = _row_adder(_SHORTS, _q15_step, 5)
add_16_q15 = _row_adder(_SHORTS, _q15_step, 1)


def _compress(builder: Any, words: Any, first: Any, table: Any) -> tuple[Any, Any, Any]:
    """The non-zero words moved to the front, their positions from `first` on, and their number."""
    bits = builder.bitcast(builder.icmp_signed("!=", words, _WORDS(None)), ir.IntType(8))
    mask = builder.zext(bits, _I64)
    lanes = _load(builder, builder.add(table, builder.mul(mask, _I64(VECTOR_BYTES))), 0, _WORDS)
    positions = builder.add(lanes, _broadcast(builder, builder.trunc(first, _I32), _WORDS))
    return _call(builder, "llvm.x86.avx2.permd", words, lanes), positions, builder.ctpop(mask)


@intrinsic
def list_8(context: Any, source: Any, first: Any, table: Any, index: Any, value: Any) -> Any:
    """Store the non-zero ones of 8 floats, and their positions counted from `first`.

    Returns how many there are, but always writes 8 words. `table` is `blocks.SET_BITS`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, first, table, index, value = arguments
        words, positions, count = _compress(
            builder, _load(builder, source, 0, _WORDS), first, table
        )
        _store(builder, words, value)
        _store(builder, positions, index)
        return count

    return types.intp(*[types.intp] * 5), generate


@intrinsic
def list_8_q15(context: Any, source: Any, scale: Any, first: Any, table: Any, out: Any) -> Any:
    """Like `list_8`, for round(scale · float): each word has the value high, its position low."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, scale, first, table, out = arguments
        floats = builder.fmul(
            _load(builder, source, 0, _FLOATS), _broadcast(builder, scale, _FLOATS)
        )
        rounded = _call(builder, "llvm.x86.avx.cvt.ps2dq.256", floats, returns=_WORDS)
        high = builder.shl(rounded, _WORDS([16] * 8))
        words, positions, count = _compress(builder, high, first, table)
        _store(builder, builder.or_(words, positions), out)
        return count

    return types.intp(types.intp, types.float32, *[types.intp] * 3), generate


@intrinsic
def rescale_8(
    context: Any, sums: Any, scale: Any, factors: Any, bias: Any, floor: Any, out: Any
) -> Any:
    """out = max(sums · scale · factors + bias, floor) for eight int16 sums. A NaN stays one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, scale, factors, bias, floor, out = arguments
        values = builder.sitofp(_load(builder, sums, 0, ir.VectorType(_I16, 8)), _FLOATS)
        values = builder.fmul(values, _broadcast(builder, scale, _FLOATS))
        factors, bias = _load(builder, factors, 0, _FLOATS), _load(builder, bias, 0, _FLOATS)
        values, floor = (
            _float_step(builder, bias, factors, values),
            _broadcast(builder, floor, _FLOATS),
        )
        _store(
            builder, builder.select(builder.fcmp_ordered("<", values, floor), floor, values), out
        )
        return context.get_dummy_value()

    pointer, number = types.intp, types.float32
    return types.void(pointer, number, pointer, pointer, number, pointer), generate


@intrinsic
def prefetch(context: Any, place: Any) -> Any:
    """Start loading a cache line into the second-level cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = _at(builder, arguments[0], 0, ir.IntType(8))
        _call(builder, "llvm.prefetch.p0", line, _I32(0), _I32(2), _I32(1), returns=ir.VoidType())
        return context.get_dummy_value()

    return types.void(types.intp), generate


@intrinsic
def transpose_8x8(context: Any, source: Any, source_row: Any, out: Any, out_row: Any) -> Any:
    """Transpose a block of 32-bit words. The row strides are in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, source_row, out, out_row = arguments
        starts = [builder.add(source, builder.mul(source_row, _I64(i))) for i in range(8)]
        rows = [_load(builder, start, 0, _FLOATS) for start in starts]
        for bit in (1, 2, 4):  # Each round swaps one bit between row number and column number.
            low = _WORDS([8 + (j ^ bit) if j & bit else j for j in range(8)])
            high = _WORDS([8 + j if j & bit else j ^ bit for j in range(8)])
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(8)
            ]
        for i, row in enumerate(rows):
            _store(builder, row, builder.add(out, builder.mul(out_row, _I64(i))))
        return context.get_dummy_value()

    return types.void(*[types.intp] * 4), generate


@intrinsic
def copy_8(context: Any, source: Any, out: Any) -> Any:
    """Copy eight 32-bit words."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _store(builder, _load(builder, arguments[0], 0, _WORDS), arguments[1])
        return context.get_dummy_value()

    return types.void(types.intp, types.intp), generate


@intrinsic
def keep(context: Any, arrays: Any) -> Any:
    """Hold arrays until here. Numba frees one after its last use, and its address is no use."""
    return types.void(arrays), lambda context, *_: context.get_dummy_value()
