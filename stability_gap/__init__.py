"""Measure, compare and explain the stability gap in continual learning.

The names in `__all__` are the public Python API; docs/architecture.md says where each is described.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stability_gap.errors import InputError, RunWarning

if TYPE_CHECKING:
    from stability_gap.analysis.frames import (
        compare_runs,
        load_curves,
        load_probes,
        load_runs,
        load_summary,
    )
    from stability_gap.analysis.statistics import bootstrap_interval
    from stability_gap.diagnosis.own_model import diagnose
    from stability_gap.guard.own_loop import Guard
    from stability_gap.metrics.arrays import gap_metrics, noise_floor, window_metrics
    from stability_gap.metrics.scores import Score
    from stability_gap.recording.budget import BudgetStop
    from stability_gap.recording.recorder import Recorder
    from stability_gap.reporting.for_papers import (
        format_table,
        plot_bands,
        plot_curves,
        plot_heatmap,
        plot_switch,
        plot_tradeoff,
    )
    from stability_gap.reporting.verdicts import load_verdicts, verdicts
    from stability_gap.training.api import RunResult, run
    from stability_gap.training.hooks import Hook, HookContext

__version__ = "0.6.0"
__all__ = [
    "BudgetStop",
    "Guard",
    "Hook",
    "HookContext",
    "InputError",
    "Recorder",
    "RunResult",
    "RunWarning",
    "Score",
    "bootstrap_interval",
    "compare_runs",
    "diagnose",
    "format_table",
    "gap_metrics",
    "load_curves",
    "load_probes",
    "load_runs",
    "load_summary",
    "load_verdicts",
    "noise_floor",
    "plot_bands",
    "plot_curves",
    "plot_heatmap",
    "plot_switch",
    "plot_tradeoff",
    "run",
    "verdicts",
    "window_metrics",
]


_MODULES = {
    "BudgetStop": "recording.budget",
    "Guard": "guard.own_loop",
    "Hook": "training.hooks",
    "HookContext": "training.hooks",
    "Recorder": "recording.recorder",
    "RunResult": "training.api",
    "Score": "metrics.scores",
    "bootstrap_interval": "analysis.statistics",
    "compare_runs": "analysis.frames",
    "diagnose": "diagnosis.own_model",
    "format_table": "reporting.for_papers",
    "gap_metrics": "metrics.arrays",
    "load_curves": "analysis.frames",
    "load_probes": "analysis.frames",
    "load_runs": "analysis.frames",
    "load_summary": "analysis.frames",
    "load_verdicts": "reporting.verdicts",
    "noise_floor": "metrics.arrays",
    "plot_bands": "reporting.for_papers",
    "plot_curves": "reporting.for_papers",
    "plot_heatmap": "reporting.for_papers",
    "plot_switch": "reporting.for_papers",
    "plot_tradeoff": "reporting.for_papers",
    "run": "training.api",
    "verdicts": "reporting.verdicts",
    "window_metrics": "metrics.arrays",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the commands start without pandas or torch."""
    if name in _MODULES:
        return getattr(import_module(f"stability_gap.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
