import copy
import functools
import json
import os
import pickle
import warnings

import lightning
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning
import schedulefree
import torch
from integrations.lightning_parts import Classifier, Copies, FileDDP, JoinedModelParallel
from integrations.stored import OLD_SETTINGS, assert_same_curves, curves_of, old_saved
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
    Timer,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import stability_gap
from stability_gap import InputError, RunWarning
from stability_gap.integrations import base
from stability_gap.integrations.lightning import GapCallback
from stability_gap.integrations.remedies import ReplayMix, add_remedies
from stability_gap.runs import store

pytestmark = pytest.mark.filterwarnings("ignore", "error::stability_gap.RunWarning")


def examples(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


TESTS = [examples(30, 1), examples(20, 2)]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    os.environ.pop("PL_GLOBAL_SEED", None)
    yield
    os.environ.clear()
    os.environ.update(before)


def loader(batches=5, shuffle=False):
    return DataLoader(TensorDataset(*examples(8 * batches, 3)), batch_size=8, shuffle=shuffle)


class Stream:
    """Five batches, without a length."""

    def __iter__(self):
        return iter(loader())


def make_trainer(*callbacks, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"max_epochs": 2, "logger": False, "enable_checkpointing": saves} | options
    return lightning.Trainer(callbacks=list(callbacks), **QUIET, **options)


def fit(*callbacks, model=None, data=None, resume=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model or Classifier(), data or loader(), ckpt_path=resume, weights_only=True)
    return trainer


def loss_gap(switches=None, tests=TESTS, **options):
    return GapCallback(tests, switches, score="loss", **options)


@torch.no_grad()
def loss(net, x, y):
    return functional.cross_entropy(net.eval()(x).float(), y).item()


def assert_curves(gap, nets, switch, steps=None, score=loss):
    """Compare the stored run with the test's own evaluation of the copies of the network."""
    curves, steps = curves_of(gap), steps or range(len(nets))
    assert (curves.switches, list(curves.steps)) == ((switch,), list(steps))
    expected = [
        [score(nets[step], *TESTS[0]), score(nets[step], *TESTS[1]) if step >= switch else np.nan]
        for step in steps
    ]
    np.testing.assert_allclose(curves.values, expected, rtol=1e-5)


def assert_same_weights(net, other):
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=0, atol=0)


def all_checkpoints(folder="saved", **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)


@pytest.mark.parametrize("options", [{}, {"every": 4}, {"schedule": "near_switch", "samples": 9}])
def test_the_weights_are_those_without_the_callback(options):
    tests = [DataLoader(TensorDataset(*test), batch_size=7, shuffle=True) for test in TESTS]
    plain = fit(data=loader(shuffle=True)).model, torch.rand(1)
    trainer = fit(GapCallback(tests, [4], **options), data=loader(shuffle=True))
    assert_same_weights(trainer.model, plain[0])
    assert torch.rand(1) == plain[1]


@pytest.mark.parametrize(("accumulate", "updates"), [(1, 10), (2, 6), (3, 4)])
def test_a_step_is_an_update(accumulate, updates):
    gap, copies = loss_gap([3]), Copies()
    fit(gap, copies, accumulate_grad_batches=accumulate)
    assert len(copies.nets) == updates + 1
    assert_curves(gap, copies.nets, 3)
    assert gap.summary()


def test_by_default_the_earlier_tasks_lie_in_the_past():
    gap, copies = loss_gap(), Copies()
    fit(gap, copies)
    assert_curves(gap, copies.nets, 0)
    with pytest.raises(InputError, match="has stored its run"):
        fit(gap)


def test_skipped_batches_count_as_lightning_counts_them():
    class Skipping(Classifier):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 3 else None

        def training_step(self, batch, index):
            return None if index == 1 else super().training_step(batch, index)

    gap, copies = loss_gap([3]), Copies()
    assert fit(gap, copies, model=Skipping()).global_step == 6
    assert_curves(gap, copies.nets, 3)


