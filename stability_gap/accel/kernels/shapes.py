"""The sizes that the kernels and their callers agree on. They suit a first-level cache of 32 kB."""

import math

from stability_gap.accel.kernels import cpu

LANES = 16 if cpu.has("avx512f", "avx512bw") else 8  # 32-bit words in a vector register.
VNNI = LANES == 16 and cpu.has("avx512vnni")  # Whether products of bytes add up in 32 bits, or 16.

# A product takes its right factor in panels, whose sums stay in the registers.
WIDTH = 80  # Columns of a panel, each a word: a float, or the bytes for one group of inputs.
ROW = 4 * WIDTH  # Bytes.
DEPTH = 80  # Rows of a float32 panel that fit into the cache.

# The 8-bit network.
GROUP = 4  # Inputs that one instruction multiplies, and that are skipped if all are zero.
CHUNK = 128  # Images whose sums and lists stay in the cache.
CLASSES = 10  # Outputs of the last layer that are summed at a time.
CLOSE = 384  # Images that are recomputed in float32 at a time.
# The largest Euclidean lengths of quantized inputs and weights. Their product fits into a sum.
INPUT_LENGTH = math.inf if VNNI else 160
WEIGHT_LENGTH = math.inf if VNNI else (2**15 - 1) // INPUT_LENGTH

# Margins and errors count in units of each image's estimated error. The threshold for a clear
# margin is HEADROOM times the largest error that any recomputed image shows. To find that, FEWEST
# and a SHARE of all are always recomputed. AUDITED of them are spread evenly, the rest the closest.
# Finer levels leave few images near the threshold, so it can be higher and rest on fewer.
HEADROOM = 2.0 if VNNI else 1.3
FEWEST = 48 if VNNI else 96
SHARE = 0.004 if VNNI else 0.016
AUDITED = 32
# A float32 margin under this share of the logits' summed sizes may depend on the order of the sums.
TIE = 4e-7
# Float32 rounds too, so an estimated error is at least this share of the logits' summed sizes.
SIZE_SHARE = 1e-4


def padded(size: int, unit: int) -> int:
    """Round `size` up to a multiple of `unit`."""
    return math.ceil(size / unit) * unit


def capacity(length: float, count: int) -> float:
    """Return how long `count` numbers may be, so that rounding each leaves them under `length`."""
    return length - 0.01 - count**0.5 / 2
