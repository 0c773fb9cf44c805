"""The AVX2 building blocks of the 8-bit network. They take raw addresses and check nothing."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stability_gap.accel.kernels.shapes import CLASSES, ROW_STEP, VECTOR, WIDE
from stability_gap.accel.kernels.source.emit import (
    BYTES,
    FLOATS,
    I16,
    I32,
    I64,
    SHORTS,
    WORDS,
    advance,
    broadcast,
    call,
    load,
    shuffle,
    store,
)

_EIGHT_SHORTS = ir.VectorType(I16, 8)
# AVX2 interleaves within each half of a register.
_WOVEN = [[half + start + i + 32 * j for half in (0, 16) for i in range(8) for j in (0, 1)]
          for start in (0, 8)]  # fmt: skip
_UNWOVEN = [[start + i + 16 * j for j in (0, 1) for i in range(8)] for start in (0, 8)]


def _adder(shared: int, narrow: bool) -> Any:
    """Build `add(entry, wide, wide_sums, narrow, narrow_sums)`, with or without a narrow panel.

    `entry` holds the addresses of a list's rows and values, and its number of pairs of values.
    Each value multiplies the sum of `shared` rows. One instruction multiplies two values by two
    interleaved rows of bytes, and adds the products in 16 bits.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        index, value, pairs = (load(builder, arguments[0], 8 * i, I64) for i in range(3))
        wide, wide_sums, narrow_panel, narrow_sums = arguments[1:]
        vectors = [(wide, WIDE, offset, _WOVEN) for offset in range(0, WIDE, VECTOR)]
        vectors += [(narrow_panel, VECTOR, 0, _WOVEN[:1])] * narrow
        totals = [[cgutils.alloca_once_value(builder, SHORTS(None)) for _ in v[3]] for v in vectors]
        with cgutils.for_range(builder, pairs) as loop:
            pair = load(builder, advance(builder, value, loop.index, 2), 0, I16)
            factors = builder.bitcast(broadcast(builder, pair, SHORTS), BYTES)
            entry = advance(builder, index, loop.index, 4 * shared)
            places = [load(builder, entry, 2 * i, I16) for i in range(2 * shared)]
            for (panel, width, offset, woven), halves in zip(vectors, totals, strict=True):
                starts = [advance(builder, panel, place, width // ROW_STEP) for place in places]
                rows = [load(builder, start, offset, BYTES) for start in starts]
                if shared == 2:
                    rows = [builder.add(*rows[:2]), builder.add(*rows[2:])]
                for total, lanes in zip(halves, woven, strict=True):
                    given = factors, shuffle(builder, rows[0], rows[1], lanes)
                    terms = call(builder, "llvm.x86.avx2.pmadd.ub.sw", *given, returns=SHORTS)
                    builder.store(builder.add(builder.load(total), terms), total)
        if narrow:
            store(builder, builder.load(totals.pop()[0]), narrow_sums)
        for number, halves in enumerate(totals):
            low, high = map(builder.load, halves)
            for i, lanes in enumerate(_UNWOVEN):
                sums = shuffle(builder, low, high, lanes)
                store(builder, sums, wide_sums, (2 * number + i) * VECTOR)
        return context.get_dummy_value()

    @intrinsic
    def add(context: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
        return types.void(*[types.intp] * 5), generate

    return add


add_units, add_more_units = _adder(1, narrow=False), _adder(1, narrow=True)
add_pixels, add_more_pixels = _adder(2, narrow=False), _adder(2, narrow=True)


def _share(builder: Any, first: Any, second: Any) -> Any:
    """round(first · second / 2**15)."""
    return call(builder, "llvm.x86.avx2.pmul.hr.sw", first, second)


def _products(builder: Any, first: Any, second: Any) -> Any:
    """Of 16-bit numbers, added in twos."""
    return call(builder, "llvm.x86.avx2.pmadd.wd", first, second, returns=WORDS)


def _total(builder: Any, lanes: Any, add: Any) -> Any:
    for bit in (4, 2, 1):
        lanes = add(lanes, shuffle(builder, lanes, lanes, [lane ^ bit for lane in range(8)]))
    return builder.extract_element(lanes, I32(0))


@intrinsic
def activate(
    context: Any, sums: Any, count: Any, factors: Any, shifts: Any, bias: Any, out: Any
) -> Any:
    """out = max((sums · factors + bias · shifts) / 2**15, 0) in 16 bits, and 16 zeros behind it.

    Returns the sum of their squares.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, count, factors, shifts, bias, out = arguments
        biases, size = (
            broadcast(builder, builder.trunc(bias, I16), SHORTS),
            builder.add(count, count),
        )
        squares, zero = cgutils.alloca_once_value(builder, FLOATS(None)), SHORTS(None)
        with cgutils.for_range_slice(builder, I64(0), size, I64(VECTOR)) as (done, _):
            parts = [
                load(builder, builder.add(a, done), 0, SHORTS) for a in (sums, factors, shifts)
            ]
            values = builder.add(_share(builder, *parts[:2]), _share(builder, parts[2], biases))
            values = builder.select(builder.icmp_signed(">", values, zero), values, zero)
            store(builder, values, builder.add(out, done))
            more = builder.sitofp(_products(builder, values, values), FLOATS)
            builder.store(builder.fadd(builder.load(squares), more), squares)
        store(builder, zero, builder.add(out, size))
        return _total(builder, builder.load(squares), builder.fadd)

    return types.float32(*[types.intp] * 6), generate


@intrinsic
def list_units(
    context: Any, row: Any, count: Any, scale: Any, table: Any, index: Any, value: Any
) -> Any:
    """List those of round(row · scale / 2**15) that are not 0: their rows, and their bytes.

    Returns how many there are, but writes up to 8 more. `table` is `int8.SET_BITS`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row, count, scale, table, index, value = arguments
        scales = broadcast(builder, builder.trunc(scale, I16), SHORTS)
        listed = cgutils.alloca_once_value(builder, I64(0))
        first = cgutils.alloca_once_value(builder, _EIGHT_SHORTS(None))
        with cgutils.for_range_slice(builder, I64(0), count, I64(32)) as (done, _):
            start = advance(builder, row, done, 2)
            halves = [_share(builder, load(builder, start, o, SHORTS), scales) for o in (0, VECTOR)]
            packed = call(builder, "llvm.x86.avx2.packuswb", *halves, returns=BYTES)
            lit = builder.bitcast(builder.icmp_unsigned("!=", packed, BYTES(None)), I32)
            for part in (0, 16, 8, 24):  # Packing interleaves the two vectors' halves.
                mask = builder.and_(builder.lshr(lit, I32(part)), I32(255))
                entry, end = advance(builder, table, mask, 2 * VECTOR), builder.load(listed)
                rows = builder.add(load(builder, entry, 0, _EIGHT_SHORTS), builder.load(first))
                store(builder, rows, advance(builder, index, end, 2))
                half = shuffle(builder, packed, packed, [(part & 16) + i for i in range(16)])
                lanes = load(builder, entry, 32 if part & 8 else 16, half.type)
                moved = call(builder, "llvm.x86.ssse3.pshuf.b.128", half, lanes)
                store(builder, shuffle(builder, moved, moved, [*range(8)]), builder.add(value, end))
                builder.store(builder.add(end, builder.zext(builder.ctpop(mask), I64)), listed)
                step = _EIGHT_SHORTS([8 * ROW_STEP] * 8)
                builder.store(builder.add(builder.load(first), step), first)
        return builder.load(listed)

    return types.intp(*[types.intp] * 6), generate


@intrinsic
def dot_products(context: Any, row: Any, weights: Any, count: Any, scale: Any, out: Any) -> Any:
    """out = scale · the products of `count` 16-bit numbers with `CLASSES` rows of weights.

    The rows are interleaved in sixteens.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row, weights, count, scale, out = arguments
        totals = [cgutils.alloca_once_value(builder, WORDS(None)) for _ in range(CLASSES)]
        with cgutils.for_range_slice(builder, I64(0), count, I64(16)) as (done, _):
            values = load(builder, advance(builder, row, done, 2), 0, SHORTS)
            place = advance(builder, weights, done, 2 * CLASSES)
            for i, total in enumerate(totals):
                terms = _products(builder, values, load(builder, place, i * VECTOR, SHORTS))
                builder.store(builder.add(builder.load(total), terms), total)
        for i, total in enumerate(totals):
            product = builder.sitofp(_total(builder, builder.load(total), builder.add), scale.type)
            store(builder, builder.fmul(product, scale), out, 4 * i)
        return context.get_dummy_value()

    return types.void(*[types.intp] * 3, types.float32, types.intp), generate