class Manual(Classifier):
    """Two optimizers, which `update` steps at every second batch."""

    def __init__(self, update):
        super().__init__()
        self.automatic_optimization, self.update = False, update

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.net[:2], self.net[2:])]

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        if index % 2:
            self.update(*self.optimizers())
            self.zero_grad()


def test_manual_optimization():
    gap, copies = loss_gap([2]), Copies()
    fit(gap, copies, model=Manual(lambda a, b: (a.optimizer.step(), b.step())))
    assert_curves(gap, copies.nets, 2, range(5))


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda a, b: (a.step(), b.step()), "moved trainer.global_step by 2"),
        (lambda a, b: a.optimizer.step(), "still 0 after an epoch"),
    ],
)
def test_updates_that_cannot_be_counted_are_refused(update, message):
    with pytest.raises(InputError, match=message):
        fit(loss_gap(), model=Manual(update))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_the_evaluation_has_the_trainers_precision(precision):
    def score(net, x, y):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed"):
            return loss(net, x.to(net[0].weight.dtype), y)

    gap, copies = loss_gap([4], every=3), Copies()
    model = fit(gap, copies, precision=precision, data=Stream()).model
    assert_curves(gap, copies.nets, 4, [0, 3, 4, 6, 9, 10], score)
    assert_same_weights(model, fit(precision=precision, data=Stream()).model)


def test_test_batches_pass_the_transfer_hooks_as_in_a_validation():
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_before_batch_transfer(self, batch, index):
            batch[0] *= 2
            return batch

    class Hooked(Classifier):
        def on_after_batch_transfer(self, batch, index):
            x, y = batch
            return x + (torch.randn_like(x) if self.trainer.training else 1), 2 - y

    gap, copies = loss_gap([4]), Copies()
    fit(gap, copies, model=Hooked(), data=Data())
    assert_curves(gap, copies.nets, 4, score=lambda net, x, y: loss(net, 2 * x + 1, 2 - y))
    assert torch.equal(TESTS[0][0], examples(30, 1)[0])


class Validating(Classifier):
    """Keeps the loss that each of its validations gives."""

    def __init__(self):
        super().__init__(0)
        self.losses, self.metric = [], MulticlassAccuracy(3)

    def outputs(self, x):
        return self(x)

    def validation_step(self, batch, index):
        outputs = self.outputs(batch[0])
        self.metric(outputs, batch[1])
        self.losses.append(functional.cross_entropy(outputs, batch[1]).item())
        self.log("accuracy", self.metric)


class Normalising(Validating):
    def outputs(self, x):
        return self.net(3 * x + 1)


class OwnAverage(Validating):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def outputs(self, x):
        return self.average(x)

    def on_before_zero_grad(self, optimizer):
        self.average[0].weight.lerp_(self.net[0].weight.detach(), 0.5)


class ScheduleFree(Validating):
    def configure_optimizers(self):
        self.optimizer = schedulefree.SGDScheduleFree(self.parameters(), lr=0.5)
        self.optimizer.train()
        return self.optimizer

    def on_validation_start(self):
        self.optimizer.eval()

    def on_validation_end(self):
        self.optimizer.train()


def fit_and_validate(model, *callbacks):
    trainer = make_trainer(*callbacks, max_epochs=1, val_check_interval=1, num_sanity_val_steps=0)
    trainer.fit(model, Stream(), DataLoader(TensorDataset(*TESTS[0]), 30))
    return trainer


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize(
    ("kind", "decay"),
    [(Validating, 0), (Validating, 0.8), (Normalising, 0), (OwnAverage, 0), (ScheduleFree, 0)],
)
def test_the_curve_is_what_the_modules_own_validation_gives(kind, decay, every):
    def averaging():
        return [EMAWeightAveraging(decay=decay)] if decay else []

    plain, model, gap = kind(), kind(), loss_gap(every=every)
    logged = fit_and_validate(plain, *averaging()).callback_metrics
    assert fit_and_validate(model, gap, *averaging()).callback_metrics == logged
    assert_same_weights(model, plain)
    assert model.losses == plain.losses
    steps, values = curves_of(gap).task(0)
    assert steps.tolist() == ([0, 1, 2, 3, 4, 5] if every == 1 else [0, 3, 4, 5])
    np.testing.assert_allclose(values[1:], np.take(plain.losses, steps[1:] - 1), rtol=1e-5)


