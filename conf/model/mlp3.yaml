# The network that the thesis's text describes.
_target_: stability_gap.models.mlp
hidden: [400, 400, 400]
