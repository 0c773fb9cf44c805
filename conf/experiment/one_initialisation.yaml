# @package _global_
# Cells of the grid with every seed started from the same weights, as in the thesis's script.
# Beside the grid, they show how much of the spread comes from the initialisation.
output_dir: multirun_outputs/one_initialisation
init_seed: 0
eval:
  every: ${scenario.steps_per_task}
  samples: 2048
  resample: true
grid:
  - optimizer=sgd optimizer.lr=0.001 optimizer.momentum=0,0.9 seed=range(5)
  - optimizer=sgd optimizer.lr=0.1 seed=range(5)
