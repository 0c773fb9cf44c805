"""The kernels as Numba source, which only a first run imports.

They take addresses and sizes, allocate nothing and raise nothing, so their machine code runs
without Numba. The modules one level up check the arguments and own the memory.
"""
