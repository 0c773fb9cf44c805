"""Shorthands for writing LLVM's instructions."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from stability_gap.accel.kernels.shapes import LANES

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()
VOID = ir.VoidType()
VECTOR = 4 * LANES  # Bytes.
BYTES = ir.VectorType(I8, VECTOR)
SHORTS = ir.VectorType(I16, 2 * LANES)
WORDS = ir.VectorType(I32, LANES)
FLOATS = ir.VectorType(FLOAT, LANES)


def at(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    base = builder.inttoptr(address, I8.as_pointer())
    return builder.bitcast(builder.gep(base, [I64(offset)]), kind.as_pointer())


def load(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.load(at(builder, address, offset, kind), align=1)


def store(builder: Any, value: Any, address: Any, offset: int = 0) -> None:
    builder.store(value, at(builder, address, offset, value.type), align=1)


def advance(builder: Any, address: Any, count: Any, size: int) -> Any:
    """The address `count` items of `size` bytes on."""
    return builder.add(address, builder.mul(builder.zext(count, I64), I64(size)))


def call(builder: Any, name: str, *arguments: Any, returns: Any = None) -> Any:
    signature = ir.FunctionType(returns or arguments[0].type, [a.type for a in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def fma(builder: Any, first: Any, second: Any, total: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", first, second, total)


def keep_rolled(builder: Any, latch: Any) -> None:
    """Forbid unrolling the loop that ends in the block `latch`."""
    module = builder.module
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = loop, option  # LLVM knows a loop's options by their referring to themselves.
    latch.terminator.set_metadata("llvm.loop", loop)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(builder: Any, scalar: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(None), scalar, I32(0))
    return shuffle(builder, first, first, [0] * kind.count)
