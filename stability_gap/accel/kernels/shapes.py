"""The sizes that the kernels and their callers agree on. They suit a first-level cache of 32 kB."""

# The float32 product.
WIDTH = 80  # Columns of a panel, whose sums stay in the registers.
FLOAT_DEPTH = 80  # Rows of a panel that fit into the cache.

# The 8-bit network. A layer's units lie in wide panels, and the first of those may each take a
# narrow one along, so that 400 units are three passes over an image's list.
WIDE, NARROW = 128, 16
VECTOR = 32  # Bytes. A narrow row takes a whole one, and uses the first half of each of its halves.
ROW_STEP = 16  # Lists count rows in this unit, which an address can scale to either width.
CHUNK = 128  # Images whose sums and lists stay in the cache.
CLASSES = 10  # Outputs of the last layer that are summed at a time.
CLOSE = 384  # Images that are recomputed in float32 at a time.
GROUPS = 16  # Images run in this many groups by label, since like ones need like rows.
MAX_INPUTS = 2048
# The largest Euclidean lengths of quantized inputs and weights. Their product fits into 16 bits.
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
    PANELS,  # The quantized weights. The last layer's have 16 bits, interleaved for `dot_products`.
    FACTORS,  # Per unit, what one level of its weights is worth, as a 16-bit share of SCALE.
    SHIFTS,  # Per unit, its bias as a 16-bit share of LARGEST_BIAS.
    GAINS,  # Per input, the summed variance of all logits that a unit of variance in it causes.
    FLOATS,  # See below.
) = range(LAYER := 12)
# A layer's floats. If a level of its inputs is worth 1, a level of its outputs is worth SCALE, and
# rounding its weights and outputs gives the logits the variance NOISE: for the last layer, per
# squared input length. INPUT_GAIN is the mean of a hidden layer's GAINS.
SCALE, LARGEST_BIAS, NOISE, INPUT_GAIN = range(LAYER_FLOATS := 4)
# A set of images, as addresses.
(
    PIXELS,
    LABELS,
    ENTRIES,  # Per image, where its list lies.
    IMAGE_STEPS,  # Per image, what one level of its pixels is worth.
    IMAGE_ERRORS,  # Per image, the sum of its pixels' squared rounding errors, in levels.
    BARRED,  # Per class, 0 if it is allowed, and else minus infinity.
) = range(SET := 6)