def test_a_validation_on_data_of_its_own_says_nothing_about_the_test_data():
    class Elsewhere(Classifier):
        def validation_step(self, batch, index):
            self.log("loss", functional.cross_entropy(self(TESTS[0][0] + 1), TESTS[0][1]))

    gap, copies = loss_gap(), Copies()
    fit(gap, copies, model=Elsewhere())
    assert_curves(gap, copies.nets, 0)


class Relabelling(Classifier):
    def validation_step(self, batch, index):
        return functional.cross_entropy(self(batch[0]), 2 - batch[1])


class NormalisingInTraining(Classifier):
    def training_step(self, batch, index):
        return super().training_step(((batch[0] - 1) / torch.arange(1, 5), batch[1]), index)


@pytest.mark.parametrize(
    ("kind", "message"),
    [(Relabelling, "changes the labels"), (NormalisingInTraining, "scales or shifts the inputs")],
)
def test_steps_that_cannot_be_followed_are_refused_before_the_first_update(kind, message):
    trainer = make_trainer(loss_gap())
    with pytest.raises(InputError, match=message):
        trainer.fit(kind(), loader())
    assert trainer.global_step == 0


def test_noise_on_the_training_inputs_is_no_normalisation():
    class Noisy(Classifier):
        def training_step(self, batch, index):
            return super().training_step((batch[0] + torch.randn(8, 4), batch[1]), index)

    gap, copies = loss_gap(), Copies()
    fit(gap, copies, model=Noisy())
    assert_curves(gap, copies.nets, 0)


def test_an_update_that_the_scaler_skips_is_no_step():
    def overflow(trainer, module):
        if trainer.global_step == 2:
            module.net[0].weight.grad[0, 0] = torch.inf

    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1.0))
    gap = loss_gap([4])
    fit(gap, LambdaCallback(on_after_backward=overflow), plugins=[scaling])
    run = store.read_run(gap.folder)
    assert (run.curves.bounds, run.record["skipped_updates"]) == ((0, 3, 9), [1, 0])
    assert np.diff(run.curves.values[:, 0]).all()


def test_the_optimizers_settings_tell_runs_apart():
    class Tuned(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD([{"params": self.parameters(), "lr": self.lr}])
            return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer)]

    for lr, seed in [(1e-4, 0), (1e-4, 1), (1e-2, 0), (1e-2, 1)]:
        model, model.lr = Tuned(), lr
        lightning.seed_everything(seed)
        fit(loss_gap(), model=model, max_epochs=1)
    with warnings.catch_warnings(action="ignore"):  # The notes on such short runs.
        table = stability_gap.load_summary("outputs")
    assert table[["trainer.optimizer.lr", "n"]].values.tolist() == [[1e-4, 2], [1e-2, 2]]


def test_scores_from_a_function_are_the_tasks_in_their_order():
    def losses(module):
        return {name: loss(module.net, *test) for name, test in zip("ab", TESTS, strict=True)}

    gap, copies = loss_gap([4], None, evaluate=losses), Copies()
    fit(gap, copies)
    assert_curves(gap, copies.nets, 4)
    assert curves_of(gap).names == ("a", "b")


def test_more_scores_than_tasks_are_all_followed_through_the_switches():
    gap = loss_gap([4], None, evaluate=lambda module: dict.fromkeys("abc", 2.0))
    fit(gap)
    curves = curves_of(gap)
    assert (curves.names, curves.switches) == (("a", "b", "c", None, None), (0, 0, 0, 4))


