# @package _global_
# A pretrained ResNet-18 learns the photos of PACS, and then photos and sketches. It trains its head
# alone, LoRA adapters, or all its weights. Each has a control that stays on photos, from the same
# trunk. `make pacs` downloads the images.
defaults:
  - override /model: timm
  - override /scenario: domains
  - override /data: folder
output_dir: multirun_outputs/pacs
model:
  id: resnet18.a1_in1k
  size: 96 # A fifth of the work of its own 224.
data:
  path: downloads/PACS
scenario:
  order: [photo, sketch]
  steps_per_task: [100, 60]
  batch_size: 32
eval:
  schedule: regular
  every: 10
  new_every: 20
  samples: 300
branch:
  task: 2
  eval:
    every: 2
  scenario:
    control: false
grid:
  - freeze=[backbone] freeze_batch_norm=true optimizer.lr=0.003 branch.scenario.control=false,true seed=range(3)
  - adapter=lora optimizer.lr=0.001 branch.scenario.control=false,true seed=range(3)
  - lr_factors={head:10} optimizer.lr=0.0001 branch.scenario.control=false,true seed=range(3)
