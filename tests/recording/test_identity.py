"""What a recording stores of its tasks, its data and its settings, and `evaluate=`."""

import json
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stability_gap import InputError, Recorder, RunWarning, Score
from stability_gap.runs import store

IMAGES = torch.rand(300, 4, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(300) % 3
SECRET = "hf_abcdefghijklmnopqrstuvwx"


def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))


def record(folder, data, seed=0, **options):
    torch.manual_seed(seed)
    with Recorder(model(), folder, seed=seed, overwrite=True, **options) as recorder:
        recorder.start_task(data)
        recorder.step()
        state = recorder.state_dict()
    return store.read_run(recorder.folder), state


class Jittered(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + torch.rand(()), label


FORMS = {
    "tensors": lambda images: (images, LABELS),
    "random transform": lambda images: Jittered(images, LABELS),
    "shuffled": lambda images: DataLoader(TensorDataset(images, LABELS), 7, shuffle=True),
}


@pytest.mark.parametrize("samples", [None, 20])
@pytest.mark.parametrize("form", FORMS)
def test_the_data_are_known_again_under_any_seed_and_rotated_ones_are_not(tmp_path, form, samples):
    same, rotated = FORMS[form](IMAGES), FORMS[form](IMAGES.rot90(1, (1, 2)))
    runs = [record(tmp_path, *given, samples=samples) for given in [[same], [same, 1], [rotated]]]
    digests = [run.record["data_sha256"] for run, _ in runs]
    assert digests[0] == digests[1] != digests[2]
    with Recorder(model(), tmp_path / "resumed", samples=samples, batch_size=11) as recorder:
        with pytest.raises(InputError, match="task 1 had other test data"):
            recorder.load_state_dict(runs[0][1], [rotated])
        recorder.load_state_dict(runs[0][1], [same])


def test_padding_does_not_make_texts_other_data(tmp_path):
    def texts(tokens, padding):
        left = torch.tensor([[9] * padding + row for row in tokens])
        return {"input_ids": left, "attention_mask": (left != 9).long(), "labels": LABELS[:2]}

    options = {"forward": lambda model, inputs, task: inputs["labels"]}
    given = [([[1, 2], [3, 4]], 0), ([[1, 2], [3, 4]], 3), ([[2, 1], [4, 3]], 0)]
    digests = [record(tmp_path, texts(*g), **options)[0].record["data_sha256"] for g in given]
    assert digests[0] == digests[1] != digests[2]


def test_reading_test_data_seeds_no_gpu(tmp_path, monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    record(tmp_path, (IMAGES, LABELS), seed=5)
    assert seeds == [5]  # The test's own.


def test_secrets_and_the_command_line_are_neither_stored_nor_part_of_the_name(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--key", "opensesame"])
    runs = [
        record(tmp_path, (IMAGES, LABELS), settings={"hf_token": token, "lr": 0.1})
        for token in (SECRET, "opensesame")
    ]
    assert runs[0][0].folder == runs[1][0].folder
    stored = [path.read_text() for path in runs[0][0].folder.iterdir()] + [str(runs[0][1])]
    assert not any(word in text for text in stored for word in (SECRET, "opensesame"))


def test_a_state_of_format_1_goes_on_under_its_name_which_a_secret_was_part_of(tmp_path):
    samples = ROOT / "tests" / "samples" / "recording_state_1_in_checkpoints.json"
    state = json.loads(samples.read_text())["recorder"]
    inputs = torch.randn(30, 4, generator=torch.Generator().manual_seed(1))
    options = {"score": "loss", "name": "rec", "settings": {"hf_token": SECRET, "lr": 1}}

    def go_on(state):
        with Recorder(nn.Linear(4, 3), tmp_path, **options) as recorder:
            recorder.load_state_dict(state, [(inputs, inputs[:, :3].argmax(1))])
            recorder.step()
        return store.read_run(recorder.folder)

    run = go_on(state)
    assert [path.name for path in tmp_path.iterdir()] == [state["run"]]
    assert run.curves.values[:4].tolist() == list(state["rows"].values())
    with pytest.raises(InputError, match="already holds a run"):
        go_on(state)


def test_names_reach_the_progress_the_state_and_the_run(tmp_path):
    first = Recorder(model(), tmp_path)
    for name in ("digits", None):
        first.start_task((IMAGES, LABELS), name=name)
        first.step()
    progress = json.loads((first.folder / store.UNFINISHED).read_text())
    assert progress["task_names"] == ["digits", None]
    with Recorder(model(), tmp_path / "resumed") as recorder:
        recorder.load_state_dict(first.state_dict(), [(IMAGES, LABELS)] * 2)
        recorder.start_task(None, name="letters")
        recorder.step()
    first.close()
    assert store.read_run(recorder.folder).curves.names == ("digits", None, "letters")


class Dial(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("value", torch.tensor(50.0))


def both(dial):
    assert not dial.training
    return {"up": dial.value, "down": 100 - dial.value.item()}


def turn(dial, recorder, steps):
    for _ in range(steps):
        dial.value += 1
        recorder.step()


def test_named_scores_lie_in_the_past_of_a_task_that_is_none_of_them(tmp_path):
    dial, calls = Dial(), []
    with Recorder(dial, tmp_path, evaluate=lambda m: calls.append(1) or both(m)) as recorder:
        recorder.start_task(name="new")
        turn(dial, recorder, 2)
    curves = store.read_run(recorder.folder).curves
    assert (curves.names, curves.switches, len(calls)) == (("up", "down", "new"), (0, 0), 3)
    np.testing.assert_array_equal(curves.values, [[50 + s, 50 - s, np.nan] for s in range(3)])


def test_named_scores_may_be_trained_in_turn_and_resumed(tmp_path):
    dial, options = Dial(), {"evaluate": both, "every": 4}
    first = Recorder(dial, tmp_path / "first", **options)
    first.start_task(name="down")
    turn(dial, first, 3)
    with Recorder(dial, tmp_path, **options) as recorder:
        recorder.load_state_dict(first.state_dict())
        recorder.start_task(name="up")
        turn(dial, recorder, 1)
    with pytest.warns(RunWarning, match=r"under the names \['up'\]"):
        first.close()
    curves = store.read_run(recorder.folder).curves
    assert (curves.names, curves.steps.tolist()) == (("down", "up"), [0, 2, 3, 4])
    np.testing.assert_array_equal(curves.values, [[50, np.nan], [48, np.nan], [47, 53], [46, 54]])


@pytest.mark.parametrize(
    ("returned", "score", "cause"),
    [
        (0.5, "loss", "must return a dict"),
        ({"a": "good"}, "loss", "no single number for 'a'"),
        ({"a": 0.8}, "accuracy", "Multiply fractions by 100"),
        ({"a": 130}, "accuracy", "no accuracy in percent"),
        ({"a": np.nan}, Score("bleu", higher_is_better=True), "nan at its first evaluation"),
    ],
)
def test_bad_named_scores_are_refused(tmp_path, returned, score, cause):
    recorder = Recorder(Dial(), tmp_path, evaluate=lambda model: returned, score=score)
    with pytest.raises(InputError, match=cause), recorder:
        recorder.start_task()


def test_the_summary_is_brief_and_takes_a_tolerance(tmp_path):
    dial = Dial()
    with Recorder(dial, tmp_path, evaluate=lambda model: {"old": model.value}) as recorder:
        for name in ("old", "new"):
            recorder.start_task(name=name)
            for value in 90 + 0.1 * np.random.default_rng(len(name)).standard_normal(100):
                dial.value.fill_(value)
                recorder.step()
    assert recorder.summary().startswith("Verdict: no gap")
    assert recorder.summary(tolerance=0.001).startswith("Verdict: undecided")
    assert len(recorder.summary()) < len(recorder.summary(brief=False))
