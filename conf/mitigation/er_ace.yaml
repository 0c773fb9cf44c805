er_ace:
  _target_: stability_gap.mitigations.ERACE
