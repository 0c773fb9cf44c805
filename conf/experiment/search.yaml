# @package _global_
# How small can the gap get? Each optimizer gets the same six trials, on the validation split and
# on a seed that no reported run has.
output_dir: multirun_outputs/search
seed: 100
eval:
  split: validation
  every: 2
  samples: 2048
  resample: false
grid:
  - optimizer=sgd,rmsprop,adam,schedulefree
  - optimizer=sgd,rmsprop,adam,schedulefree switch=reset
  - optimizer=sgd,rmsprop,adam,schedulefree switch=keep,reset schedule.warmup=100
  - optimizer=sgd,rmsprop,adam,schedulefree eval.average=0.98 schedule.warmup=0,100
