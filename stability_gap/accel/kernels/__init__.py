"""Compiled x86 kernels, and the Python that checks their arguments and owns their memory.

To learn what a kernel computes, read specification.py. source/ says how.
"""

# Of a layer. It is here since the modules need llvmlite, which not all CPUs have.
MAX_INPUTS = 2048