def test_the_last_of_two_old_skills_gets_a_verdict_too():
    x, y = TESTS[1]
    gap = loss_gap(tests={"german": TESTS[0], "english": (x, (y + 1) % 3)})
    fit(gap, model=Classifier(0), data=Sized(), max_epochs=15)
    english = curves_of(gap).values[:, 1]
    assert english[-1] > 2 * english[0]
    assert "english" in gap.summary()


def test_a_recording_of_state_format_1_goes_on_under_its_name():
    options = {"tests": dict(zip("ab", TESTS, strict=True)), "name": "pl", "settings": OLD_SETTINGS}
    whole, resumed = loss_gap(output_dir="whole", **options), loss_gap(**options)
    fit(whole, all_checkpoints(), model=Classifier(0), data=Sized())
    saved = old_saved("lightning")
    (state,) = (one["recording"] for one in saved.values())
    state["rows"] = {int(step): row for step, row in state["rows"].items()}
    torch.save(torch.load("saved/step=4.ckpt") | {"stability_gap": saved}, "old.ckpt")
    fit(resumed, model=Classifier(0), data=Sized(), resume="old.ckpt")
    assert [resumed.folder.name] == list(saved)
    np.testing.assert_allclose(curves_of(resumed).values, curves_of(whole).values, rtol=1e-4)


def test_batches_may_be_dicts():
    gap, copies = loss_gap([4], [{"x": x, "labels": y} for x, y in TESTS]), Copies()
    fit(gap, copies)
    assert_curves(gap, copies.nets, 4)


def test_a_module_without_forward_needs_a_function():
    class Bare(Classifier):
        forward = lightning.LightningModule.forward

    with pytest.raises(InputError, match="Bare has no forward"):
        fit(loss_gap(), model=Bare())
    gap, copies = loss_gap(forward=lambda model, x, task: model.net(x)), Copies()
    fit(gap, copies, model=Bare())
    assert_curves(gap, copies.nets, 0)


def test_a_head_may_grow_when_the_new_tasks_epoch_starts():
    def grow(trainer, module):
        if trainer.current_epoch == 1:
            module.net[4] = nn.Linear(8, 4)

    tests = [TESTS[0], (TESTS[1][0], torch.full([20], 3))]
    gap, copies = loss_gap([5], tests), Copies()
    fit(gap, copies, LambdaCallback(on_train_epoch_start=grow))
    assert curves_of(gap).values[5, 0] == pytest.approx(loss(copies.nets[5], *TESTS[0]))
    assert np.isfinite(curves_of(gap).values[5:, 1]).all()


@pytest.mark.parametrize("second", ["same trainer", "new trainer", "new module", "checkpoint"])
def test_each_fit_is_a_task(second):
    gap, copies = loss_gap("each_fit", every=4), Copies()
    trainer = fit(gap, copies, max_epochs=1, data=loader(6))
    lightning.seed_everything(7)  # The run keeps its folder.
    if second == "same trainer":
        trainer.fit_loop.max_epochs = 2
        trainer.fit(trainer.model, loader(5))
    elif second == "checkpoint":
        trainer.save_checkpoint("first.ckpt")
        fit(gap, copies, resume="first.ckpt")
    else:
        model = trainer.model if second == "new trainer" else copy.deepcopy(trainer.model)
        fit(gap, copies, model=model, max_epochs=1)
    last = len(copies.nets) - 1
    assert last > 10
    assert_curves(gap, copies.nets, 6, sorted({0, 4, 5, 6, 8, last - 1, last}))
    assert store.find_runs([gap.folder.parent]) == [gap.folder]


def test_the_next_fit_may_start_from_an_earlier_checkpoint_of_the_last():
    gap, first, second = loss_gap("each_fit", every=4), Copies(), Copies()
    fit(gap, first, all_checkpoints())
    fit(gap, second, resume="saved/step=5.ckpt")
    assert_curves(gap, first.nets[:5] + second.nets, 5, [0, 4, 5, 8, 9, 10])


