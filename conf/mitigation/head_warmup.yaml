head_warmup:
  _target_: stability_gap.mitigations.HeadWarmup
  steps: 50
