# @package _global_
# The guard on class-incremental Split-MNIST, beside plain training. docs/results/guard.md has the results.
defaults:
  - override /scenario: split_class
output_dir: multirun_outputs/guard_split
scenario:
  steps_per_task: 150
  growing: false
eval:
  samples: all
grid:
  - seed=range(3)
  - mitigation=[guard] mitigation.guard.budget=1,5 seed=range(3)
