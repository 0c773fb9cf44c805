"""The guard, which keeps the drop on old data within a budget. docs/guard.md describes it."""

from stability_gap.guard.in_run import GuardedUpdates

__all__ = ["GuardedUpdates"]
