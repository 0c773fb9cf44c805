"""What a callback has stored."""

import json

import numpy as np
from helpers import ROOT

from stability_gap.runs import store

OLD_SETTINGS = {"hf_token": "hf_abcdefghijklmnopqrstuvwx", "lr": 1}  # Of the samples.


def old_saved(trainer):
    """Return what a callback with state format 1 saved in a trainer's checkpoint, by its run."""
    path = ROOT / "tests" / "samples" / "recording_state_1_in_checkpoints.json"
    return json.loads(path.read_text())[trainer]


def curves_of(gap):
    return store.read_run(gap.folder).curves


def assert_same_curves(gap, other):
    ours, theirs = curves_of(gap), curves_of(other)
    assert (ours.switches, list(ours.steps)) == (theirs.switches, list(theirs.steps))
    np.testing.assert_array_equal(ours.values, theirs.values)
