"""A secret in the settings reaches no file, and a run replaces only files that it wrote."""

import pytest
from helpers import SMALL, killed_at, small, start_training

import stability_gap
from stability_gap import train
from stability_gap.runs import store

BASE = (*SMALL, "scenario.angles=[0,50,100]", "model.hidden=[12]", "accelerate=false")
LOGIN = ("method._target_=targets.LoggingIn", "method.password=sesame")


def files_with(secret, root):
    return [p.name for p in root.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]


def test_a_secret_reaches_no_file_and_the_run_resumes_and_counts_as_finished(call, tmp_path):
    given = *BASE, *LOGIN, "branch.task=2", "checkpoint_every=2", "save_weights=true"
    killed_at(small(*given), 7)
    assert len(list(tmp_path.rglob("*.pt"))) == 2
    assert files_with("sesame", tmp_path) == []
    assert "resumed from its checkpoint at step 6" in call(train.main, *given).out
    assert "nothing was trained" in call(train.main, *given).out
    assert call(train.main, *given, "seed=1").status == 1
    assert files_with("was refused", tmp_path) == [store.UNFINISHED]
    assert files_with("sesame", tmp_path) == []


def test_a_secret_reaches_no_file_of_submitit(tmp_path):
    launcher = "-m", "hydra/launcher=submitit_local", "seed=0,1"
    out, errors = start_training(tmp_path, *BASE, *LOGIN, *launcher).communicate()
    assert "1 of 2 runs finished" in out and "was refused" in errors
    assert len(list(tmp_path.rglob("*.pkl"))) == 4
    assert files_with("sesame", tmp_path) == [] and "sesame" not in out + errors


@pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
def test_settings_that_are_stored_as_hidden_still_keep_runs_apart(call, tmp_path):
    given = "scenario.angles=[0]", LOGIN[0], "method.password=one,other", "seed=0,1"
    call(train.main, "-m", "hydra/launcher=basic", *BASE, *given)
    assert stability_gap.load_summary(tmp_path)["n"].tolist() == [2, 2]


def test_a_users_files_in_a_runs_folder_are_kept(call):
    folder = small(*BASE).folder
    folder.mkdir(parents=True)
    names = store.WEIGHTS, store.PLOT, store.SUMMARY, store.CURVES, ".notes.tmp"
    for overwrite in ("false", "true"):
        for name in names:
            (folder / name).write_text(f"mine, before overwrite={overwrite}")
        sweep = "-m", "hydra/launcher=basic", f"overwrite={overwrite}"
        assert call(train.main, *sweep, *BASE).status == 0
    assert len(files_with("overwrite=false", folder)) == 4
    assert len(files_with("overwrite=true", folder)) == 5
