"""Remedies for the gap, which stack on top of any method. docs/mitigations.md describes them."""

from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext
from stability_gap.mitigations.curriculum import AdaptiveCurriculum, Balanced, Curriculum
from stability_gap.mitigations.er_ace import ERACE
from stability_gap.mitigations.head import FrozenRows, HeadStart, HeadWarmup, init_from_class_means
from stability_gap.mitigations.lpr import LPR
from stability_gap.mitigations.ncm import NearestClassMean
from stability_gap.mitigations.neuronal_decay import NeuronalDecay
from stability_gap.mitigations.ngm import NGM
from stability_gap.mitigations.own_loop import Mitigator
from stability_gap.mitigations.projection import Projection

__all__ = [
    "ERACE",
    "LPR",
    "NGM",
    "AdaptiveCurriculum",
    "Balanced",
    "Curriculum",
    "FrozenRows",
    "Gradients",
    "HeadStart",
    "HeadWarmup",
    "Mitigation",
    "MitigationContext",
    "Mitigator",
    "NearestClassMean",
    "NeuronalDecay",
    "Projection",
    "init_from_class_means",
]
