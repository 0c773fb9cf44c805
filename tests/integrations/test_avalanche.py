import copy
import gc
import os
import tempfile
from datetime import timedelta
from unittest import mock

import dill
import numpy as np
import pytest
import torch
from integrations.stored import OLD_SETTINGS, assert_same_curves, curves_of, old_saved
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from stability_gap import InputError, RunWarning
from stability_gap.runs import store

# Importing Avalanche writes its settings into the home folder.
with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home):
    from avalanche.benchmarks import nc_benchmark
    from avalanche.benchmarks.scenarios import online
    from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
    from avalanche.core import SupervisedPlugin
    from avalanche.distributed import DistributedHelper
    from avalanche.evaluation.metrics import accuracy_metrics
    from avalanche.logging import TensorboardLogger
    from avalanche.models import (
        IncrementalClassifier,
        MultiHeadClassifier,
        MultiTaskModule,
        NCMClassifier,
        TrainEvalModel,
    )
    from avalanche.models.utils import avalanche_forward
    from avalanche.training import MER, Cumulative, CWRStar, GDumb, JointTraining, Naive, Replay
    from avalanche.training.plugins import BiCPlugin, EvaluationPlugin

    from stability_gap.integrations.avalanche import GapCallback, StandIn

pytestmark = pytest.mark.filterwarnings("ignore", "error::stability_gap.RunWarning")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Else dill tries to copy the class of torch's optimizer, and `save_checkpoint` fails.
    monkeypatch.setitem(dill.settings, "byref", True)


def dataset(count, seed):
    y = torch.arange(count) % 6
    noise = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    data = TensorDataset(noise + 2 * functional.one_hot(y), y)
    data.targets = y.tolist()
    return data


def make_benchmark(task_labels=False, test_size=60, **options):
    """Three experiences of two classes, each with 32 examples to train on."""
    train, test = dataset(96, 0), dataset(test_size, 1)
    options["class_ids_from_zero_in_each_exp"] = task_labels
    return nc_benchmark(train, test, 3, task_labels, shuffle=False, **options)


BENCHMARK = make_benchmark()


def network(head=None):
    torch.manual_seed(0)
    body = [nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*body, head(8) if head else nn.Linear(8, 6))


class MultiHead(MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.body, self.heads = network()[:-1], MultiHeadClassifier(8)

    def forward(self, x, task_labels):
        return self.heads(self.body(x), task_labels)


class Copies(SupervisedPlugin):
    """Copy the model before and after each iteration."""

    def __init__(self):
        self.pairs = []

    def before_training_iteration(self, strategy, **kwargs):
        self.pairs.append([copy.deepcopy(getattr(strategy.model, "module", strategy.model))])

    def after_training_iteration(self, strategy, **kwargs):
        self.pairs[-1].append(copy.deepcopy(getattr(strategy.model, "module", strategy.model)))


def make_strategy(*plugins, kind=Naive, model=None, **options):
    model = model or network()
    return kind(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5),
        criterion=nn.CrossEntropyLoss(),
        plugins=list(plugins),
        **{"train_mb_size": 8, "eval_mb_size": 16, "evaluator": EvaluationPlugin()} | options,
    )


def train(*plugins, stream=BENCHMARK.train_stream, **options):
    strategy = make_strategy(*plugins, **options)
    for experience in stream:
        strategy.train(experience)
    return strategy


def loss_gap(tests=BENCHMARK.test_stream, **options):
    return GapCallback(tests, score="loss", **options)


@torch.no_grad()
def loss(model, experience):
    x, y, task_labels = torch.utils.data.default_collate(list(experience.dataset.eval()))
    return functional.cross_entropy(avalanche_forward(model.eval(), x, task_labels), y).item()


def assert_curves(gap, pairs, switches, steps=None, benchmark=BENCHMARK):
    """Compare the stored run with the test's own evaluation of the copies of the model.

    A task's first value is from before its first update, and every other from after an update.
    """
    curves, steps = curves_of(gap), steps or range(len(pairs) + 1)
    assert (curves.switches, list(curves.steps)) == (switches, list(steps))
    expected = np.full(curves.values.shape, np.nan)
    for task, start in enumerate((0, *switches)):
        for row, step in enumerate(steps):
            if step >= start:
                model = pairs[step][0] if step == start else pairs[step - 1][1]
                expected[row, task] = loss(model, benchmark.test_stream[task])
    np.testing.assert_allclose(curves.values, expected, rtol=1e-5)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"every": 5}, {"schedule": "near_switch", "samples": 9}])
