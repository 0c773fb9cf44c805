import errno
import json
import os

import numpy as np
import pytest
from helpers import ROOT, TINY, config, curves_of, fake_run
from hypothesis import given
from hypothesis import strategies as st

from stability_gap import report, train
from stability_gap.config.identity import folder_name
from stability_gap.metrics.definitions import VARIANTS, compute_metrics
from stability_gap.metrics.scores import LOSS, Score
from stability_gap.runs import store
from stability_gap.runs.csv_files import curves_from_csv, curves_to_csv


@given(st.lists(st.floats(0, 100), min_size=5, max_size=30))
def test_curves_are_stored_losslessly(values):
    curves = curves_of(values, values[1:], values[2:], values[3:], switches=[1, 2, 3])
    np.testing.assert_array_equal(
        curves_from_csv(curves_to_csv(curves), (1, 2, 3)).values, curves.values
    )


def test_csv_layout():
    curves = curves_of([10, 96.533203125, 50], [1 / 3, 2], switches=[1])
    assert curves_to_csv(curves).splitlines() == [
        "step,task_1,task_2",
        "0,10.0,",
        "1,96.533203125,0.3333333333333333",
        "2,50.0,2.0",
    ]


def test_the_sample_of_format_1_opens_and_keeps_its_name():
    (folder,) = store.find_runs([ROOT / "tests" / "samples" / "format_1"])
    run = store.read_run(folder)
    assert run.record["format_version"] == 1
    assert (
        folder.name == folder_name(run.config) == folder_name(config(*TINY, "eval.resample=true"))
    )
    for variant in VARIANTS:
        metrics = compute_metrics(run.curves, variant)
        today, stored = store.without_nan(metrics.overall | metrics.counts), run.record["metrics"]
        assert {key: today[key] for key in stored[variant]} == pytest.approx(stored[variant])


def test_an_old_record_gets_the_keys_that_it_lacks(tmp_path):
    path = fake_run(tmp_path) / store.RECORD
    record = json.loads(path.read_text()) | {"format_version": 1}
    del record["revision"], record["task_names"]
    path.write_text(text := json.dumps(record))
    found = store.read_run(path.parent).record
    assert (found["revision"], found["training_threads"]) == (0, 1)
    assert (found["test_sizes"], found["task_names"]) == ([10_000, 10_000], [None, None])
    assert path.read_text() == text


def test_the_sample_of_format_2_opens_with_its_score():
    (folder,) = store.find_runs([ROOT / "tests" / "samples" / "format_2"])
    run = store.read_run(folder)
    assert (run.record["format_version"], folder.name) == (2, folder_name(run.config))
    assert run.curves.score == Score("error", higher_is_better=False, unit="cm")
    assert run.curves.switches == (0,)
    assert run.curves.task(0)[1].tolist() == [1, 2, 4, 3, 1.5, 1.5]
    assert compute_metrics(run.curves).overall["depth"] == 3
    assert run.curves.names == (None, None)


def test_the_sample_of_format_3_opens_with_its_names():
    (folder,) = store.find_runs([ROOT / "tests" / "samples" / "format_3"])
    run = store.read_run(folder)
    assert (run.record["format_version"], folder.name) == (3, folder_name(run.config))
    assert run.curves.names == ("Español", None)
    assert compute_metrics(run.curves).overall["depth"] == 2


def test_the_samples_of_format_3_with_its_optional_keys_open(call):
    root = ROOT / "tests" / "samples" / "format_3_kinds"
    pretrained, arm, recorded, guarded = map(store.read_run, store.find_runs([root]))
    assert (arm.config["source"], arm.curves.plan.control_from) == ("diagnosis", 1)
    assert len(pretrained.record["pretrained_sha256"]) == 64
    assert len(pretrained.record["class_names"]) == 3
    assert [breach["step"] for breach in recorded.record["breaches"]] == [1]
    assert len(recorded.record["test_sha256"]) == 2
    assert guarded.probes["learning rate"]["lr"] and guarded.probes["guard"]
    assert call(report.main, root).status == 0


@pytest.mark.parametrize("names", [None, "ab", [], ["a"], ["a", 1]])
def test_wrong_names_are_damage(tmp_path, names):
    path = fake_run(tmp_path) / store.RECORD
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task_names": names}))
    with pytest.raises(store.UnreadableRun, match=r"damaged.*task_names"):
        store.read_run(path.parent)


@pytest.mark.parametrize("score", ["loss", {"name": "loss"}, {**LOSS.to_config(), "unit": 1}])
def test_a_damaged_score_is_not_read_as_an_accuracy(tmp_path, score):
    path = fake_run(tmp_path) / store.RECORD
    record = json.loads(path.read_text())
    record["config"]["eval"]["score"] = score
    path.write_text(json.dumps(record))
    with pytest.raises(store.UnreadableRun, match=r"damaged.*score"):
        store.read_run(path.parent)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["optimizer.lr=1e-3"], ["optimizer.lr=0.001"]),
        (["optimizer.momentum=0"], ["optimizer.momentum=0.0"]),
        (["model=mlp3"], ["model.hidden=[400,400,400]"]),
        ([], ["output_dir=x", "threads=1", "device=auto", "eval.engine=reference"]),
    ],
)
def test_one_experiment_has_one_name(one, other):
    assert folder_name(config(*one)) == folder_name(config(*other))


