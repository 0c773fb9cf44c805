"""Compiled AVX2 kernels, and the Python that checks their arguments and owns their memory."""