def test_the_weights_are_those_without_the_callback(options):
    def trained(*plugins):
        model = network(IncrementalClassifier)
        return train(*plugins, kind=Replay, mem_size=16, model=model).model, torch.rand(1)

    plain, recorded = trained(), trained(GapCallback(BENCHMARK.test_stream, **options))
    assert_same_weights(recorded[0], plain[0])
    assert recorded[1] == plain[1]


@pytest.mark.parametrize(
    ("options", "switches"),
    [
        ({"train_epochs": 2}, (8, 16)),
        ({"kind": Cumulative}, (4, 12)),
        ({"eval_every": 1, "peval_mode": "iteration"}, (4, 8)),
        ({"kind": GDumb, "mem_size": 24}, (3, 6)),  # It replaces the model.
    ],
)
def test_each_experience_is_a_task(options, switches):
    gap, copies = loss_gap(), Copies()
    train(gap, copies, **options)
    assert_curves(gap, copies.pairs, switches)
    assert gap.summary()


def test_a_whole_stream_in_one_call_ends_at_avalanches_own_accuracy():
    benchmark = make_benchmark(train_transform=torch.zeros_like, eval_transform=torch.neg)
    gap, evaluator = GapCallback(benchmark.test_stream), accuracy_metrics(experience=True)
    strategy = make_strategy(gap, evaluator=EvaluationPlugin(evaluator))
    strategy.train(benchmark.train_stream)
    theirs = strategy.eval(benchmark.test_stream).values()
    assert list(curves_of(gap).values[-1]) == pytest.approx([100 * value for value in theirs])


def test_a_meta_update_is_one_step():
    gap, copies = loss_gap(), Copies()
    model = nn.Linear(6, 6)
    train(gap, copies, kind=MER, model=model, n_inner_steps=1, batch_size_mem=2)
    assert_curves(gap, copies.pairs, (4, 8))


def test_only_the_optimizers_steps_count():
    class Accumulating(Naive):
        def optimizer_step(self):
            if self.clock.train_iterations % 2:
                super().optimizer_step()

    gap, copies = loss_gap(), Copies()
    train(gap, copies, kind=Accumulating, model=nn.Linear(6, 6))
    assert_curves(gap, copies.pairs[1::2], (2, 4))


def test_several_updates_per_iteration_count_if_the_plugins_are_told():
    class Twice(Naive):
        def optimizer_step(self):
            super().optimizer_step()
            if self.tells:
                self._after_update()
            super().optimizer_step()

    gap, copies, Twice.tells = loss_gap(), Copies(), True
    train(gap, copies, kind=Twice)
    curves = curves_of(gap)
    assert curves.bounds == (0, 8, 16, 24)
    expected = [loss(after, BENCHMARK.test_stream[0]) for _, after in copies.pairs]
    np.testing.assert_allclose(curves.values[2::2, 0], expected, rtol=1e-5)
    Twice.tells = False
    with pytest.raises(InputError, match="2 updates in a row"):
        train(loss_gap(name="other"), kind=Twice)


@pytest.mark.parametrize(("every", "steps"), [(1, None), (5, [0, 3, 4, 5, 7, 8, 10, 11, 12])])
def test_the_old_tasks_last_values_are_from_before_the_head_grows(every, steps):
    gap, copies = loss_gap(every=every), Copies()
    train(gap, copies, model=network(IncrementalClassifier))
    before, grown = copies.pairs[3][1], copies.pairs[4][0]
    assert loss(grown, BENCHMARK.test_stream[0]) > 1.1 * loss(before, BENCHMARK.test_stream[0])
    assert_curves(gap, copies.pairs, (4, 8), steps)


def test_each_task_has_its_head():
    benchmark = make_benchmark(task_labels=True)
    gap, copies = loss_gap(benchmark.test_stream), Copies()
    train(gap, copies, model=MultiHead(), stream=benchmark.train_stream)
    assert_curves(gap, copies.pairs, (4, 8), benchmark=benchmark)


def as_tensors(experience):
    return tuple(torch.utils.data.default_collate(list(experience.dataset))[:2])


def test_heads_need_task_labels_or_a_function():
    benchmark = make_benchmark(task_labels=True)
    tests = list(map(as_tensors, benchmark.test_stream))
    with pytest.raises(InputError, match="needs task labels"):
        train(loss_gap(tests), model=MultiHead(), stream=benchmark.train_stream)
    gap, copies = loss_gap(tests, forward=lambda model, x, task: model(x, task)), Copies()
    train(gap, copies, model=MultiHead(), stream=benchmark.train_stream)
    assert_curves(gap, copies.pairs, (4, 8), benchmark=benchmark)


def test_experiences_before_the_first_that_is_trained_lie_in_the_past():
    gap, copies = loss_gap(), Copies()
    train(gap, copies, stream=BENCHMARK.train_stream[1:])
    assert_curves(gap, copies.pairs, (0, 4))


