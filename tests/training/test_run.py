"""When a stored run is served, and when it is not."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, fake_run, killed_at, small
from targets import blobs

from stability_gap import RunWarning, train
from stability_gap.data.idx import NAMES
from stability_gap.runs import corrections, migrations, store
from stability_gap.training import checkpoints

TWO = (*SMALL, "scenario.angles=[0,50]", "model.hidden=[12]")


def from_before_the_corrections(root, *overrides):
    path = fake_run(root / "outputs", overrides=(*TWO, *overrides)) / store.RECORD
    record = json.loads(path.read_text()) | {"engine": "tuned", "fallback": None}
    del record["revision"]
    path.write_text(json.dumps(record))
    return store.read_run(path.parent)


SWEEP = "-m", "hydra/launcher=basic"


@pytest.mark.parametrize(
    ("overrides", "launch"),
    [
        (["optimizer=muon"], ()),
        (["method=gem"], SWEEP),
        (["branch.task=2", "optimizer@branch.optimizer=muon"], SWEEP),
        (["model._target_=targets.altered", "+model.how=shared_layer"], SWEEP),
    ],
)
def test_an_outdated_run_is_kept_marked_and_trained_again(call, tmp_path, overrides, launch):
    old = from_before_the_corrections(tmp_path, *overrides)
    assert "outdated" in call(train.main, *launch, *TWO, *overrides).err
    new, kept = map(store.read_run, store.find_runs([tmp_path]))
    assert (new.folder, new.record["steps"]) == (old.folder, 8)
    assert kept.record == old.record
    assert corrections.outdated_reason(kept) and not corrections.outdated_reason(new)
    assert "nothing was trained" in call(train.main, *TWO, *overrides).out


@pytest.mark.parametrize(
    "overrides", [["method=agem"], ["model._target_=targets.altered", "+model.how=not"]]
)
def test_other_runs_of_that_release_are_served(call, tmp_path, overrides):
    old = from_before_the_corrections(tmp_path, *overrides)
    assert "nothing was trained" in call(train.main, *TWO, *overrides).out
    assert migrations.unchecked_model_reason(old.record, old.folder) is None


def test_a_checkpoint_from_before_a_correction_is_not_resumed(tmp_path, monkeypatch):
    job = small(*TWO, "method=gem", "checkpoint_every=2", f"output_dir={tmp_path}")
    save = checkpoints.save
    monkeypatch.setattr(checkpoints, "save", lambda path, state, stamp: save(path, state, ""))
    killed_at(job, 7)
    with pytest.warns(RunWarning, match="have changed since"):
        assert job.run(job.prepare()).record["resumed_at"] is None


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.EMFILE])
def test_a_run_that_cannot_be_read_now_is_not_called_damaged(call, tmp_path, monkeypatch, number):
    def read_text(path, *given, **more):
        if path.name == store.CURVES:
            raise OSError(number, "not now")
        return real(path, *given, **more)

    folder, real = fake_run(tmp_path / "outputs", overrides=TWO), Path.read_text
    monkeypatch.setattr(Path, "read_text", read_text)
    result = call(train.main, *TWO)
    assert (result.status, "(unreadable): curves.csv: not now" in result.err) == (2, True)
    assert sorted(path.name for path in folder.iterdir()) == [store.CURVES, store.RECORD]


def write_dataset(folder, shift):
    folder.mkdir()
    (x, y), (test_x, test_y) = ([part.numpy() for part in pair] for pair in blobs())
    for name, array in zip(NAMES, (x[:, 0], y, test_x[:, 0], (test_y + shift) % 10), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / name).write_bytes(header + array.astype(np.uint8).tobytes())


def test_unverified_data_are_told_apart_by_their_content(call, tmp_path):
    for name, shift in {"a": 0, "copy": 0, "other": 1}.items():
        write_dataset(tmp_path / name, shift)
    given = *TWO[1:], "data=fashion_mnist", "data.verify=false", "data.download=false"
    assert call(train.main, *given, "data.root=a").status == 0
    assert "nothing was trained" in call(train.main, *given, "data.root=copy").out
    assert "another data.name" in call(train.main, *given, "data.root=other").err
    sweep = call(train.main, "-m", "hydra/launcher=basic", *given, "seed=1", "data.root=a,other")
    assert sweep.status == 1 and "data.root=other: Another run of this name" in sweep.err

    fake_run(tmp_path / "older", overrides=(*given, "data.root=a"))  # It has no digest.
    assert call(train.main, *given, "data.root=a", "output_dir=older").status == 0
    assert call(train.main, *given, "data.root=other", "output_dir=older").status == 2


def test_a_users_dataset_from_another_root_is_not_served(call):
    given = *TWO, "data._target_=targets.blobs_in"
    assert call(train.main, *given, "+data.root=small").status == 0
    assert "nothing was trained" in call(train.main, *given, "+data.root=small").out
    assert "another data.name" in call(train.main, *given, "+data.root=larger").err
    both = "-m", "hydra/launcher=basic", "seed=1", "+data.root=small,larger"
    assert "data.root=larger: Another run of this name" in call(train.main, *given, *both).err
