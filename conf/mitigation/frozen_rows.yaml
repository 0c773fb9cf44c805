frozen_rows:
  _target_: stability_gap.mitigations.FrozenRows
