"""The AVX2 building blocks in float32 that Numba's vectoriser does not find by itself.

They take raw addresses and check nothing.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stability_gap.accel.kernels.shapes import VECTOR, WIDTH
from stability_gap.accel.kernels.source.emit import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    SHORTS,
    WORDS,
    advance,
    at,
    broadcast,
    call,
    fma,
    load,
    shuffle,
    store,
)

_OFFSET_UNIT = 8  # A list counts its rows' offsets in this many bytes, which an address can scale.


def _pointer(kind: Any) -> Any:
    """Build a cast from an address to a pointer that can be indexed."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda context, address: (types.CPointer(kind)(types.intp), generate))


floats, longs = _pointer(types.float32), _pointer(types.int64)
words, shorts, octets = _pointer(types.int32), _pointer(types.int16), _pointer(types.uint8)


@intrinsic
def multiply_add(context: Any, first: Any, second: Any, total: Any) -> Any:
    """In float32, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call(builder, "llvm.fma.f32", *arguments)

    return types.float32(*[types.float32] * 3), generate


@intrinsic
def add_rows(
    context: Any, start: Any, sums: Any, panel: Any, index: Any, value: Any, size: Any
) -> Any:
    """sums = start + Σ value[i] · row index[i], for lists of `size` bytes, all in registers."""
    offsets = range(0, 4 * WIDTH, VECTOR)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, sums, panel, index, value, size = arguments
        totals = [
            cgutils.alloca_once_value(builder, load(builder, start, o, FLOATS)) for o in offsets
        ]
        with cgutils.for_range_slice(builder, I64(0), size, I64(4)) as (entry, _):
            place = load(builder, builder.add(index, entry), 0, I16)
            scalar = load(builder, builder.add(value, entry), 0, FLOATS.element)
            row = advance(builder, panel, place, _OFFSET_UNIT)
            factor = broadcast(builder, scalar, FLOATS)
            for total, offset in zip(totals, offsets, strict=True):
                weights = load(builder, row, offset, FLOATS)
                builder.store(fma(builder, factor, weights, builder.load(total)), total)
        for total, offset in zip(totals, offsets, strict=True):
            store(builder, builder.load(total), sums, offset)
        return context.get_dummy_value()

    return types.void(*[types.intp] * 6), generate


@intrinsic
def list_8(context: Any, source: Any, first: Any, table: Any, index: Any, value: Any) -> Any:
    """Store the non-zero ones of 8 floats, and their rows' offsets, from row `first` on.

    Returns how many there are, but always writes 8 words. `table` is `library.SET_BITS`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, first, table, index, value = arguments
        words = load(builder, source, 0, WORDS)
        mask = builder.bitcast(builder.icmp_signed("!=", words, WORDS(None)), I8)
        lanes = load(builder, advance(builder, table, mask, VECTOR), 0, WORDS)
        rows = builder.add(lanes, broadcast(builder, builder.trunc(first, I32), WORDS))
        step = SHORTS([4 * WIDTH // _OFFSET_UNIT] * 16)
        store(builder, call(builder, "llvm.x86.avx2.permd", words, lanes), value)
        store(builder, builder.mul(builder.bitcast(rows, SHORTS), step), index)
        return builder.ctpop(builder.zext(mask, I64))

    return types.intp(*[types.intp] * 5), generate


@intrinsic
def prefetch(context: Any, place: Any) -> Any:
    """Start loading a cache line early. An address that leads nowhere does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = at(builder, arguments[0], 0, I8)
        call(builder, "llvm.prefetch.p0", line, I32(0), I32(2), I32(1), returns=ir.VoidType())
        return context.get_dummy_value()

    return types.void(types.intp), generate


@intrinsic
def transpose_8x8(context: Any, source: Any, source_row: Any, out: Any, out_row: Any) -> Any:
    """Transpose a block of 32-bit words. The row strides are in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, source_row, out, out_row = arguments
        rows = [load(builder, advance(builder, source, source_row, i), 0, FLOATS) for i in range(8)]
        for bit in (1, 2, 4):  # Each round swaps one bit between row number and column number.
            low = [8 + (j ^ bit) if j & bit else j for j in range(8)]
            high = [8 + j if j & bit else j ^ bit for j in range(8)]
            rows = [
                shuffle(builder, rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(8)
            ]
        for i, row in enumerate(rows):
            store(builder, row, advance(builder, out, out_row, i))
        return context.get_dummy_value()

    return types.void(*[types.intp] * 4), generate


@intrinsic
def copy_8(context: Any, source: Any, out: Any) -> Any:
    """Copy eight 32-bit words."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        store(builder, load(builder, arguments[0], 0, WORDS), arguments[1])
        return context.get_dummy_value()

    return types.void(types.intp, types.intp), generate