class Level(Classifier):
    def on_train_epoch_end(self):
        self.log("level", 1.0)


def test_an_early_stop_keeps_the_last_steps_and_ends_the_task():
    copies, model = Copies(), Level()
    stop = EarlyStopping("level", patience=1)
    first = loss_gap("each_fit", every=7)
    fit(first, copies, stop, all_checkpoints(), model=model, max_epochs=9)
    gap = loss_gap("each_fit", every=7)  # As in another process.
    fit(gap, copies, resume="saved/step=10.ckpt", max_epochs=3)
    assert_curves(gap, copies.nets, 10, [0, 7, 9, 10, 14, 15])


def test_a_task_that_ran_out_of_time_goes_on_from_its_checkpoint():
    timer = Timer("01:00:00:00", interval="epoch")

    def skip_a_week(trainer, module):
        timer.load_state_dict({"time_elapsed": {"train": 7 * 24 * 3600}})

    late = LambdaCallback(on_train_epoch_start=skip_a_week)
    assert fit(loss_gap("each_fit"), timer, late, all_checkpoints()).global_step == 5
    gap = loss_gap("each_fit")
    fit(gap, model=fit(gap, resume="saved/step=5.ckpt").model)
    assert curves_of(gap).bounds == (0, 10, 20)


def test_a_switch_that_never_comes():
    with pytest.raises(InputError, match="would never come"):
        fit(loss_gap([6]), accumulate_grad_batches=2)
    with pytest.warns(RunWarning, match="ended before task 2"):
        fit(loss_gap([10]), data=Stream())


class Restartable:
    """One batch over and over, since resuming within an epoch restarts the loader."""

    def __iter__(self):
        return iter([examples(8, 3)] * 4)


class Sized(Restartable):
    def __len__(self):
        return 4


@pytest.mark.parametrize("data", [Sized(), Restartable()], ids=["sized", "unsized"])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}], ids=["step", "epoch"])
def test_a_resumed_run_equals_the_unbroken_one(data, when):
    options = {"data": data, "max_epochs": 3}
    if not hasattr(data, "__len__"):
        options |= {"max_epochs": 99, "max_steps": 12}
    whole = loss_gap([4], every=5)
    fit(all_checkpoints(**when), whole, model=Classifier(0), **options)
    for step in (2, 4, 7, 11, 12) if when else (4, 8, 12):
        gap = loss_gap([4], every=5, output_dir=f"from_{step}")
        fit(gap, model=Classifier(0), resume=f"saved/step={step}.ckpt", **options)
        assert_same_curves(gap, whole)


def test_a_resumed_script_with_a_task_per_fit():
    def script(folder, first=None, second=None):
        gap, model = loss_gap("each_fit", every=5, output_dir=folder), Classifier(0)
        for task, resume in enumerate([first, second]):
            saver = all_checkpoints(f"{folder}/{task}", every_n_train_steps=2)
            fit(gap, saver, model=model, data=Sized(), resume=resume)
        return gap

    whole = script("a")
    assert curves_of(whole).switches == (8,)
    assert_same_curves(script("b", "a/0/step=6.ckpt"), whole)
    assert_same_curves(script("c", "a/0/step=8.ckpt", "a/1/step=2.ckpt"), whole)


def test_a_checkpoint_from_a_callback_that_runs_first_is_up_to_date():
    def save(trainer, *args):
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt")

    fit(LambdaCallback(on_train_batch_end=save), loss_gap(), max_epochs=1)
    (saved,) = torch.load("3.ckpt", weights_only=True)["stability_gap"].values()
    assert list(saved["recording"]["rows"]) == [0, 1, 2, 3]


def fail_at(step):
    def fail(trainer, *args):
        if trainer.global_step == step:
            raise RuntimeError("out of memory")

    return LambdaCallback(on_train_batch_start=fail)


