"""Views of raw addresses, as numbers and as the records of kernels/records.py."""

from typing import Any

from numba import from_dtype, types
from numba.extending import intrinsic

from stability_gap.accel.kernels import records
from stability_gap.accel.kernels.source.emit import I8, I32, VOID, advance, at, call


def _pointer(kind: Any) -> Any:
    """Build `view(address)`, which can be indexed."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda context, address: (types.CPointer(kind)(types.intp), generate))


def _record(kind: Any) -> Any:
    """Build `view(address, number)`, which has that record's fields as attributes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = advance(builder, arguments[0], arguments[1], kind.itemsize)
        return builder.inttoptr(place, context.get_value_type(signature.return_type))

    signature = from_dtype(kind)(types.intp, types.intp)
    return intrinsic(lambda context, address, number: (signature, generate))


floats = _pointer(types.float32)
longs = _pointer(types.int64)
words = _pointer(types.int32)
octets = _pointer(types.uint8)

matrix_at = _record(records.MATRIX)
product_work_at = _record(records.PRODUCT_WORK)
tensor_at = _record(records.TENSOR)
rmsprop_at = _record(records.RMSPROP)
inputs_at = _record(records.INPUTS)
images_at = _record(records.IMAGES)
picks_at = _record(records.PICKS)
layer_at = _record(records.LAYER)
network_at = _record(records.NETWORK)


@intrinsic
def prefetch(context: Any, place: Any) -> Any:
    """Start loading a cache line early. An address that leads nowhere does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = at(builder, arguments[0], 0, I8)
        call(builder, "llvm.prefetch.p0", line, I32(0), I32(2), I32(1), returns=VOID)
        return context.get_dummy_value()

    return types.void(types.intp), generate