def test_every_other_setting_changes_the_name():
    changes = ["seed=0", "seed=1", "init_seed=0", "optimizer=nag", "optimizer.lr=0.1000001"]
    changes += ["+optimizer.weight_decay=0.1", "model.hidden=[400]", "scenario.angles=[0,50]"]
    changes += ["scenario.steps_per_task=5", "scenario.batch_size=5", "eval.every=2"]
    changes += ["eval.samples=2000", "eval.resample=true", "eval.split=validation"]
    assert len({folder_name(config(change)) for change in changes}) == len(changes)


def test_names_stay_short_and_valid():
    many = [f"+optimizer.key{i}={i}" for i in range(20)]
    name = folder_name(config("optimizer.name='../a/b:c " + "x" * 300 + "'", *many))
    assert len(name) < 80
    assert name.startswith("a-b-c-xxx")


def test_a_run_without_an_implied_key_keeps_its_name():
    older = config()
    del older["init_seed"], older["eval"]["split"]
    assert folder_name(older) == folder_name(config())


def test_a_cut_anywhere_is_noticed(tmp_path):
    folder = fake_run(tmp_path)
    for name in (store.CURVES, store.RECORD):
        whole = (folder / name).read_bytes()
        for size in range(0, len(whole) - 1, 17) if name == store.RECORD else range(len(whole)):
            (folder / name).write_bytes(whole[:size])
            with pytest.raises(store.UnreadableRun, match=f"damaged.*{name}"):
                store.read_run(folder)
        (folder / name).write_bytes(whole)
    assert store.read_run(folder).curves.tasks == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("13,80.0,90.0\n", ""),
        ("13,80.0,", "13,,"),
        ("13,80.0,", "13,180.0,"),
        ("13,80.0,", "13,x,"),
        ("13,80.0,", "12,80.0,"),
        ("13,80.0,", "12.5,80.0,"),
        ("13,80.0,", "13,80,0,"),
        ("task_1,task_2", "task_2,task_1"),
    ],
)
def test_edited_curves_are_damaged(tmp_path, old, new):
    path = fake_run(tmp_path) / store.CURVES
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(store.UnreadableRun, match="damaged"):
        store.read_run(path.parent)


def test_windows_line_ends_and_a_byte_order_mark_are_read(tmp_path):
    folder = fake_run(tmp_path)
    expected = store.read_run(folder).curves.values
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(store.read_run(folder).curves.values, expected)


@pytest.mark.parametrize("writes_that_fit", [0, 1, 2])
def test_a_full_disk_leaves_nothing_finished(call, tmp_path, monkeypatch, writes_that_fit):
    earlier = fake_run(tmp_path / "outputs")
    before = {path: path.read_bytes() for path in earlier.iterdir()}
    room = iter(range(writes_that_fit))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = call(train.main, *TINY)
    assert result.status == 1
    assert "No space left on device" in result.err
    assert list(tmp_path.rglob(store.RECORD)) == [earlier / store.RECORD]
    assert not list(tmp_path.rglob("*.tmp"))
    assert before == {path: path.read_bytes() for path in earlier.iterdir()}
    assert call(train.main, *TINY).status == 0


def test_a_damaged_run_is_set_aside_and_redone(call, tmp_path):
    folder = fake_run(tmp_path / "outputs", overrides=TINY)
    (folder / store.CURVES).write_text("cut")
    assert call(train.main, *TINY).status == 0
    assert store.read_run(folder).record["steps"] == 12
    assert (folder / "curves.csv.damaged").read_text() == "cut"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 4}, "upgrade stability-gap"), ({"config": {}}, "other settings")],
)
def test_a_foreign_run_is_never_replaced(call, tmp_path, change, message):
    path = fake_run(tmp_path / "outputs", overrides=TINY) / store.RECORD
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    result = call(train.main, *TINY)
    assert (result.status, path.read_text()) == (2, text)
    assert message in result.err


def test_samples_with_probes_and_from_elsewhere_open():
    folders = store.find_runs([ROOT / "tests" / "samples" / "format_1_kinds"])
    logged, recorded, probed = map(store.read_run, folders)
    assert [folder_name(run.config) for run in (logged, recorded, probed)] == [
        f.name for f in folders
    ]
    assert (logged.config["source"], logged.curves.values[-1].tolist()) == ("log", [95, 81])
    assert (recorded.config["source"], recorded.curves.switches) == ("recorder", (3,))
    assert list(probed.probes["update"]["effective step size"].values()) == pytest.approx(
        [0.1] * 4, rel=1e-3
    )
