"""The figures of one run and of `plot_curves`, for any score and for curves with holes."""

import io

import numpy as np
import pytest
from helpers import curves_of
from scored_runs import HOSTILE, scored_run, two_rivals

from stability_gap import InputError, plot_curves
from stability_gap.metrics.scores import ACCURACY, PERPLEXITY
from stability_gap.reporting.plots import plot_run
from stability_gap.runs import store
from stability_gap.runs.writer import RunWriter

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")


def only_curves(root):
    (folder,) = store.find_runs([root])
    return store.read_run(folder).curves


def test_each_score_has_its_own_axes(tmp_path):
    two_rivals(tmp_path, ACCURACY, scale=22)
    two_rivals(tmp_path, PERPLEXITY, scale=100, switches=(0, 0), schedule="near_switch")
    accuracy, _, whole, zoom = plot_curves(tmp_path).axes
    assert accuracy.get_ylabel() == "Task 1 accuracy (%)"
    for axes in (whole, zoom):
        assert axes.get_ylabel() == "Task 1 perplexity"
        peaks = [line.get_ydata().max() for line in axes.lines[:2]]
        assert peaks == pytest.approx([352, 424])
        low, high = axes.get_ylim()
        assert 250 < low < 301 and 424 < high < 500
        assert axes.get_xlim()[0] < 0


def test_a_zoom_on_sparse_steps_is_drawn_to_its_edges(tmp_path):
    scored_run(tmp_path, schedule="near_switch")
    _, zoom = plot_curves(tmp_path).axes
    steps, values = zoom.lines[0].get_data()
    assert (steps[0], steps[-1]) == zoom.get_xlim() == (92, 140)
    assert list(steps[values == 3.5]) == list(range(103, 113))


def test_a_task_that_was_never_evaluated(tmp_path):
    scored_run(tmp_path, switches=(0,), unseen_last=True)
    (legend,) = plot_run(only_curves(tmp_path)).legends
    assert [text.get_text() for text in legend.get_texts()] == ["Task 1"]
    with pytest.raises(InputError, match="Task 2 was never evaluated"):
        plot_curves(tmp_path, task=2)
    scored_run(tmp_path, "whole", switches=(0,))
    with pytest.warns(match="no curve of task 2"):
        (legend,) = plot_curves(tmp_path, task=2).legends
    assert [text.get_text() for text in legend.get_texts()] == ["whole (n=1)"]


def test_a_task_that_is_no_longer_evaluated_at_the_switch(tmp_path):
    curves = curves_of([80] * 15 + [np.nan] * 26, [70] * 21, switches=[20])
    with RunWriter(tmp_path / "run", {"source": "log", "name": "a", "seed": 0}) as writer:
        writer.finish(curves, {})
    assert plot_curves(tmp_path).axes[0].get_ylim() == (77, 81)


def test_a_name_is_no_mathtext_and_values_are_not_clipped(tmp_path):
    scored_run(tmp_path, score=HOSTILE, level=-500, depth=40)
    for figure in (plot_run(only_curves(tmp_path)), plot_curves(tmp_path)):
        figure.savefig(io.BytesIO(), format="raw", dpi=20)  # Mathtext would fail on the name.
        axes = figure.axes[0]
        assert HOSTILE.label in axes.get_ylabel().replace("\n", " ")
        assert not axes.yaxis.label.get_parse_math()
        low, high = axes.get_ylim()
        assert -520 < low < -500 and -460 < high < -440
