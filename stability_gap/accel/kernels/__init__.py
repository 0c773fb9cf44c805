"""Compiled x86 kernels, and the Python that checks their arguments and owns their memory.

To learn what a kernel computes, read specification.py. source/ says how.
"""

# The most inputs that a layer may have. It is defined here so that reading it needs no llvmlite.
MAX_INPUTS = 2048
