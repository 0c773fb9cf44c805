head_start:
  _target_: stability_gap.mitigations.HeadStart
