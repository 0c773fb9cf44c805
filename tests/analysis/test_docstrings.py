"""The public functions on arrays and stored runs explain themselves, and their examples hold."""

import doctest

import pytest
from helpers import ROOT

import stability_gap

NAMES = [
    *("gap_metrics", "window_metrics", "noise_floor", "bootstrap_interval", "plot_curves"),
    *("load_summary", "load_runs", "load_curves", "load_probes", "compare_runs"),
    *("plot_bands", "plot_switch", "plot_tradeoff", "plot_heatmap", "format_table"),
]


@pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
@pytest.mark.parametrize("name", NAMES)
def test_the_example_gives_what_it_shows(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    function = getattr(stability_gap, name)
    assert all(f"{part}:" in function.__doc__ for part in ("Args", "Returns", "Example"))
    (example,) = doctest.DocTestFinder().find(function)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