def online_stream(size, **options):
    return list(online.split_online_stream(BENCHMARK.train_stream, size, seed=0, **options))


@pytest.mark.parametrize(("size", "switches"), [(8, (4, 8)), (6, (6, 12))])
@pytest.mark.parametrize("boundaries", [False, True])
def test_an_online_stream_has_a_task_per_original_experience(size, switches, boundaries):
    gap, copies = loss_gap(), Copies()
    train(gap, copies, stream=online_stream(size, access_task_boundaries=boundaries))
    assert_curves(gap, copies.pairs, switches)


@pytest.mark.parametrize("is_online", [False, True])
def test_a_resumed_run_equals_the_unbroken_one(is_online):
    def script(folder, checkpoint):
        stream = online_stream(8) if is_online else list(BENCHMARK.train_stream)
        gap = loss_gap(every=3, output_dir=folder)
        strategy = make_strategy(gap, model=network(None if is_online else IncrementalClassifier))
        strategy, done = maybe_load_checkpoint(strategy, checkpoint)
        for number, experience in enumerate(stream[done:], done + 1):
            strategy.train(experience)
            save_checkpoint(strategy, f"{folder}/{number}.pkl")
        return gap, strategy.model

    whole, model = script("whole", "none.pkl")
    for number in (2, 4, 7) if is_online else (1, 2):
        gap, resumed = script(f"from_{number}", f"whole/{number}.pkl")
        assert_same_weights(resumed, model)
        assert_same_curves(gap, whole)


def test_a_recording_of_state_format_1_goes_on_under_its_name():
    options = {"name": "av", "settings": OLD_SETTINGS}
    train(whole := loss_gap(output_dir="whole", **options))
    strategy, gap = train(stream=BENCHMARK.train_stream[:1]), loss_gap(**options)
    ((name, saved),) = old_saved("avalanche").items()
    strategy.plugins.append(StandIn(f"elsewhere/{name}", saved, 0))  # As unpickling makes it.
    strategy.train(BENCHMARK.train_stream[1:])
    assert gap.folder.name == name
    np.testing.assert_allclose(curves_of(gap).values, curves_of(whole).values, rtol=1e-4)


def test_the_strategys_settings_tell_runs_apart():
    gaps = loss_gap(), loss_gap()
    for gap, size in zip(gaps, (8, 16), strict=True):
        train(gap, kind=Replay, mem_size=size)
    stored = [store.read_run(gap.folder).config["trainer"] for gap in gaps]
    assert [settings["ReplayPlugin"]["mem_size"] for settings in stored] == [8, 16]
    assert (stored[0]["strategy"], stored[0]["optimizer"]["momentum"]) == ("Replay", 0.5)


def test_scores_from_a_function_have_an_experience_each():
    def losses(model):
        return dict(zip("abc", (loss(model, e) for e in BENCHMARK.test_stream), strict=True))

    gap, copies = loss_gap(None, evaluate=losses), Copies()
    train(gap, copies)
    assert_curves(gap, copies.pairs, (4, 8))
    assert curves_of(gap).names == ("a", "b", "c")


def test_a_checkpoint_holds_no_test_data():
    large = [(torch.zeros(20_000, 6), torch.zeros(20_000))] * 3
    save_checkpoint(train(stream=BENCHMARK.train_stream[:1]), "plain.pkl")
    save_checkpoint(train(loss_gap(large), stream=BENCHMARK.train_stream[:1]), "recorded.pkl")
    assert os.path.getsize("recorded.pkl") - os.path.getsize("plain.pkl") < 5000


def test_only_the_callbacks_own_strategy_goes_on_with_its_recording():
    gap, copies = loss_gap(name="own"), Copies()
    strategy = train(gap, copies, stream=BENCHMARK.train_stream[:1])
    save_checkpoint(strategy, "1.pkl")
    strategy.train(BENCHMARK.train_stream[1])
    maybe_load_checkpoint(make_strategy(), "1.pkl")  # To look at an earlier model.
    with pytest.raises(InputError, match="A copy of a strategy cannot record"):
        make_strategy(copy.deepcopy(gap)).train(BENCHMARK.train_stream[2])
    strategy.train(BENCHMARK.train_stream[2])
    assert_curves(gap, copies.pairs, (4, 8))

    del gap, strategy
    gc.collect()
    strategy, _ = maybe_load_checkpoint(make_strategy(loss_gap(name="other")), "1.pkl")
    with pytest.raises(InputError, match="with the same arguments"):
        strategy.train(BENCHMARK.train_stream[1])


