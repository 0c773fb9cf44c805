"""Which data each task has. A scenario turns one dataset into a list of tasks."""

from stability_gap.scenarios.by_domain import domains
from stability_gap.scenarios.permutation import permuted
from stability_gap.scenarios.rotation import evenly_rotated, rotated
from stability_gap.scenarios.splitting import more_data, split

__all__ = ["domains", "evenly_rotated", "more_data", "permuted", "rotated", "split"]