def test_an_error_frees_the_folder_and_its_checkpoint_resumes():
    whole, gap = loss_gap([4], output_dir="whole"), loss_gap([4])
    fit(whole, model=Classifier(0), data=Sized())
    saver = all_checkpoints(save_on_exception=True)
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(gap, fail_at(6), saver, model=Classifier(0), data=Sized())
    assert "out of memory" in json.loads((gap.folder / store.UNFINISHED).read_text())["error"]
    assert pd.read_csv(gap.folder / "partial.csv").iloc[-1, 0] == 6
    fit(gap, model=Classifier(0), data=Sized(), resume="saved/step=6.ckpt")
    assert_same_curves(gap, whole)


def test_a_task_that_broke_off_is_not_taken_for_ended():
    gap, model = loss_gap("each_fit", [*TESTS, TESTS[0]]), Classifier()
    fit(gap, model=model)
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(gap, fail_at(2), model=model)
    with pytest.raises(InputError, match="task 2 broke off"):
        fit(gap, model=model)


def test_checkpoints_that_do_not_fit_are_refused():
    fit(all_checkpoints("plain"))
    with pytest.raises(InputError, match="holds no curves"):
        fit(loss_gap([3]), resume="plain/step=5.ckpt")
    fit(loss_gap([3]), all_checkpoints())
    with pytest.raises(InputError, match=r"started at the steps \[0, 3\]"):
        fit(loss_gap([4]), resume="saved/step=5.ckpt")
    with pytest.raises(InputError, match="other test data"):
        fit(loss_gap([3], TESTS[::-1]), resume="saved/step=5.ckpt")


def test_a_branch_may_switch_at_a_step_that_was_not_evaluated():
    first, second = Copies(), Copies()
    fit(loss_gap([8], every=4), first, all_checkpoints())
    gap = loss_gap([5], every=4, name="branch")
    fit(gap, second, resume="saved/step=5.ckpt")
    assert_curves(gap, first.nets[:5] + second.nets, 5, [0, 4, 5, 8, 9, 10])


def test_the_scores_reach_the_logger_once_each():
    gap = loss_gap([4], {"old": TESTS[0], "new": TESTS[1]}, every=4, log=True)
    logger = CSVLogger("logs")
    fit(gap, logger=logger, accumulate_grad_batches=2, data=Stream(), max_epochs=4)
    logged, curves = pd.read_csv(f"{logger.log_dir}/metrics.csv"), curves_of(gap)
    assert list(curves.steps) == [0, 3, 4, 8, 11, 12]
    for task, key in enumerate(["gap/loss/old", "gap/loss/new"]):
        series = logged.set_index("step")[key].dropna().sort_index()
        expected = pd.Series(curves.values[:, task], curves.steps).dropna()
        assert list(series.index) == list(expected.index)
        np.testing.assert_allclose(series, expected, rtol=1e-5)
    with pytest.raises(InputError, match="needs a logger"):
        fit(loss_gap(log=True))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((torch.zeros(0, 4), torch.zeros(0)), "empty"),
        (DataLoader(torch.zeros(4, 4)), "must be a dict, or a tuple"),
        ((torch.full([4, 4], torch.nan), torch.zeros(4)), "is nan"),
    ],
)
@pytest.mark.parametrize("switches", [None, [4], "each_fit"])
def test_bad_test_data_fail_before_the_first_update(bad, message, switches):
    trainer = make_trainer(loss_gap(switches, [TESTS[0], bad]))
    with pytest.raises(InputError, match=message):
        trainer.fit(Classifier(), loader())
    assert trainer.global_step == 0


def test_the_seed_is_that_of_seed_everything():
    gap, own = GapCallback(TESTS), GapCallback(TESTS, seed=2)
    lightning.seed_everything(5)
    fit(gap, own)
    assert [store.read_run(g.folder).record["config"]["seed"] for g in (gap, own)] == [5, 2]


