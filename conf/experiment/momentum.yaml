# @package _global_
# Is it momentum, or the effective step lr / (1 - momentum)? Nine branches from one state.
output_dir: multirun_outputs/momentum
scenario:
  angles: [0, 50]
  steps_per_task: [500, 250]
eval:
  samples: 2048
  resample: false
branch:
  task: 2
grid:
  - +branch.optimizer.momentum=0.9 branch.optimizer.lr=0.01,0.03,0.1 seed=range(5)
  - +branch.optimizer.momentum=0.5 branch.optimizer.lr=0.05,0.15,0.5 seed=range(5)
  - +branch.optimizer.momentum=0 branch.optimizer.lr=0.1,0.3,1 seed=range(5)
