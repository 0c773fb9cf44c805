"""Each work's measures of one run, as its own code defines them."""

import numpy as np

from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import compute_metrics
from stability_gap.metrics.windows import FIRST_TIME


def _first_task(curves: Curves, first: int, last: int) -> list[float]:
    """Return the first task's values from step `first` to step `last`."""
    steps, values = curves.task(0)
    return values[(first <= steps) & (steps <= last)].tolist()


def depths(curves: Curves, variant: str) -> list[float]:
    """Return, per switch, the first task's last value before it minus its lowest until the next.

    Under `thesis` the model is evaluated before each update, and under `equations` after it.
    """
    found = []
    shift = FIRST_TIME[variant] - 1
    for switch, end in zip(curves.switches, curves.bounds[2:], strict=True):
        (before,) = _first_task(curves, switch + shift, switch + shift)
        found.append(before - min(_first_task(curves, switch + shift + 1, end + shift)))
    return found


def reuss(curves: Curves) -> dict[str, float]:
    """Return Reuss's measures. Only min-ACC leaves out the first update after the switch."""
    (depth,) = depths(curves, "equations")
    (_, switch, end) = curves.bounds
    return {
        "depth": max(depth, 0),
        "min-ACC": min(_first_task(curves, switch + 2, end)),
        "ACC": compute_metrics(curves, "equations").overall["ACC"],
    }


def rodriguez_garcia(curves: Curves) -> dict[str, float]:
    """Return the measures of Rodriguez-Garcia et al., who evaluate only the first task."""
    depth = float(np.mean(depths(curves, "equations")))
    return {"depth": depth, "final accuracy": float(curves.values[-1, 0])}


def rodriguez_garcia_first_switch(curves: Curves) -> dict[str, float]:
    (before,) = _first_task(curves, curves.switches[0], curves.switches[0])
    return {"accuracy before the switch": before, "depth": depths(curves, "equations")[0]}


def zhankov(curves: Curves) -> dict[str, float]:
    found = {f"depth at switch {n}": x for n, x in enumerate(depths(curves, "thesis"), 1)}
    return found | {"ACC": compute_metrics(curves, "thesis").overall["ACC"]}
