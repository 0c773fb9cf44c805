# @package _global_
# The runs of whole_test_set without new data: what gap ordinary training jitter gives.
output_dir: multirun_outputs/control
eval:
  samples: all
  resample: true # No effect on the whole set, but part of the stored runs' names.
grid:
  - scenario.control=true optimizer=sgd,nag,adagrad,rmsprop,adam seed=range(5)
