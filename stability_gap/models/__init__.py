"""Networks: our own, which are built from an image's shape and the classes, and pretrained ones."""

from stability_gap.models.adapters import lora
from stability_gap.models.convolutional import cnn, resnet18
from stability_gap.models.hugging_face import HuggingFace
from stability_gap.models.perceptron import mlp
from stability_gap.models.timm_models import Timm

__all__ = ["HuggingFace", "Timm", "cnn", "lora", "mlp", "resnet18"]
