"""Logs that the real trainers write.

The model's one weight counts its updates, and its accuracy is `TRUTH` at that count. So each
logged value shows which update it belongs to, whatever step the tool gives it.
"""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from logs.truth import FLAG, LENGTH, LOSSES, SWITCHES, TASKS, TRUTH, read, true_steps
from torch.utils.data import DataLoader, TensorDataset

from stability_gap.metrics.scores import LOSS

END = TASKS * LENGTH
pytestmark = pytest.mark.filterwarnings("ignore")


class Counter(torch.nn.Module):
    """An input is a task and a number below 100. The right class is always 1."""

    def __init__(self):
        super().__init__()
        self.updates = torch.nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        task, number = inputs.long().T
        right = number < torch.tensor(TRUTH)[round(self.updates.item()), task]
        return torch.stack([~right, right], 1).float()

    def loss(self):
        return -self.updates  # One step of SGD at a learning rate of 1 adds 1.

    def test_loss(self, inputs):
        """A twentieth of the error in percent, as in `truth.LOSSES`."""
        return 5 * Counter.forward(self, inputs)[:, 0].mean()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def examples(task, count=100):
    inputs = torch.tensor([[task, number] for number in range(count)], dtype=torch.float32)
    return TensorDataset(inputs, torch.ones(count, dtype=torch.long))


def gap_keys(model):
    """What a callback passes on to a logger."""
    losses = (model.test_loss(examples(task).tensors[0]).item() for task in range(TASKS))
    return {f"gap/loss/task_{task}": loss for task, loss in enumerate(losses, 1)}


