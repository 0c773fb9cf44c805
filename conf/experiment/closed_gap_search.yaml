# @package _global_
# Every trial that led to closed_gap, on the validation split and on a seed that no reported run has.
output_dir: multirun_outputs/closed_gap_search
seed: 100
eval:
  split: validation
  samples: all
  resample: true # No effect on the whole set, but part of the stored runs' names.
grid:
  # The first round.
  - eval.schedule=near_switch optimizer=nag mitigation=[curriculum] mitigation.curriculum.steps=100
  - >-
    eval.schedule=near_switch optimizer=muon optimizer.lr=0.005 mitigation=[curriculum]
    mitigation.curriculum.steps=60
  - >-
    eval.schedule=near_switch optimizer=nag mitigation=[curriculum,lpr]
    mitigation.curriculum.steps=40 mitigation.lpr.strength=4
  - >-
    eval.schedule=near_switch optimizer=nag optimizer.lr=0.2 mitigation=[curriculum,lpr]
    mitigation.curriculum.steps=40 mitigation.lpr.strength=10
  - >-
    eval.schedule=near_switch optimizer=nag optimizer.lr=0.2 mitigation=[curriculum,lpr]
    mitigation.curriculum.steps=60 mitigation.lpr.strength=4 schedule.warmup=30
    schedule.decay=linear
  - >-
    eval.schedule=near_switch optimizer=nag mitigation=[curriculum,lpr]
    mitigation.curriculum.steps=40 mitigation.lpr.strength=10 mitigation.lpr.only_new=true
    mitigation.lpr.fade=300
  - >-
    eval.schedule=near_switch optimizer=nag mitigation=[lpr] mitigation.lpr.strength=10
    mitigation.lpr.only_new=true mitigation.lpr.fade=300
  - >-
    eval.schedule=near_switch optimizer=nag mitigation=[lpr] mitigation.lpr.strength=4
    mitigation.lpr.only_new=true mitigation.lpr.fade=200
  - >-
    eval.schedule=near_switch optimizer=nag optimizer.lr=0.15,0.2 mitigation=[lpr]
    mitigation.lpr.strength=10 mitigation.lpr.only_new=true mitigation.lpr.fade=200
  # The second, evaluated at every step.
  - >-
    optimizer=nag optimizer.lr=0.15 mitigation=[lpr] mitigation.lpr.only_new=true
    mitigation.lpr.strength=10 mitigation.lpr.fade=200
  - >-
    optimizer=nag optimizer.lr=0.15 mitigation=[lpr] mitigation.lpr.only_new=true
    mitigation.lpr.strength=5 mitigation.lpr.fade=500
  - >-
    optimizer=nag mitigation=[lpr] mitigation.lpr.only_new=true mitigation.lpr.strength=4
    mitigation.lpr.fade=300 mitigation.lpr.samples=4000
  - >-
    optimizer=nag optimizer.lr=0.15 mitigation=[lpr,projection]
    mitigation.projection.reweight=false mitigation.lpr.only_new=true mitigation.lpr.strength=10
    mitigation.lpr.fade=150
  - optimizer=soap optimizer.lr=0.0005 mitigation=[curriculum] mitigation.curriculum.steps=300
  - optimizer=soap optimizer.lr=0.0015 mitigation=[curriculum] mitigation.curriculum.steps=200
  - optimizer=soap optimizer.lr=0.0012 mitigation=[curriculum] mitigation.curriculum.steps=250
