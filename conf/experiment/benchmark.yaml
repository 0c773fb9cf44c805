# @package _global_
# Table 6 of the thesis: 12 configurations, 10 seeds.
output_dir: multirun_outputs/benchmark
eval:
  samples: 2048
  resample: true
grid:
  - optimizer=adagrad,rmsprop,adam seed=range(10)
  - optimizer=sgd optimizer.momentum=0,0.3,0.5,0.7,0.9 seed=range(10)
  - optimizer=nag optimizer.momentum=0.3,0.5,0.7,0.9 seed=range(10)
