"""The figures for a paper. `two_rivals` states the values that they must show."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import ROOT, curves_of, fake_run
from matplotlib.figure import Figure
from scored_runs import HOSTILE, scored_run, two_rivals

from stability_gap import (
    InputError,
    RunWarning,
    load_probes,
    plot,
    plot_bands,
    plot_curves,
    plot_heatmap,
    plot_switch,
    plot_tradeoff,
)
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting.figures.mean_curves import draw_probe
from stability_gap.reporting.figures.selection import select
from stability_gap.runs import store
from stability_gap.runs.writer import RunWriter

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
SE = 1 / np.sqrt(3)  # Of three values that lie 1 apart.


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    root = tmp_path_factory.mktemp("rivals")
    two_rivals(root)
    return root


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """SGD at two rates and two momenta. ACC is 80 + 100 lr + 10 momentum."""
    root = tmp_path_factory.mktemp("grid")
    for lr in (0.1, 0.01):
        for momentum in (0.5, 0.9):
            overrides = (f"optimizer.lr={lr}", f"optimizer.momentum={momentum}")
            fake_run(root, 80 + 100 * lr + 10 * momentum, overrides=overrides)
    return root


def lines(axes):
    return {line.get_label(): line for line in axes.lines if not line.get_label().startswith("_ch")}


def value(line, step):
    return dict(zip(*line.get_data(), strict=True))[step]


def band_at(axes, index, step):
    corners = axes.collections[index].get_paths()[0].vertices
    return sorted(set(corners[corners[:, 0] == step, 1]))


def legend(axes):
    (found,) = axes.figure.legends or [axes.get_legend()]
    return [text.get_text() for text in found.get_texts()]


def test_bands_are_the_mean_and_its_standard_error(rivals):
    axes = plot_bands(rivals)
    assert legend(axes) == ["a", "b"]
    assert [value(lines(axes)["a"], step) for step in (100, 105)] == pytest.approx([3.01, 3.52])
    assert band_at(axes, 1, 105) == pytest.approx([4.24 - 0.04 * SE, 4.24 + 0.04 * SE])
    assert axes.get_ylabel() == "Task 1 loss (nats)"


def test_switches_at_different_steps_are_aligned_and_each_run_starts_from_its_baseline(tmp_path):
    for seed in range(3):
        scored_run(tmp_path, "early", seed, level=3 + seed, depth=0.5 + seed / 10)
        scored_run(tmp_path, "late", seed, level=9, depth=1 + seed, switches=(150,))
    axes = plot_switch(tmp_path, steps=30)
    early, late = lines(axes).values()
    assert [value(early, step) for step in (2, 3, 12, 13)] == pytest.approx([0, 0.6, 0.6, 0])
    assert [value(late, step) for step in (2, 3, 12, 13)] == pytest.approx([0, 2, 2, 0])
    assert band_at(axes, 0, 5) == pytest.approx([0.6 - 0.1 * SE, 0.6 + 0.1 * SE])
    assert axes.get_xlim()[1] == 30
    assert value(lines(plot_switch(tmp_path, relative=False))["late"], 5) == pytest.approx(11)
    with pytest.raises(InputError, match="switch tasks at different steps"):
        plot_bands(tmp_path)


def test_the_switch_shows_a_gap_that_peaks_late(tmp_path):
    folder = fake_run(tmp_path)
    steps = np.arange(501)
    old = 90 - np.interp(steps, [100, 250, 500], [0, 20, 0])
    with RunWriter(tmp_path / "late", store.read_run(folder).config) as writer:
        writer.finish(curves_of(old, old[100:], switches=[100]), {"diverged_at": None})
    assert plot_switch(tmp_path / "late").get_xlim()[1] == 300


def test_a_legend_names_a_users_class_without_its_modules(tmp_path):
    for path in ("my.nets.Wide", "my.nets.Deep", "other.Deep"):
        scored_run(tmp_path, settings={"model": {"_target_": path}})
    assert legend(plot_bands(tmp_path)) == [
        "a model=my.nets.Deep",
        "a model=Wide",
        "a model=other.Deep",
    ]


def test_a_probe_is_drawn_as_the_mean_of_its_seeds(call):
    folder, name = ROOT / "multirun_outputs" / "moments", "Effective step size: all layers"
    where = {"optimizer": ["rmsprop"], "seed": [0, 1]}
    axes = Figure().subplots()
    (line,) = draw_probe(axes, select([folder], where=where), name).handles
    readings = load_probes(folder, where=where).query("series == 'effective step size'")
    assert line.get_ydata() == pytest.approx(readings.groupby("x")["value"].mean().to_numpy())
    flags = folder, "--where=seed=0", "--where=optimizer=rmsprop", "--kind=probes", "--format=svg"
    done = call(plot.main, *flags, "--probe=effective")
    assert done.out.split() == ["figures/probe_effective_step_size_all_layers.svg"]
    assert name in call(plot.main, *flags, "--probe=sharpness").err


def test_markers_tell_lines_apart_once_the_dashes_repeat(tmp_path):
    for number in range(29):
        scored_run(tmp_path, str(number))
    drawn = lines(plot_curves(tmp_path).axes[0]).values()
    assert len({(line.get_color(), line.get_marker()) for line in drawn}) == 29


def test_a_later_switch_and_task(tmp_path):
    scored_run(tmp_path, switches=(100, 140, 300))
    axes = plot_switch(tmp_path, task=1, steps=100)
    assert axes.get_xlim()[1] == 40
    assert plot_switch(tmp_path, task=2).get_xlabel() == "Updates since task 3 began"
    with pytest.raises(InputError, match="must train after task 2: 3, 4, not 2"):
        plot_switch(tmp_path, task=2, new_task=2)
    with pytest.raises(InputError, match="No task follows task 4"):
        plot_switch(tmp_path, task=4)


def test_the_tradeoff_has_a_point_with_error_bars_per_configuration(rivals):
    axes = plot_tradeoff(rivals)
    points = [line.get_xydata()[0] for line in lines(axes).values()]
    assert np.array(points) == pytest.approx(np.array([[3.01, 0.51], [4.02, 0.22]]))
    across, up = (bars.get_segments()[0] for bars in axes.collections[2:])
    assert across[:, 0] == pytest.approx([4.02 - 0.02 * SE, 4.02 + 0.02 * SE])
    assert up[:, 1] == pytest.approx([0.22 - 0.02 * SE, 0.22 + 0.02 * SE])
    assert axes.get_xlabel() == "final loss, mean of all tasks (nats)"


def test_the_heat_map_puts_each_value_under_its_settings(grid):
    axes = plot_heatmap(grid, metric="ACC", x="optimizer.lr", y="optimizer.momentum")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0.01", "0.1"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0.5", "0.9"]
    assert axes.collections[0].get_array().reshape(2, 2).tolist() == [[86, 95], [90, 99]]
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells[1.5, 0.5] == "95.00" and cells[0.5, 1.5] == "90.00"


@pytest.mark.parametrize(("metric", "bright"), [("ACC", 1.0), ("depth", 0.0)])
def test_brighter_is_better(grid, metric, bright):
    colours = plot_heatmap(grid, metric=metric).collections[0].cmap
    assert sum(colours(bright)) > sum(colours(1 - bright))


def test_the_heat_map_never_averages_configurations(grid):
    with pytest.raises(InputError, match=r"never averaged. They differ in optimizer\.momentum"):
        plot_heatmap(grid, x="optimizer.lr", y="optimizer")
    with pytest.raises(InputError, match=r"Did you mean .optimizer\.lr"):
        plot_heatmap(grid, x="optimizer.rl")


@pytest.mark.parametrize("draw", [plot_bands, plot_switch, plot_tradeoff, plot_heatmap])
def test_each_figure_takes_axes_or_makes_a_column(grid, draw):
    figure = Figure(figsize=(9, 4))
    left, right = figure.subplots(1, 2)
    assert draw(grid, ax=right) is right
    assert right.has_data() and not left.has_data()
    assert list(figure.get_size_inches()) == [9, 4]
    assert draw(grid).figure.get_figwidth() == 3.3


def test_names_set_the_words_and_the_order(rivals):
    assert legend(plot_bands(rivals, names={"Ours": {"name": "b"}})) == ["Ours", "a"]
    with pytest.raises(InputError, match=r"'Ours' fits no configuration\. They have name = a, b"):
        plot_bands(rivals, names={"Ours": {"name": "c"}})


def test_lines_differ_and_their_legend_fits_the_figure(tmp_path):
    for number in range(12):
        scored_run(tmp_path, f"{'a long name ' * number}{number}")
    axes = plot_bands(tmp_path)
    looks = {
        (line.get_color(), line._unscaled_dash_pattern[1] or ()) for line in lines(axes).values()
    }
    assert len(looks) == 12
    axes.figure.draw_without_rendering()
    box = axes.figure.legends[0].get_window_extent()
    assert box.x0 >= 0 and box.x1 <= axes.figure.bbox.x1
    assert box.y0 >= axes.get_window_extent().y1 and box.y1 <= axes.figure.bbox.y1


def test_a_diverged_run_is_left_out_and_named(tmp_path):
    two_rivals(tmp_path)
    scored_run(tmp_path, "a", 3, level=50, diverged_at=150)
    with pytest.warns(RunWarning, match="diverged"):
        axes = plot_bands(tmp_path)
    assert legend(axes) == ["a (1 diverged)", "b"]
    assert value(lines(axes)["a (1 diverged)"], 100) == pytest.approx(3.01)


def test_unlike_scores_never_share_axes(tmp_path):
    scored_run(tmp_path, "a")
    scored_run(tmp_path, "b", score=ACCURACY, level=90)
    with pytest.raises(InputError, match="Different scores"):
        plot_tradeoff(tmp_path)
    assert legend(plot_tradeoff(tmp_path, where={"score": "loss"})) == ["a"]


def test_the_command_writes_each_kind_at_column_width(call, tmp_path, grid):
    done = call(plot.main, grid)
    kinds = ("curves", "switch", "tradeoff", "heatmap")
    files = [f"figures/{kind}.{form}" for kind in kinds for form in ("pdf", "svg")]
    assert done.out.split() == [*files, "figures/table.tex"]
    for kind in kinds:
        pdf = (tmp_path / "figures" / f"{kind}.pdf").read_bytes()
        assert re.search(rb"/MediaBox \[ 0 0 237\.6 ", pdf) and b"/Type3" not in pdf
        svg = ElementTree.parse(tmp_path / "figures" / f"{kind}.svg").getroot()
        assert svg.get("width") == "237.6pt"


def test_the_same_runs_give_the_same_files(call, tmp_path, rivals):
    for out in ("one", "two"):
        call(plot.main, rivals, "--kind", "tradeoff", "--out", out)
    for name in ("tradeoff.pdf", "tradeoff.svg"):
        assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "two" / name).read_bytes()


def test_a_figure_that_cannot_be_drawn_is_skipped_unless_asked_for(call, tmp_path, rivals):
    asked = call(plot.main, rivals, "--kind", "curves,heatmap")
    assert asked.status == 2 and "form no grid" in asked.err
    assert not (tmp_path / "figures").exists()
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures" / "heatmap.pdf").touch()
    done = call(plot.main, rivals, "--format", "svg")
    assert done.status == 0 and "heatmap is not drawn" in done.err
    assert "heatmap.pdf is left from earlier" in done.err


def test_a_users_words_are_drawn_as_text(call, tmp_path):
    for name in (r"$\x{$", "_hidden"):
        for seed in (0, 1):
            scored_run(tmp_path, name, seed, score=HOSTILE, settings={"$a^": seed})
    assert legend(plot_switch(tmp_path, where={"$a^": 0})) == [r"$\x{$", "_hidden"]
    overview = plot_curves(tmp_path, where={"$a^": 0}).axes[0]
    assert legend(overview) == [r"$\x{$ (n=1)", "_hidden (n=1)"]
    done = call(plot.main, tmp_path, "--format", "svg")
    assert done.status == 0 and len(done.out.split()) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kind", "curve"], "Did you mean 'curves'"),
        (["--width", "900"], "not a number of inches from 1.5 to 20"),
        (["--kind", "probes"], "These runs have none"),
        (["--steps", "0"], "whole number from 1"),
        (["--task", "3"], "task 3"),
        (["--out", "a_file"], "a_file"),
    ],
)
def test_bad_flags_are_refused(call, tmp_path, rivals, flags, message):
    (tmp_path / "a_file").touch()
    done = call(plot.main, rivals, *flags)
    assert done.status and message in done.err