def fit_lightning(
    every=1,
    *,
    new="",
    around=False,
    seen=False,
    suffix=True,
    batches=1,
    passed_on=False,
    **logged,
):
    """`new` is what each task gets anew: "trainer" or "logger". `around` validates outside fit.

    `logged` has keywords of `self.log`. With them, each validation has two batches.
    Returns the paths that `CSVLogger` wrote, and those of `TensorBoardLogger`.
    """
    import lightning
    from lightning.pytorch import loggers

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Counter()

        def training_step(self, batch, index):
            self.log("train_loss", self.net.loss())
            return self.net.loss()

        def validation_step(self, batch, index, dataloader_idx=0):
            name = "val_acc" if suffix else f"val_acc_task{dataloader_idx}"
            self.log(name, self.net(batch[0])[:, 1].mean(), add_dataloader_idx=suffix, **logged)
            self.log("val_loss", self.net.test_loss(batch[0]))

        def on_train_batch_end(self, *_):
            for logger in self.loggers if passed_on else ():
                logger.log_metrics(gap_keys(self.net), step=self.global_step)

        def configure_optimizers(self):
            return self.net.optimizer()

    module, trainer, writer = Module(), None, None
    for task in range(TASKS):
        if writer is None or new == "logger":
            writer = [loggers.CSVLogger("csv", name=""), loggers.TensorBoardLogger("tb", name="")]
        if trainer is None or new:
            trainer = lightning.Trainer(
                accelerator="cpu",
                logger=writer,
                max_epochs=0,
                val_check_interval=every or 1.0,
                accumulate_grad_batches=batches,
                log_every_n_steps=5,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
        trainer.fit_loop.max_epochs += 1
        size = 50 if logged else 100
        tests = [DataLoader(examples(t), size) for t in range(task + 1 if seen else TASKS)]
        if around and task == 0:
            trainer.validate(module, tests, verbose=False)
        trainer.fit(module, DataLoader(examples(task, LENGTH * batches)), tests if every else None)
        if around:
            trainer.validate(module, tests, verbose=False)
    return sorted(Path("csv").glob("*/metrics.csv")), sorted(Path("tb").iterdir())


@pytest.mark.parametrize(
    ("how", "steps"),
    [
        ({}, range(1, END + 1)),
        ({"suffix": False}, range(1, END + 1)),
        ({"every": 4}, range(4, END + 1, 4)),
        ({"every": 12}, range(12, END + 1, 12)),
        ({"around": True}, range(END + 1)),
        ({"every": 2, "around": True}, range(0, END + 1, 2)),
        ({"batches": 2}, range(END + 1)),
        ({"new": "trainer"}, range(1, END + 1)),
        ({"new": "trainer", "every": 12}, range(12, END + 1, 12)),
        ({"new": "trainer", "around": True}, range(END + 1)),
        ({"new": "trainer", "seen": True}, range(1, END + 1)),
        ({"new": "logger", "seen": True}, range(1, END + 1)),
    ],
    ids=str,
)
def test_lightning(how, steps):
    files = "phases" if how.get("new") == "logger" else None
    for paths in fit_lightning(**how):
        run = read(*paths, switches=SWITCHES, files=files)
        assert true_steps(run) == list(steps)
        assert (run.reading.layout, run.reading.offset) == ("Lightning", 1)


@pytest.mark.parametrize("every", [1, 4])
def test_lightnings_loss_after_a_switch_at_0(every):
    for paths in fit_lightning(every, around=True):
        run = read(*paths, switches=(0, 24), score=LOSS)
        assert true_steps(run) == list(range(0, END + 1, every))
        assert run.reading.columns == tuple(f"val_loss/dataloader_idx_{t}" for t in range(TASKS))
        old = read(*paths, switches=(0,), score=LOSS, columns=("val_loss/*_0",))
        assert true_steps(old) == true_steps(run)


def test_lightnings_values_per_batch_are_passed_over(refused):
    for paths in fit_lightning(4, on_step=True):
        assert true_steps(read(*paths, switches=SWITCHES)) == list(range(4, END + 1, 4))
        assert "count validation batches" in refused(*paths, *FLAG, "--columns", "val_acc_step*")


@pytest.mark.parametrize("how", [{}, {"seen": True}, {"suffix": False}], ids=str)
def test_lightnings_values_per_batch_alone_are_refused(refused, how):
    for paths in fit_lightning(on_step=True, on_epoch=False, **how):
        assert "count validation batches" in refused(*paths, *FLAG)


def test_lightnings_step_0_is_no_baseline_without_validate(refused):
    message = refused(*fit_lightning()[0], "--switches", "0,24", "--score", "loss")
    assert "no value at step 0" in message


def test_a_callbacks_curves_in_lightnings_logs():
    for paths in fit_lightning(passed_on=True):
        run = read(*paths, switches=SWITCHES, score=LOSS)
        assert true_steps(run) == list(range(1, END + 1))
        assert (run.reading.columns[0], run.reading.offset) == ("gap/loss/task_1", 0)


def test_lightning_counts_true_steps_outside_of_fit():
    run = read(*fit_lightning(every=0, around=True)[0], switches=SWITCHES)
    assert (true_steps(run), run.reading.offset) == ([0, 12, 24, 36], 0)


def test_an_offset_replaces_lightnings(measured):
    (path,) = fit_lightning(seen=True)[0]
    by_itself = measured(path)
    assert by_itself["switches"] == [12, 24]
    assert measured(path, *FLAG, "--offset", 1) == by_itself
    assert read(path, switches=SWITCHES, offset=0).curves.steps[0] == 0
    # Switches that are given in the log's own steps already fit it.
    own = measured(path, "--switches", "11,23")
    assert (own["offset"], own["TBP"], own["GD"]) == (0, by_itself["TBP"], by_itself["GD"])


def test_a_lightning_log_per_task_names_the_flag(refused):
    assert "--files phases" in refused(*fit_lightning(new="logger")[0], *FLAG)


def train_avalanche(every=-1, mode="iteration", *, seen=False, before=False, plugin=False):
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import as_classification_dataset
    from avalanche.evaluation.metric_definitions import PluginMetric
    from avalanche.evaluation.metric_results import MetricValue
    from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
    from avalanche.logging import CSVLogger, TensorboardLogger
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin

    class Tracker(PluginMetric):
        """Evaluates the tasks so far after each iteration, as studies of the gap do."""

        def result(self):
            pass

        def reset(self):
            pass

        def after_training_iteration(self, strategy):
            return [
                MetricValue(
                    self,
                    f"Tracked_Acc/train_phase/train_stream/Task{task:03}",
                    model(examples(task).tensors[0])[:, 1].mean().item(),
                    strategy.clock.train_iterations,
                )
                for task in range(strategy.clock.train_exp_counter + 1)
            ]

    def stream(count):
        datasets = [examples(task, count) for task in range(TASKS)]
        for dataset in datasets:
            dataset.targets = [1] * count
        return [as_classification_dataset(dataset) for dataset in datasets]

    benchmark = benchmark_from_datasets(train=stream(LENGTH // 2), test=stream(100))
    model, board, table = Counter(), TensorboardLogger("events"), CSVLogger("tables")
    metrics = [accuracy_metrics(minibatch=True, experience=True, stream=True)]
    metrics += [loss_metrics(experience=True), *([Tracker()] if plugin else [])]
    strategy = Naive(
        model=model,
        optimizer=model.optimizer(),
        criterion=lambda outputs, labels: model.loss(),
        train_mb_size=1,
        train_epochs=2,
        eval_mb_size=100,
        eval_every=every,
        peval_mode=mode,
        evaluator=EvaluationPlugin(*metrics, loggers=[board, table]),
    )
    if before:
        strategy.eval(benchmark.test_stream)
    for task, experience in enumerate(benchmark.train_stream):
        tests = benchmark.test_stream[: task + 1] if seen else benchmark.test_stream
        strategy.train(experience, eval_streams=[tests])
        strategy.eval(tests)
    board.writer.close()
    table.close()


@pytest.mark.parametrize(
    ("how", "steps", "offset"),
    [
        ({"every": 1, "seen": True}, range(END + 1), 1),
        ({"every": 5}, [0, 1, 6, 11, 12, 13, 18, 23, 24, 25, 30, 35, 36], 1),
        ({"every": 1, "mode": "epoch", "before": True}, range(0, END + 1, 6), 0),
        ({"before": True}, range(0, END + 1, 12), 0),
    ],
    ids=str,
)
def test_avalanches_events(how, steps, offset):
    train_avalanche(**how)
    run = read("events", switches=SWITCHES)
    assert true_steps(run) == list(steps)
    assert (run.reading.layout, run.reading.offset) == ("Avalanche", offset)
    assert run.reading.columns[2].startswith("Top1_Acc_Exp/eval_phase/test_stream")


def test_avalanches_losses(measured):
    train_avalanche(every=1)
    assert true_steps(read("events", switches=SWITCHES)) == list(range(END + 1))
    run = read("events", switches=SWITCHES, score=LOSS)
    assert all(name.startswith("Loss_Exp/eval_phase/test_stream") for name in run.reading.columns)
    np.testing.assert_allclose(run.curves.values[:, 0], -np.arange(END + 1))  # `Counter.loss`.
    assert (
        measured("tables/eval_results.csv", "--score", "loss", "--repeats", "last")["ACC"] == -END
    )


def test_a_dense_and_a_sparse_family_are_both_named(refused):
    train_avalanche(plugin=True)
    message = refused("events", *FLAG)
    dense = "Tracked_Acc/train_phase/train_stream/Task*"
    assert f"--columns '{dense}'" in message and "Top1_Acc_Exp" in message
    for offset in (None, 1):
        run = read("events", columns=(dense,), offset=offset)
        assert (true_steps(run), run.curves.switches) == (list(range(1, END + 1)), SWITCHES)


@pytest.mark.parametrize("how", [{}, {"before": True}, {"seen": True}], ids=str)
def test_avalanches_table_is_a_task_matrix(measured, how):
    train_avalanche(**how)
    for variant in ("thesis", "equations"):
        result = measured("tables/eval_results.csv", "--variant", variant)
        # The tasks end at 93, 92 and 89, and the first two were learned to 91 and 90.
        assert (result["ACC"], result["FORG"]) == pytest.approx((274 / 3, -2))
        assert [result[key] for key in ("GD", "TBP", "DS", "RS")] == [None] * 4


def train_hugging_face(names, *, start=0, steps=END, nan_at=None, passed_on=False):
    """The model has had `start` updates before, and its test loss is NaN after `nan_at` in all."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(Counter):
        def forward(self, inputs, labels):
            loss = self.loss() if self.training else self.test_loss(inputs)
            if not self.training and round(self.updates.item()) == nan_at:
                loss = loss * torch.nan
            return {"loss": loss, "logits": super().forward(inputs)}

    class PassOn(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.log(gap_keys(model))

    def records(task, count=100):
        return [{"inputs": inputs, "labels": label} for inputs, label in examples(task, count)]

    model = Model()
    model.updates.data += start
    optimizer = model.optimizer()
    settings = TrainingArguments(
        "out",
        max_steps=steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=100,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=1,
        eval_on_start=True,
        logging_steps=5,
        save_strategy="no",
        report_to="tensorboard",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=records(0),
        eval_dataset={name: records(t) for t, name in enumerate(names)},
        callbacks=[PassOn()] if passed_on else [],
        compute_metrics=lambda found: {"accuracy": found.predictions[:, 1].mean().item()},
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)),
    )
    trainer.train()
    trainer.save_state()


def test_hugging_faces_trainer():
    train_hugging_face(["wiki", "code", "news"], passed_on=True)
    for path, layout in (
        ("out/trainer_state.json", "Hugging Face trainer state"),
        ("out", "TensorBoard"),
    ):
        run = read(path, switches=SWITCHES)
        assert true_steps(run) == list(range(END + 1))
        assert (run.reading.layout, run.reading.offset) == (layout, 0)
        passed_on = read(path, switches=SWITCHES, score=LOSS)
        assert true_steps(passed_on) == list(range(1, END + 1))
        assert passed_on.reading.columns[0].endswith("gap/loss/task_1")


def test_hugging_faces_losses_after_a_switch_at_0():
    train_hugging_face(["english", "german"], start=LENGTH, steps=LENGTH, nan_at=LENGTH + 8)
    for path in ("out/trainer_state.json", "out"):
        run = read(path, switches=(0,), score=LOSS)
        assert [name[5:] for name in run.reading.columns] == ["english_loss", "german_loss"]
        assert run.diverged_at == 8
        assert run.curves.steps.tolist() == [step for step in range(LENGTH + 1) if step != 8]
        np.testing.assert_allclose(run.curves.values, LOSSES[LENGTH + run.curves.steps, :2], 1e-6)
