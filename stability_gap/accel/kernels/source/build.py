"""Compile the kernels into the file that the command line names."""

import json
import sys
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba import config, njit, types

from stability_gap.accel.kernels.library import target_machine
from stability_gap.accel.kernels.source import (
    grouping,
    int8,
    pixels,
    product,
    quantization,
    rmsprop,
    verification,
)

KERNELS = (
    pixels.take_moved,
    product.sparse_product,
    rmsprop.average_squares,
    rmsprop.descend,
    quantization.quantize,
    grouping.group_inputs,
    int8.approximate,
    verification.verify,
)
_AT_HAND = ("llvm.", "memset", "memcpy", "sqrt")  # Built in, or part of every Python process.
_BARE = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def compile_all(machine: Any) -> tuple[dict[str, int], bytes]:
    """Return each kernel's number of arguments, and the machine code."""
    if config.DISABLE_JIT:
        raise RuntimeError("Numba's compiler is switched off")
    entries = {}
    whole = binding.parse_assembly("")
    for kernel in KERNELS:
        count = kernel.__code__.co_argcount
        entries[kernel.__name__] = count
        signature = (types.intp,) * count
        compiled = njit(signature, **_BARE)(kernel)
        module = binding.parse_assembly(compiled.inspect_llvm(signature))
        name = compiled.overloads[signature].fndesc.mangled_name
        module.get_function(name).name = kernel.__name__
        whole.triple = module.triple
        whole.data_layout = module.data_layout
        whole.link_in(module)
    for function in whole.functions:
        if function.is_declaration and not function.name.startswith(_AT_HAND):
            raise RuntimeError(f"this Numba's code depends on {function.name}")
    return entries, machine.emit_object(whole)


if __name__ == "__main__":
    argument_counts, machine_code = compile_all(target_machine())
    Path(sys.argv[1]).write_bytes(json.dumps(argument_counts).encode() + b"\n" + machine_code)
