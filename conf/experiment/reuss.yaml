# @package _global_
# Replay with and without a curriculum, as Reuss runs it at github.com/Arthurreuss/ValleyWalk.
# docs/results/papers.md has the results, and lists how it differs.
defaults:
  - override /method: replay
output_dir: multirun_outputs/reuss
method:
  buffer: 1000
  summed: true
  replacement: true
scenario:
  angles: [0, 90]
  steps_per_task: 235 # One epoch.
  batch_size: 256
  growing: false
eval:
  samples: all
  resample: true # No effect on the whole set, but part of the stored runs' names.
grid:
  - seed=range(5)
  - mitigation=[curriculum] mitigation.curriculum.steps=50 seed=range(5)
  - mitigation=[adaptive_curriculum] mitigation.adaptive_curriculum.floor=0,0.2 seed=range(5)
