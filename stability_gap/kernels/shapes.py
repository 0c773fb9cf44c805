"""The sizes that the kernels and their callers agree on. They suit a first-level cache of 32 kB."""

# The float32 product.
WIDTH = 80  # Columns of a panel, whose sums stay in the registers.
FLOAT_DEPTH = 88  # Rows of a panel that fit into the cache.

# The 8-bit network. A layer's units lie in wide panels, and the first of those may each take a
# narrow one along, so that 400 units are three passes over an image's list.
WIDE, NARROW = 128, 32
ROW_STEP = 16  # Lists count rows in this unit, which an address can scale to either width.
CHUNK = 128  # Images whose sums and lists stay in the cache.
CLASSES = 10  # Outputs of the last layer that are summed at a time.
CLOSE = 384  # Images that are recomputed in float32 at a time.
GROUPS = 16  # Images run in this many groups by label, since like ones need like rows.
MAX_INPUTS = 2048
# The largest Euclidean lengths of rounded inputs and weights. Their product fits into 16 bits.
INPUT_LENGTH = 160
WEIGHT_LENGTH = (2**15 - 1) // INPUT_LENGTH

# A layer's record, in longs. From WEIGHT on, they are addresses.
(
    INPUTS,
    UNITS,
    PADDED,  # The units with their padding.
    ROWS,  # Of a panel: the inputs, and at least one row of zeros.
    WIDE_PANELS,
    WEIGHT,  # The model's own, in float32.
    BIAS,
    PANELS,  # The rounded weights. The last layer's stay float32, interleaved for `dot_products`.
    STEPS,  # Per unit, what one level of its weights is worth.
    SHIFTS,  # The bias with its padding.
    GAINS,  # Per input, the summed variance of all logits that a unit of variance in it causes.
    NOISE,  # One float: the logits' variance from this layer's rounding, at an input step of 1.
) = range(LAYER := 12)
# A set of images, in longs. From PIXELS on, they are addresses.
IMAGES, PIXELS, LABELS, ENTRIES, IMAGE_STEPS, BARRED = range(SET := 6)
