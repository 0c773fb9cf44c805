"""What a model is trained for: a loss per example, and the score that evaluates it."""

from stability_gap.objectives.base import Objective
from stability_gap.objectives.classification import Classification
from stability_gap.objectives.language import LanguageModelling

__all__ = ["Classification", "LanguageModelling", "Objective"]
