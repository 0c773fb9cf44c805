"""Measure, compare and explain the stability gap in continual learning.

The names in `__all__` are the public Python API; docs/aggregating.md describes them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stability_gap.errors import InputError, RunWarning

if TYPE_CHECKING:
    from stability_gap.analysis.api import load_curves, load_runs, load_summary, plot_curves

__version__ = "0.1.0"
__all__ = ["InputError", "RunWarning", "load_curves", "load_runs", "load_summary", "plot_curves"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # On first use, so that the commands start without pandas.
        return getattr(import_module("stability_gap.analysis.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
