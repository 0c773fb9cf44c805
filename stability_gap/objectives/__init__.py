"""What a model is trained for: a loss per example, and the score that evaluates it."""

from stability_gap.objectives.base import Objective
from stability_gap.objectives.classification import Classification

__all__ = ["Classification", "Objective"]
