# @package _global_
# The winner of `search`, on other seeds and the whole test set. whole_test_set has its rivals.
output_dir: multirun_outputs/smallest_gap
eval:
  samples: all
  resample: true # No effect on the whole set, but part of the stored runs' names.
grid:
  - optimizer=rmsprop eval.average=0.98 seed=range(5)
