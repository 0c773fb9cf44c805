"""From a gradient to an update: optimizers, their schedules, and their state at a switch."""

from stability_gap.optimizers.composites import sam, sgd_with_plain_head
from stability_gap.optimizers.muon import Muon

__all__ = ["Muon", "sam", "sgd_with_plain_head"]
