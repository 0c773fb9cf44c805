"""Networks. Each is built from the shape of one image and the number of classes."""

from stability_gap.models.perceptron import mlp

__all__ = ["mlp"]
