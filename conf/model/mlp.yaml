# The network of the thesis's script, which produced its tables.
_target_: stability_gap.models.mlp
hidden: [400, 400]
