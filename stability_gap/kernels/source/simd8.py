"""The AVX2 building blocks of the 8-bit network. They take raw addresses and check nothing."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stability_gap.kernels.shapes import NARROW, ROW_STEP, WIDE
from stability_gap.kernels.source.emit import (
    BYTES,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    SHORTS,
    VECTOR_BYTES,
    WORDS,
    advance,
    broadcast,
    call,
    fma,
    load,
    shuffle,
    store,
)

_EIGHT_SHORTS, _SIXTEEN_BYTES = ir.VectorType(I16, 8), ir.VectorType(I8, 16)
# AVX2 interleaves within each half of a register.
_WOVEN = [[half + start + i + 32 * j for half in (0, 16) for i in range(8) for j in (0, 1)]
          for start in (0, 8)]  # fmt: skip
_UNWOVEN = [[start + i + 16 * j for j in (0, 1) for i in range(8)] for start in (0, 8)]


def _adder(shared: int, widths: tuple[int, ...]) -> Any:
    """Build `add(entries, wide, wide_sums, narrow, narrow_sums)` over panels of these `widths`.

    `entries` holds the addresses of a list's rows and values, and its number of pairs of values.
    Each value multiplies the sum of `shared` rows. One instruction multiplies two values by two
    interleaved rows of bytes, and adds the products in 16 bits.
    """
    vectors = [(p, o) for p, width in enumerate(widths) for o in range(0, width, VECTOR_BYTES)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        index, value, pairs = (load(builder, arguments[0], 8 * i, I64) for i in range(3))
        panels, outs = arguments[1::2], arguments[2::2]
        totals = [
            [cgutils.alloca_once_value(builder, SHORTS(None)) for _ in _WOVEN] for _ in vectors
        ]
        with cgutils.for_range(builder, pairs) as loop:
            pair = load(builder, advance(builder, value, loop.index, 2), 0, I16)
            factors = builder.bitcast(broadcast(builder, pair, SHORTS), BYTES)
            entry = advance(builder, index, loop.index, 4 * shared)
            places = [load(builder, entry, 2 * i, I16) for i in range(2 * shared)]
            for (p, offset), halves in zip(vectors, totals, strict=True):
                starts = [advance(builder, panels[p], at, widths[p] // ROW_STEP) for at in places]
                rows = [load(builder, start, offset, BYTES) for start in starts]
                if shared == 2:
                    rows = [builder.add(*rows[:2]), builder.add(*rows[2:])]
                for total, lanes in zip(halves, _WOVEN, strict=True):
                    given = factors, shuffle(builder, rows[0], rows[1], lanes)
                    terms = call(builder, "llvm.x86.avx2.pmadd.ub.sw", *given, returns=SHORTS)
                    builder.store(builder.add(builder.load(total), terms), total)
        for (p, offset), halves in zip(vectors, totals, strict=True):
            low, high = map(builder.load, halves)
            for i, lanes in enumerate(_UNWOVEN):
                sums = shuffle(builder, low, high, lanes)
                store(builder, sums, outs[p], 2 * offset + i * VECTOR_BYTES)
        return context.get_dummy_value()

    @intrinsic
    def add(context: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
        return types.void(*[types.intp] * 5), generate

    return add


add_units, add_more_units = _adder(1, (WIDE,)), _adder(1, (WIDE, NARROW))
add_pixels, add_more_pixels = _adder(2, (WIDE,)), _adder(2, (WIDE, NARROW))


@intrinsic
def rescale_8(context: Any, sums: Any, scale: Any, factors: Any, bias: Any, out: Any) -> Any:
    """out = max(sums · scale · factors + bias, 0) for eight int16 sums. A NaN stays one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, scale, factors, bias, out = arguments
        values = builder.sitofp(load(builder, sums, 0, _EIGHT_SHORTS), FLOATS)
        values = builder.fmul(values, broadcast(builder, scale, FLOATS))
        factors, bias = load(builder, factors, 0, FLOATS), load(builder, bias, 0, FLOATS)
        values, zero = fma(builder, factors, values, bias), FLOATS(None)
        store(builder, builder.select(builder.fcmp_ordered("<", values, zero), zero, values), out)
        return context.get_dummy_value()

    return types.void(types.intp, types.float32, *[types.intp] * 3), generate


@intrinsic
def round_32(context: Any, source: Any, scale: Any, out: Any) -> Any:
    """out = round(source · scale), from 32 floats to unsigned bytes. A NaN gives 0.

    Returns a bit for each byte that is not 0.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, scale, out = arguments
        scales, words = broadcast(builder, scale, FLOATS), []
        for offset in range(0, 128, VECTOR_BYTES):
            scaled = builder.fmul(load(builder, source, offset, FLOATS), scales)
            words.append(call(builder, "llvm.x86.avx.cvt.ps2dq.256", scaled, returns=WORDS))
        shorts = [
            call(builder, "llvm.x86.avx2.packssdw", *two, returns=SHORTS)
            for two in (words[:2], words[2:])
        ]
        packed = call(builder, "llvm.x86.avx2.packuswb", *shorts, returns=BYTES)
        fours = builder.bitcast(packed, WORDS)
        ordered = builder.bitcast(shuffle(builder, fours, fours, [0, 4, 1, 5, 2, 6, 3, 7]), BYTES)
        store(builder, ordered, out)
        lit = builder.bitcast(builder.icmp_unsigned("!=", ordered, BYTES(None)), I32)
        return builder.zext(lit, I64)

    return types.intp(types.intp, types.float32, types.intp), generate


@intrinsic
def list_8_bytes(
    context: Any, source: Any, mask: Any, first: Any, table: Any, index: Any, value: Any
) -> Any:
    """Store those of 8 bytes that `mask` has a bit for, and their rows, from row `first` on.

    Returns how many there are, but always writes 8 of each. `table` is `int8.SET_BITS`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, mask, first, table, index, value = arguments
        entry = advance(builder, table, mask, VECTOR_BYTES)
        start = builder.trunc(builder.mul(first, I64(ROW_STEP)), I16)
        rows = load(builder, entry, 0, _EIGHT_SHORTS)
        store(builder, builder.add(rows, broadcast(builder, start, _EIGHT_SHORTS)), index)
        eight = load(builder, source, 0, ir.VectorType(I8, 8))
        given = shuffle(builder, eight, eight.type(None), list(range(16)))
        lanes = load(builder, entry, 16, _SIXTEEN_BYTES)
        moved = call(builder, "llvm.x86.ssse3.pshuf.b.128", given, lanes)
        store(builder, shuffle(builder, moved, moved, list(range(8))), value)
        return builder.ctpop(mask)

    return types.intp(*[types.intp] * 6), generate
