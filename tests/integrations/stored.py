"""What a callback has stored."""

import numpy as np

from stability_gap.runs import store


def curves_of(gap):
    return store.read_run(gap.folder).curves


def assert_same_curves(gap, other):
    ours, theirs = curves_of(gap), curves_of(other)
    assert (ours.switches, list(ours.steps)) == (theirs.switches, list(theirs.steps))
    np.testing.assert_array_equal(ours.values, theirs.values)
