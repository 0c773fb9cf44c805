# @package _global_
# Why is Adam's gap deeper than RMSprop's? Branches from Adam's state, each without one suspect.
output_dir: multirun_outputs/moments
scenario:
  angles: [0, 50]
  steps_per_task: [500, 250]
eval:
  samples: 2048
  resample: false
grid:
  - >-
    optimizer=adam probe=update branch.task=2
    +branch.optimizer.betas=[0.9,0.99],[0,0.99],[0.9,0.9],[0,0.9] seed=range(10)
  - optimizer=adam probe=update branch.task=2 branch.switch=reset_first,reset_second seed=range(10)
  - optimizer=rmsprop probe=update seed=range(10)
