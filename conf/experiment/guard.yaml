# @package _global_
# The guard with its defaults under the thesis's five optimizers. These seeds had no part in its
# design. whole_test_set has the plain runs, and docs/results/guard.md the results.
defaults:
  - override /mitigation: [guard]
output_dir: multirun_outputs/guard
eval:
  samples: all
grid:
  - optimizer=sgd,nag,adagrad,rmsprop,adam seed=2,3,4
