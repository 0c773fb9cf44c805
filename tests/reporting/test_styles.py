"""Any two configurations look different."""

import pytest

from stability_gap.analysis.pooling import Group
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting.styles import LineStyle, line_styles

BLUE, GREEN, PINK, RED = "#0072B2", "#009E73", "#CC79A7", "#D55E00"


def styles_of(*optimizers):
    return line_styles([Group({"optimizer": o}, {}, ACCURACY, (), [], 0) for o in optimizers])


def test_an_optimizer_keeps_its_colour_whatever_else_is_drawn():
    assert styles_of("sgd") == [LineStyle(BLUE, "solid", "circle")]
    styles = styles_of("adagrad", "lion", "sgd")
    assert [styles[0].colour, styles[2].colour] == [GREEN, BLUE]


def test_seven_configurations_get_seven_colours_even_of_one_optimizer():
    styles = styles_of(*["adam"] * 6, "rmsprop")
    assert len({style.colour for style in styles}) == 7
    assert {style.dash for style in styles} == {"solid"}
    assert [styles[0].colour, styles[6].colour] == [RED, PINK]


def test_more_configurations_share_their_optimizers_colour_and_differ_in_dash():
    styles = styles_of(*["adam"] * 4, *["sgd"] * 4)
    assert [style.colour for style in styles] == [RED] * 4 + [BLUE] * 4
    assert [style.dash for style in styles] == ["solid", "dash", "dot", "dashdot"] * 2


@pytest.mark.parametrize("names", [["sgd"], ["adam", "nag", "lion"], list("abcdefg"), range(99)])
def test_no_two_lines_and_no_two_points_look_alike(names):
    for size in range(1, 78):
        styles = styles_of(*(names[i % len(names)] for i in range(size)))
        assert len({(style.colour, style.marker) for style in styles}) == size
        assert len({(style.colour, style.dash) for style in styles}) == min(size, 28)
