"""Each score, against a calculation on the whole test set, whatever the batches."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

from stability_gap import InputError, Recorder, RunWarning, Score, measure
from stability_gap.evaluation.scoring import checked_score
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
    names = [checked_score(kind(num_classes=9, top_k=k)).name for k in (1, 5)]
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


IDS = torch.tensor([[4, 5, 6], [7, 8, 9]])
MASK = torch.tensor([[1, 1, 1], [1, 1, 0]])


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ((IDS, MASK, IDS % 3), "second entry looks like an attention mask"),
        ((IDS, IDS % 3, MASK), "which would be left out"),
        ((torch.arange(23), X, Y), "first entry looks like an index"),
    ],
)
def test_a_tuple_in_another_order_is_refused(tmp_path, entries, cause):
    with pytest.raises(InputError, match=cause):
        first_value(tmp_path, [entries])


def test_a_mask_after_the_labels_is_not_needed_where_they_mark_the_padding(tmp_path):
    tagger = nn.Embedding.from_pretrained(torch.eye(3)[torch.arange(10) % 3])
    tags = (IDS % 3).masked_fill(MASK == 0, -100)
    assert first_value(tmp_path, [(IDS, tags, MASK)], tagger) == 100


def exact_match(outputs, labels):
    return (outputs == labels).all(-1).float()


def right_tokens(outputs, labels):
    return (outputs == labels).float().mean()


@pytest.mark.parametrize(
    ("function", "labels", "expected"),
    [
        (exact_match, [[4, 5, 0], [0, 8, 9]], 0),
        (exact_match, [[4, 5, 0], [7, 8, -100]], 1 / 2),
        (lambda out, y: exact_match(out, y).mean(), [[4, 5, 0], [7, 8, -100]], 1 / 2),
        (right_tokens, [[4, 5, 0], [0, 8, 9]], 4 / 6),
        (right_tokens, [[4, 5, 0], [7, 8, -100]], 4 / 5),
        (torchmetrics.ExactMatch("multiclass", num_classes=10), [[4, 5, 0], [7, 8, 9]], 1 / 2),
    ],
)
def test_generated_tokens_keep_their_shape_and_padding_never_counts(
    tmp_path, function, labels, expected
):
    found = first_value(tmp_path, (IDS, torch.tensor(labels)), score=own(function))
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("score", "expected"), [("accuracy", 100), ("loss", math.log(1 + 2 / math.e))]
)
def test_void_pixels_are_refused_until_their_label_is_named(tmp_path, score, expected):
    labels = (torch.arange(32).view(2, 4, 4) % 3).byte()
    logits = F.one_hot(labels.long()).movedim(-1, 1) + 1.0
    labels[:, 0] = 255
    with pytest.raises(InputError, match="ignore_index=255"):
        first_value(tmp_path, (logits, labels), score=score)
    found = first_value(tmp_path, (logits, labels), score=score, ignore_index=255)
    assert found == pytest.approx(expected)


def test_one_logit_is_refused_with_advice_that_works(tmp_path):
    data = torch.tensor([[-1.0], [0.2], [3.0], [-0.1]]), torch.tensor([0.0, 1, 1, 1])
    with pytest.raises(InputError, match=r"\(model\(inputs\) > 0\).long\(\)"):
        first_value(tmp_path, data)
    assert first_value(tmp_path, data, forward=lambda model, x, task: (model(x) > 0).long()) == 75
    found = first_value(tmp_path, data, score=own(F.binary_cross_entropy_with_logits))
    assert found == pytest.approx(metrics.log_loss(data[1], data[0].sigmoid()))


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(torch.eye(3), [0, 1, 2], strict=True))


@pytest.mark.parametrize("data", [Endless(), DataLoader(Endless(), 500)])
def test_samples_of_an_endless_stream(tmp_path, data):
    with pytest.warns(RunWarning, match="among its first 10000 examples"):
        assert first_value(tmp_path, data, samples=100) == 100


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
    assert "DIVERGED at step 2" in recorder.summary()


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
