"""Each score, against a calculation on the whole test set, whatever the batches."""

import json
import math

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics
from torch import nn
from torch.nn import functional as F

from stability_gap import InputError, Recorder, RunWarning, Score, measure
from stability_gap.recording.scoring import recordable
from stability_gap.runs import store

_rng = torch.Generator().manual_seed(0)
X, Y = torch.randn(23, 3, generator=_rng), torch.randint(3, (23,), generator=_rng)
LOSS = metrics.log_loss(Y, X.double().softmax(1))
MACRO_F1 = metrics.f1_score(Y, X.argmax(1), average="macro")


def first_value(folder, data, model=None, **options):
    recorder = Recorder(model or nn.Identity(), folder, overwrite=True, **options)
    try:
        recorder.start_task(data)
        return recorder.latest[0]
    finally:
        recorder.abort(InterruptedError())


def own(function, higher_is_better=False):
    return Score("own", higher_is_better=higher_is_better, function=function)


@pytest.mark.parametrize("batch_size", [1, 10, 100])
@pytest.mark.parametrize(
    ("score", "expected"),
    [
        ("loss", LOSS),
        ("perplexity", math.exp(LOSS)),
        (own(F.cross_entropy), LOSS),
        (own(nn.CrossEntropyLoss(reduction="none")), LOSS),
        (own(lambda out, y: metrics.f1_score(y, out.argmax(1), average="macro")), MACRO_F1),
        (torchmetrics.F1Score("multiclass", num_classes=3, average="macro"), MACRO_F1),
        (torchmetrics.text.Perplexity(), math.exp(LOSS)),
    ],
)
def test_a_score_is_that_of_the_whole_test_set(tmp_path, score, expected, batch_size):
    found = first_value(tmp_path, (X, Y), score=score, batch_size=batch_size)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("labels", [X[:, 1], X[:, 1:2]])
@pytest.mark.parametrize("inputs", [X[:, 0], X[:, :1]])
def test_a_regression_does_not_broadcast(tmp_path, inputs, labels):
    found = first_value(tmp_path, (inputs, labels), score=own(F.mse_loss), batch_size=11)
    assert found == pytest.approx(metrics.mean_squared_error(X[:, 1], X[:, 0]))


def test_a_segmentation_has_its_classes_second_and_may_ignore_pixels(tmp_path):
    logits, labels = torch.randn(5, 3, 3, 3), torch.randint(3, (5, 3, 3))
    labels[0, 1:] = -100
    found = first_value(tmp_path, (logits, labels), score="loss", batch_size=2)
    assert found == pytest.approx(F.cross_entropy(logits, labels).item())


def test_the_users_metric_is_left_alone_and_gives_the_direction(tmp_path):
    metric = torchmetrics.MeanAbsoluteError()
    metric.update(torch.zeros(1), torch.full((1,), 7.0))
    with Recorder(nn.Identity(), tmp_path, score=metric) as recorder:
        recorder.start_task((torch.tensor([1.0, 2.0]), torch.tensor([2.0, 4.0])))
        recorder.step()
    run = store.read_run(recorder.folder)
    assert run.curves.score == Score("MeanAbsoluteError", higher_is_better=False)
    assert (run.curves.values.tolist(), metric.compute()) == ([[1.5], [1.5]], 7)


def test_metrics_with_other_arguments_are_other_scores():
    kind = torchmetrics.classification.MulticlassAccuracy
    names = [recordable(kind(num_classes=9, top_k=k)).name for k in (1, 5)]
    assert names == ["MulticlassAccuracy", "MulticlassAccuracy_top_k_5"]


def test_a_binary_metric_sees_all_logits_at_once(tmp_path):
    data = torch.tensor([-2.0, 0.3]), torch.tensor([0, 1])
    score = torchmetrics.classification.BinaryAccuracy()
    assert first_value(tmp_path, data, score=score, batch_size=1) == 1


@pytest.mark.parametrize("labels", [torch.tensor([156, 0]).byte(), torch.tensor([-100.0, 256])])
def test_only_the_whole_number_minus_100_is_ignored(tmp_path, labels):
    score = own(lambda outputs, labels: labels.float())
    assert first_value(tmp_path, (X[:2], labels), score=score, batch_size=1) == 78


