"""Which data each task has. A scenario turns one dataset into a list of tasks."""

from stability_gap.scenarios.rotation import rotated

__all__ = ["rotated"]