def test_the_scores_reach_the_logger_once_each():
    tests = dict(zip("abc", BENCHMARK.test_stream, strict=True))
    gap, logger = loss_gap(tests, every=5, log=True), TensorboardLogger("tb")
    train(gap, evaluator=EvaluationPlugin(loggers=[logger]))
    logger.writer.close()
    events, curves = EventAccumulator("tb").Reload(), curves_of(gap)
    for name, values in zip("abc", curves.values.T, strict=True):
        logged = sorted((event.step, event.value) for event in events.Scalars(f"gap/loss/{name}"))
        expected = np.column_stack([curves.steps, values])[np.isfinite(values)]
        np.testing.assert_allclose(logged, expected, rtol=1e-5)
    with pytest.raises(InputError, match="needs a logger"):
        train(loss_gap(log=True, name="other"))


@pytest.mark.parametrize("has_heads", [False, True])
@pytest.mark.parametrize(
    ("x", "message"), [(torch.zeros(0, 6), "empty"), (torch.full([4, 6], torch.nan), "is nan")]
)
def test_bad_test_data_fail_before_the_first_update(x, message, has_heads):
    benchmark = make_benchmark(task_labels=has_heads)
    bad = TensorDataset(x, torch.zeros(len(x)), torch.full([len(x)], 2))
    gap = loss_gap([*benchmark.test_stream[:2], bad])
    strategy = make_strategy(gap, model=MultiHead() if has_heads else None)
    with pytest.raises(InputError, match=message):
        strategy.train(benchmark.train_stream[0])
    assert strategy.clock.train_iterations == 0


def test_a_model_that_is_changed_after_its_last_update_gets_a_warning():
    with pytest.warns(RunWarning, match="changed after the last update of task"):
        train(loss_gap(), kind=CWRStar, cwr_layer_name="4")


class OwnForward(Naive):
    def forward(self):
        return -super().forward()


class Idle(Naive):
    def optimizer_step(self):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": JointTraining}, "no switches"),
        ({"kind": OwnForward}, "not simply its model's"),
        ({"kind": Idle}, "made no update"),
        ({"stream": BENCHMARK.train_stream[::2]}, "experience 2, which is not the next"),
        ({"kind": GDumb, "stream": online_stream(8)}, "replaced its model"),
    ],
)
def test_what_cannot_be_recorded_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        train(loss_gap(), **options)


def test_further_refusals():
    blended = online.split_continuous_linear_decay_stream(BENCHMARK.train_stream, 8, 2, 3, False)
    with pytest.raises(InputError, match="blends its tasks"):
        train(loss_gap(), stream=blended)
    with pytest.raises(InputError, match="not simply its model's"):
        train(loss_gap(), BiCPlugin())
    with pytest.raises(InputError, match="class means"):
        train(loss_gap(), model=TrainEvalModel(nn.Identity(), nn.Linear(6, 6), NCMClassifier()))
    with pytest.raises(InputError, match="has one experience"):
        train(loss_gap(BENCHMARK.test_stream[:1]))
    with pytest.raises(InputError, match="Every task needs test data"):
        train(loss_gap(list(BENCHMARK.test_stream[:2])))
    with pytest.raises(InputError, match="leave switches out"):
        loss_gap(switches=[4])


@pytest.mark.parametrize("is_online", [False, True])
def test_a_breach_ends_the_training_of_all_later_experiences_too(is_online):
    gap, copies = loss_gap(budget=0.02, on_breach="stop"), Copies()
    stream = online_stream(8)[4:] if is_online else BENCHMARK.train_stream[1:]
    with pytest.warns(RunWarning, match="Task 1 breaks its budget"):
        train(gap, copies, stream=stream)
    assert_curves(gap, copies.pairs, (0,))
    old = curves_of(gap).values[:, 0]
    assert old[-1] > old[0] + 0.02 >= old[-2]


def test_close_stores_the_tasks_so_far():
    gap, copies = loss_gap(), Copies()
    train(gap, copies, stream=BENCHMARK.train_stream[:2])
    gap.close()
    assert_curves(gap, copies.pairs, (4,))


def test_two_processes(tmp_path, in_two_processes):
    def work(rank):
        meeting = f"file://{tmp_path}/meet"
        torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=100), 2, rank)

        def trained(*plugins):  # No strategy wraps its model by itself.
            return train(*plugins, model=DistributedHelper.wrap_model(network())).model

        gap, copies = loss_gap(), Copies()
        assert_same_weights(trained(gap, copies), trained())
        assert gap.summary()
        if rank == 0:  # Each process has its own statistics of batch norm.
            assert_curves(gap, copies.pairs, (2, 4))

    in_two_processes(work)
