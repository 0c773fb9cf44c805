# @package _global_
# The five optimizers on the network that the thesis's text describes.
output_dir: multirun_outputs/three_layers
eval:
  samples: 2048
  resample: true
grid:
  - model=mlp3 optimizer=sgd,nag,adagrad,rmsprop,adam seed=range(5)