def test_a_budget_stops_the_fit_whatever_its_least_length_and_survives_a_resume():
    """The old task has other labels than the training, so its loss rises."""
    tests = {"old": (TESTS[0][0], (TESTS[0][1] + 1) % 3)}
    options = {"data": Sized(), "max_epochs": 9, "min_epochs": 9}
    whole, copies = loss_gap(tests=tests, budget=0.1, on_breach="stop"), Copies()
    with pytest.warns(RunWarning, match="training stops"):
        fit(whole, copies, all_checkpoints(every_n_train_steps=1), model=Classifier(0), **options)
    rises = [loss(net, *tests["old"]) - loss(copies.nets[0], *tests["old"]) for net in copies.nets]
    assert rises[-1] > 0.1 >= max(rises[:-1])
    resumed = loss_gap(tests=tests, budget=0.1, on_breach=lambda breach: True, output_dir="resumed")
    model = Classifier(0)
    fit(resumed, model=model, resume=f"saved/step={len(rises) - 2}.ckpt", **options)
    assert_same_curves(resumed, whole)
    resumed.budget.restore()
    assert_same_weights(model.net, copies.nets[-2])


def test_a_task_that_its_budget_has_stopped_goes_on_under_a_larger_one():
    tests = [(TESTS[0][0], (TESTS[0][1] + 1) % 3), TESTS[1]]
    gap, model = loss_gap("each_fit", tests, budget=0, on_breach=lambda _: True), Classifier(0)
    fit(gap, model=model, data=Sized(), max_epochs=1)
    stop = fit(gap, all_checkpoints(every_n_train_steps=1), model=model, data=Sized()).global_step
    assert stop < 8
    resumed = loss_gap("each_fit", tests, budget=9)
    fit(resumed, model=Classifier(0), data=Sized(), resume=f"saved/step={stop}.ckpt")
    assert curves_of(resumed).bounds == (0, 4, 12)


def test_a_guard_acts_before_the_budget_is_checked_and_tells_its_run_from_others():
    old = TESTS[0][0], (TESTS[0][1] + 1) % 3
    runs = []
    for is_guarded in (False, True):
        gap = loss_gap(tests=[old], budget=0.0101, on_breach=lambda breach: True)
        trainer = make_trainer(gap)
        if is_guarded:
            add_remedies(trainer, probe=old, budget=0.01, score="loss")
        trainer.fit(Classifier(0), Sized())
        runs.append(store.read_run(gap.folder))
    assert [run.record["steps"] < 8 for run in runs] == [True, False]
    assert ["breaches" in run.record for run in runs] == [True, False]
    assert runs[1].config["trainer"]["remedies"]["guard"]["budget"] == 0.01

    mix = ReplayMix(TensorDataset(*old), TensorDataset(*TESTS[1]), old_share=0.25, ramp=16)
    make_trainer(gap := loss_gap(), max_steps=1).fit(Classifier(), DataLoader(mix, 8))
    remedies = store.read_run(gap.folder).config["trainer"]["remedies"]
    assert remedies == {"ReplayMix": {"old_share": 0.25, "ramp": 16}}


def test_a_fast_dev_run_records_nothing():
    gap = loss_gap([4])
    fit(gap, fast_dev_run=True)
    assert not gap.folder.exists()


def test_the_package_pytorch_lightning():
    class Old(pytorch_lightning.LightningModule):
        forward, training_step = Classifier.forward, Classifier.training_step
        configure_optimizers = Classifier.configure_optimizers

    model, gap, copies = Old(), loss_gap([4]), Copies()
    model.net = Classifier().net
    trainer = pytorch_lightning.Trainer(callbacks=[gap, copies], max_epochs=2, **QUIET)
    trainer.fit(model, loader())
    assert_curves(gap, copies.nets, 4)


def test_tensor_parallelism_is_refused():
    trainer = make_trainer(strategy=ModelParallelStrategy(), devices=1)
    with pytest.raises(InputError, match="not this ModelParallelStrategy"):
        loss_gap().setup(trainer, Classifier(), "fit")


