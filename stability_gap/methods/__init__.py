"""What one update trains on, and with which gradient."""

from stability_gap.methods.agem import AGEM
from stability_gap.methods.base import Batch, Finetune, Method
from stability_gap.methods.ewc import EWC
from stability_gap.methods.gem import GEM
from stability_gap.methods.joint import Joint
from stability_gap.methods.lwf import LwF
from stability_gap.methods.replay import Replay
from stability_gap.methods.reservoir import DERPlusPlus, Reservoir

__all__ = [
    "AGEM",
    "EWC",
    "GEM",
    "Batch",
    "DERPlusPlus",
    "Finetune",
    "Joint",
    "LwF",
    "Method",
    "Replay",
    "Reservoir",
]
