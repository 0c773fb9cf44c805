"""Incremental joint training: every update draws from all tasks seen so far."""

from collections.abc import Sequence

from stability_gap.data.examples import Examples
from stability_gap.methods.base import Method


class Joint(Method):
    """Draw each batch from all tasks so far.

    Example:
        python -m stability_gap.train method=joint
    """

    first_order_only = True
    rehearses = True

    def pool(self, tasks: Sequence[Examples]) -> Sequence[Examples]:
        return tasks