def test_a_loss_under_autocast_is_summed_in_full_precision(tmp_path):
    model = nn.Linear(3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(X)
        found = first_value(tmp_path, (X, Y), model, score="loss")
    assert found == pytest.approx(F.cross_entropy(logits.double(), Y).item(), rel=1e-6)


class Named(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, features, labels=None):
        return self.wrap(features, labels)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: x,
        lambda x, y: {"loss": torch.tensor(9.0), "logits": x},
        lambda x, y: (x, torch.tensor(9.0)),
        lambda x, y: (F.cross_entropy(x, y),),
        lambda x, y: {"loss": F.cross_entropy(x, y)},
    ],
)
@pytest.mark.parametrize(
    "data",
    [
        {"features": X, "labels": Y, "id": torch.arange(23)},
        {"image": X.numpy(), "labels": Y.tolist()},
        [{"features": x.tolist(), "labels": int(y), "id": "a"} for x, y in zip(X, Y, strict=True)],
        [{"features": X[:20], "labels": Y[:20]}, {"features": X[20:], "labels": Y[20:]}],
    ],
)
def test_dicts_go_in_and_come_out(tmp_path, data, wrap):
    found = first_value(tmp_path, data, Named(wrap), score="loss", batch_size=10)
    assert found == pytest.approx(LOSS, rel=1e-5)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ((X * math.nan, Y), {}, "loss of task 1 is nan at its first evaluation"),
        ((X * 1e4, Y), {"score": "perplexity"}, "perplexity of task 1 is inf"),
        ((X, Y + 1), {}, "label is 3"),
        ((X.softmax(1), Y), {}, "probabilities"),
        ((X, X[:, 0]), {}, "score of your own"),
        ((X, torch.full_like(Y, -100)), {}, "every label is padding"),
        ((X[:0], Y[:0]), {}, "empty"),
        (None, {}, "Test data must be"),
        ({"a": X, "b": X, "labels": Y}, {}, r"takes \['input'\]"),
        ({"a": X, "y": Y, "target": Y}, {}, "Exactly one"),
        ({"input": X, "y": Y[1:]}, {}, "differ in length"),
        ([{"input": [1.0], "y": 0}, {"input": [1.0, 2.0], "y": 0}], {}, "collate_fn"),
        ((X.softmax(1), Y), {"batch_size": 1}, "probabilities"),
        (
            (X[:21], Y[:21]),
            {"score": own(lambda out, y: out.mean(0)), "batch_size": 3},
            "one number",
        ),
        (iter([X]), {}, "is a Tensor"),
        ((X, Y), {"forward": lambda model, x, task: (x, x)}, "logits cannot be told"),
        ((X, Y), {"score": own(lambda out, y: out.mean(0))}, "one number"),
        ((X, Y), {"score": F.cross_entropy}, "direction"),
        ((X, Y), {"score": own(None)}, "needs a function"),
        ((X, Y), {"schedule": "near"}, "near_switch"),
    ],
)
def test_bad_input_is_named_at_the_first_evaluation(tmp_path, data, options, cause):
    with pytest.raises(InputError, match=cause):
        first_value(tmp_path, data, **{"score": "loss", **options})


def test_a_loss_that_diverges_later_does_not_stop_the_training(tmp_path):
    model = nn.Linear(3, 3)
    with Recorder(model, tmp_path, score="loss") as recorder:
        recorder.start_task((X, Y))
        recorder.step()
        model.weight.data.fill_(math.inf)
        with pytest.warns(RunWarning, match="nan at step 2"):
            recorder.step()
        recorder.start_task((X, Y))
        recorder.step()
    run = store.read_run(recorder.folder)
    assert run.record["diverged_at"] == 2
    assert np.isfinite(run.curves.values).sum(1).tolist() == [1, 1, 0, 0]
    assert "diverged" in recorder.summary()


def test_only_a_run_that_needs_format_2_gets_it(tmp_path):
    versions = []
    for name, score, past in [("a", "accuracy", 0), ("b", "loss", 0), ("c", "accuracy", 1)]:
        with Recorder(nn.Identity(), tmp_path, name=name, score=score) as recorder:
            for _ in range(past + 1):
                recorder.start_task((X, Y))
            recorder.step()
        versions.append(json.loads((recorder.folder / "run.json").read_text())["format_version"])
    assert versions == [1, 2, 2]


def test_measure_reads_the_score_and_the_divergence_of_an_unfinished_recording(tmp_path, call):
    model = nn.Linear(3, 3)
    recorder = Recorder(model, tmp_path, score="loss")
    for data in ((X, Y), None):
        recorder.start_task(data)
    for _ in range(5):
        recorder.step()
    model.weight.data.fill_(math.inf)
    with pytest.warns(RunWarning):
        recorder.step()
    done = call(measure.main, recorder.folder / "partial.csv", "--format", "json", "--no-plot")
    found = json.loads(done.out)
    assert (found["score"], found["switches"], found["diverged_at"]) == ("loss", [0], 6)