@torch.no_grad()
def accuracy(net, x, y):
    return (net.eval()(x).argmax(1) == y).float().mean().item()


def metric_gap(switches, **options):
    return GapCallback(TESTS, switches, score=MulticlassAccuracy(3, average="micro"), **options)


def test_processes_that_lightning_starts(tmp_path, loopback):
    lightning.seed_everything(4)
    gap = metric_gap([3])
    assert pickle.loads(pickle.dumps(gap)).folder == gap.folder  # Spawning needs that, and is slow.
    strategy = FileDDP(tmp_path / "meet", start_method="fork")
    fit(gap, Copies("nets.pt"), strategy=strategy, devices=2, data=loader(6, shuffle=True))
    assert_curves(gap, torch.load("nets.pt", weights_only=False), 3, range(7), accuracy)
    assert store.read_run(gap.folder).record["config"]["seed"] == 4
    assert gap.summary()


def test_what_a_copy_of_the_callback_cannot_do_is_refused(tmp_path):
    trainer = make_trainer(strategy=FileDDP(tmp_path / "meet", start_method="spawn"), devices=2)
    with pytest.raises(InputError, match="each fit gets a copy"):
        loss_gap("each_fit").setup(trainer, Classifier(), "fit")


def without_noise(model):
    model.net[1] = model.net[3] = nn.Identity()
    return model


def shard(model):
    for part in (model.net[0], model.net):
        fully_shard(part, mesh=model.device_mesh["data_parallel"])


def test_ddp_and_fsdp2_in_processes_that_a_launcher_has_started(tmp_path, in_two_processes):
    def work(rank):
        os.environ["LOCAL_RANK"] = str(rank)

        def fit_ddp(*callbacks, **options):
            strategy = FileDDP(tmp_path / "meet", cluster_environment=LightningEnvironment())
            data = loader(6, shuffle=True)
            return fit(*callbacks, strategy=strategy, devices=2, data=data, **options).model

        gap, copies = metric_gap([3]), Copies()
        assert_same_weights(fit_ddp(gap, copies), fit_ddp())
        assert gap.summary()
        if rank == 0:  # Each process has its own statistics of batch norm.
            assert_curves(gap, copies.nets, 3, range(7), accuracy)

        whole, resumed = loss_gap([2]), loss_gap([2], output_dir="resumed")
        fit_ddp(whole, all_checkpoints(), model=Classifier(0))
        fit_ddp(resumed, model=Classifier(0), resume="saved/step=3.ckpt")
        assert_same_curves(resumed, whole)

        with pytest.raises(InputError, match="empty"):
            fit_ddp(loss_gap(tests=[[]]))
        with pytest.raises(InputError, match="scales or shifts"):
            fit_ddp(loss_gap(name="one rank"), model=[Classifier, NormalisingInTraining][rank]())

        for kind in (Classifier, Normalising):
            options = {"name": kind.__name__, "every": 4}
            replicated, sharded = loss_gap(**options), loss_gap(output_dir="sharded", **options)
            early = EarlyStopping("none", strict=False)  # The fit's length is then unknown.
            fit_ddp(replicated, early, model=without_noise(kind()))
            model = without_noise(kind())
            model.configure_model = functools.partial(shard, model)
            data = loader(6, shuffle=True)
            fit(sharded, early, model=model, data=data, strategy=JoinedModelParallel(), devices=2)
            assert curves_of(sharded).steps.tolist() == [0, 4, 5, 6]
            np.testing.assert_allclose(
                curves_of(sharded).values, curves_of(replicated).values, 1e-5
            )

        base.MEETING_SECONDS = 1
        if rank == 0:  # Rank 1 waits in its first backward pass, until rank 0 has gone.
            with pytest.raises(InputError, match="Every rank must have the callback"):
                fit_ddp(loss_gap(name="alone"))
        else:
            with pytest.raises(RuntimeError):
                fit_ddp()

    in_two_processes(work)
