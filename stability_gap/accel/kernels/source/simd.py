"""The vector building blocks that Numba's vectoriser does not find by itself.

They use AVX-512 or AVX2, as `LANES` says, take raw addresses and check nothing.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stability_gap.accel.kernels.shapes import CLASSES, LANES, ROW, VNNI
from stability_gap.accel.kernels.source.emit import (
    BYTES,
    FLOAT,
    FLOATS,
    I32,
    I64,
    SHORTS,
    VECTOR,
    WORDS,
    advance,
    broadcast,
    call,
    fma,
    keep_rolled,
    load,
    shuffle,
    store,
)

_EIGHT = ir.VectorType(FLOAT, 8)
_ACROSS_ROW = range(0, ROW, VECTOR)


@intrinsic
def multiply_add(context: Any, first: Any, second: Any, total: Any) -> Any:
    """In float32, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call(builder, "llvm.fma.f32", *arguments)

    return types.float32(*[types.float32] * 3), generate


@intrinsic
def count_bits(context: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


def _sum_listed_rows(
    builder: Any, starts: list[Any], listed: Any, kind: Any, add: Callable[..., Any]
) -> list[Any]:
    """Keep a row of totals in registers, and `add` each listed value times its row of a panel."""
    panel, offsets, values, count = listed
    totals = [cgutils.alloca_once_value(builder, start) for start in starts]
    with cgutils.for_range(builder, count) as loop:
        offset = load(builder, advance(builder, offsets, loop.index, 4), 0, I32)
        value = load(builder, advance(builder, values, loop.index, 4), 0, kind.element)
        row = advance(builder, panel, offset, 1)
        factor = broadcast(builder, value, kind)
        for total, place in zip(totals, _ACROSS_ROW, strict=True):
            weights = load(builder, row, place, kind)
            builder.store(add(builder, factor, weights, builder.load(total)), total)
        latch = builder.block
    keep_rolled(builder, latch)  # Lists are short, and a second loop is a second misprediction.
    return [builder.load(total) for total in totals]


@intrinsic
def add_float_rows(
    context: Any, sums: Any, panel: Any, offsets: Any, values: Any, count: Any
) -> Any:
    """sums += Σ values[i] · the panel's row at offsets[i], term by term."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, *listed = arguments
        starts = [load(builder, sums, place, FLOATS) for place in _ACROSS_ROW]
        totals = _sum_listed_rows(builder, starts, listed, FLOATS, fma)
        for total, place in zip(totals, _ACROSS_ROW, strict=True):
            store(builder, total, sums, place)
        return context.get_dummy_value()

    return types.void(*[types.intp] * 5), generate


def _add_byte_products(builder: Any, inputs: Any, weights: Any, total: Any) -> Any:
    """Add up each word's four products: in 32 bits, or without VNNI as two sums of 16 bits."""
    if VNNI:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", total, inputs, weights)
    name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    factors = builder.bitcast(inputs, BYTES), builder.bitcast(weights, BYTES)
    return builder.add(total, call(builder, name, *factors, returns=SHORTS))


def _as_words(builder: Any, total: Any) -> Any:
    if VNNI:
        return total
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return call(builder, name, total, SHORTS([1] * SHORTS.count), returns=WORDS)


@intrinsic
def sum_byte_rows(
    context: Any, sums: Any, panel: Any, offsets: Any, values: Any, count: Any
) -> Any:
    """sums = Σ values[i] · the panel's row at offsets[i], as dot products of four bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, *listed = arguments
        zeros = [(WORDS if VNNI else SHORTS)(None) for _ in _ACROSS_ROW]
        totals = _sum_listed_rows(builder, zeros, listed, WORDS, _add_byte_products)
        for total, place in zip(totals, _ACROSS_ROW, strict=True):
            store(builder, _as_words(builder, total), sums, place)
        return context.get_dummy_value()

    return types.void(*[types.intp] * 5), generate


def _compress(builder: Any, vectors: list[Any], kept: Any) -> list[Any]:
    """Move each vector's `kept` lanes to its front. AVX2 looks up in a table where they are."""
    if LANES == 16:
        return [call(builder, "llvm.x86.avx512.mask.compress.v16i32", v, v, kept) for v in vectors]
    rows = [WORDS(sorted(range(8), key=lambda bit: not mask >> bit & 1)) for mask in range(256)]
    table = cgutils.global_constant(builder, "set_bits", ir.ArrayType(WORDS, 256)(rows))
    mask = builder.zext(builder.bitcast(kept, ir.IntType(8)), I32)
    lanes = builder.load(builder.gep(table, [I32(0), mask]))
    return [call(builder, "llvm.x86.avx2.permd", vector, lanes) for vector in vectors]


@intrinsic
def list_words(context: Any, source: Any, count: Any, offsets: Any, values: Any) -> Any:
    """List the words that are not zero, and the offsets of their rows in a panel.

    Returns how many there are. It reads and writes whole vectors.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, count, *lists = arguments
        listed = cgutils.alloca_once_value(builder, I64(0))
        rows = cgutils.alloca_once_value(builder, WORDS([ROW * lane for lane in range(LANES)]))
        with cgutils.for_range_slice(builder, I64(0), count, I64(LANES)) as (done, _):
            found = load(builder, advance(builder, source, done, 4), 0, WORDS)
            kept = builder.icmp_signed("!=", found, WORDS(None))
            end = builder.load(listed)
            moved = _compress(builder, [builder.load(rows), found], kept)
            for vector, start in zip(moved, lists, strict=True):
                store(builder, vector, advance(builder, start, end, 4))
            mask = builder.zext(builder.bitcast(kept, ir.IntType(LANES)), I64)
            builder.store(builder.add(end, builder.ctpop(mask)), listed)
            builder.store(builder.add(builder.load(rows), WORDS([ROW * LANES] * LANES)), rows)
        return builder.load(listed)

    return types.intp(*[types.intp] * 4), generate


def _totals(builder: Any, vectors: list[Any]) -> Any:
    """Return a vector whose lane i is the sum of the lanes of vectors[i]."""
    while len(vectors) > 1:  # Each round adds neighbouring lanes, and merges vectors in twos.
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            builder.fadd(*(shuffle(builder, *pair, [*range(i, 2 * LANES, 2)]) for i in (0, 1)))
            for pair in pairs
        ]
    return vectors[0]


@intrinsic
def dot_products(context: Any, row: Any, weights: Any, count: Any, out: Any) -> Any:
    """out = the products of `count` floats, in whole vectors, with `CLASSES` rows of weights."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row, weights, count, out = arguments
        starts = [advance(builder, weights, count, 4 * i) for i in range(CLASSES)]
        totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in starts]
        with cgutils.for_range_slice(builder, I64(0), count, I64(LANES)) as (done, _):
            values = load(builder, advance(builder, row, done, 4), 0, FLOATS)
            for start, total in zip(starts, totals, strict=True):
                factors = load(builder, advance(builder, start, done, 4), 0, FLOATS)
                builder.store(fma(builder, values, factors, builder.load(total)), total)
        vectors = [*map(builder.load, totals), *[FLOATS(None)] * (-CLASSES % LANES)]
        for first in range(0, CLASSES, LANES):
            sums = _totals(builder, vectors[first : first + LANES])
            wanted = [*range(min(LANES, CLASSES - first))]
            store(builder, shuffle(builder, sums, sums, wanted), out, 4 * first)
        return context.get_dummy_value()

    return types.void(*[types.intp] * 4), generate


@intrinsic
def transpose_8x8(context: Any, source: Any, source_row: Any, out: Any, out_row: Any) -> Any:
    """Transpose a block of 32-bit words. The row strides are in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, source_row, out, out_row = arguments
        rows = [load(builder, advance(builder, source, source_row, i), 0, _EIGHT) for i in range(8)]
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
        store(builder, load(builder, arguments[0], 0, _EIGHT), arguments[1])
        return context.get_dummy_value()

    return types.void(types.intp, types.intp), generate
