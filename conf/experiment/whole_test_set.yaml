# @package _global_
# The benchmark's five optimizers, evaluated without sampling noise. A seed's weights are the same
# here as in the benchmark, at every step.
output_dir: multirun_outputs/whole_test_set
eval:
  samples: all
  resample: true # No effect on the whole set, but part of the stored runs' names.
grid:
  - optimizer=sgd,nag,adagrad,rmsprop,adam seed=range(5)
