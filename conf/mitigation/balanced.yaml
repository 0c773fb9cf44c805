balanced:
  _target_: stability_gap.mitigations.Balanced
