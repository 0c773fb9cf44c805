# @package _global_
# Table 7 of the thesis: 49 configurations, 5 seeds. It needs only the final accuracy.
output_dir: multirun_outputs/grid
eval:
  every: ${scenario.steps_per_task}
  samples: 2048
  resample: true
grid:
  - optimizer=sgd optimizer.lr=0.001,0.01,0.1 optimizer.momentum=0,0.3,0.5,0.7,0.9 seed=range(5)
  - optimizer=nag optimizer.lr=0.001,0.01,0.1 optimizer.momentum=0.3,0.5,0.7,0.9 seed=range(5)
  - optimizer=adagrad optimizer.lr=0.0001,0.001,0.01,0.1 seed=range(5)
  - optimizer=rmsprop optimizer.lr=0.0001,0.001,0.01 optimizer.alpha=0.9,0.99 seed=range(5)
  - >-
    optimizer=adam optimizer.lr=0.0001,0.001,0.01
    optimizer.betas=[0.9,0.99],[0.9,0.999],[0.99,0.99],[0.99,0.999] seed=range(5)
