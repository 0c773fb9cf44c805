ngm:
  _target_: stability_gap.mitigations.NGM
  rate: 0.5
  decay: 0.9
