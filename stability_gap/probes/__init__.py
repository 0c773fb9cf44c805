"""Measurements of a run other than its score. They leave no trace on the training."""

from stability_gap.probes.angles import Angles
from stability_gap.probes.outputs import Classes, Loss
from stability_gap.probes.path import Path
from stability_gap.probes.sharpness import Sharpness
from stability_gap.probes.update import UpdateSize

__all__ = ["Angles", "Classes", "Loss", "Path", "Sharpness", "UpdateSize"]
