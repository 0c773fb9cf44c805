"""Incremental joint training: every update draws from all tasks seen so far."""

from collections.abc import Sequence

from stability_gap.data.examples import Examples
from stability_gap.methods.base import Method


class Joint(Method):
    first_order_only = True

    def pool(self, tasks: Sequence[Examples]) -> Sequence[Examples]:
        return tasks
