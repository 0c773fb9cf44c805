projection:
  _target_: stability_gap.mitigations.Projection
  rule: agem
  margin: 0.5
  reweight: true
