"""The evaluator works in place, and leaves no trace on the model or on what its hooks hold."""

from functools import partial

import numpy as np
import pytest
import torch
from targets import altered
from torch import nn

from stability_gap.config.schema import EvalConfig
from stability_gap.data import Examples
from stability_gap.data.batches import Batch, Source
from stability_gap.data.examples import Task
from stability_gap.evaluation.evaluator import Evaluator
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.evaluation.scheduled import ScheduledEvaluator
from stability_gap.metrics.scores import LOSS
from stability_gap.objectives import Objective
from stability_gap.probes import Sharpness
from stability_gap.probes.runner import ProbeRunner

POINTS = Examples(
    torch.tensor([[1.0, 0], [0, 1], [2, 1], [3, 1]]), torch.tensor([0, 1, 1, 0]), (2,)
)
ALL = [np.arange(4)]
EVERY_STEP = EvalConfig(1, "regular", None, None, False, "test", "auto", None)


def identity():
    """Gets all points right but the third."""
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.eye(2)
    return model


def evaluator_of(model, **options):
    return Evaluator(model, ReferenceEngine([POINTS]), **options)


def score(evaluator, at=None):
    return evaluator.evaluate(ALL, at)[0].value


def test_the_model_itself_is_evaluated_on_its_own_parameters():
    class Uncopyable(nn.Linear):
        __deepcopy__ = None

        def forward(self, inputs):
            assert (self.weight.data_ptr(), self.training) == (address, False)
            return inputs

    model = Uncopyable(2, 2)
    address = model.weight.data_ptr()
    assert (score(evaluator_of(model)), model.training) == (75, True)


def test_other_weights_and_a_readout_are_scored_and_taken_back():
    model = identity()
    swapped = evaluator_of(model, weights=lambda: [(model.weight, torch.eye(2).flip(0))])
    negated = evaluator_of(model, readout=lambda given: given.weight.neg_())
    assert (score(swapped), score(negated), score(evaluator_of(model))) == (25, 25, 75)

    snapshot = negated.snapshot()
    assert torch.equal(model.weight, torch.eye(2))
    model.weight.data.zero_()
    assert score(negated, snapshot) == 25  # The readout is not applied twice.
    snapshot.apply()
    assert torch.equal(model.weight, -torch.eye(2))


@pytest.mark.parametrize("how", ["closure", "pruned", "parametrised", "counting_buffer"])
def test_an_altered_model_computes_the_same_afterwards(how):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(altered((2,), 2, None, how))
    score(evaluator_of(models[0]))
    assert torch.equal(models[0](POINTS.pixels), models[1](POINTS.pixels))


def test_what_hooks_and_attributes_hold_is_restored():
    class Collector:
        def __init__(self):
            self.calls = 0
            self.sums = {"outputs": [torch.zeros(())]}

        def hook(self, module, inputs, outputs):
            self.calls += 1
            self.sums["outputs"][0] += outputs.sum()

    def count(module, inputs, outputs):
        nonlocal calls
        calls += 1
        module.total.add_(torch.rand((), generator=module.rng) + module.numpy_rng.random())

    model = identity()
    collector, kept, calls = Collector(), [], 0
    model.total, model.rng = torch.zeros(()), torch.Generator().manual_seed(1)
    model.numpy_rng = np.random.default_rng(1)
    for hook in (collector.hook, count, partial(lambda into, *given: into.append(given), kept)):
        model.register_forward_hook(hook)
    score(evaluator_of(model))
    assert (collector.calls, collector.sums["outputs"][0], kept) == (0, 0, [])
    assert (calls, model.total) == (0, 0)
    assert torch.equal(model.rng.get_state(), torch.Generator().manual_seed(1).get_state())
    assert model.numpy_rng.random() == np.random.default_rng(1).random()

    score(evaluator_of(model, undo_hooks=False))
    assert (collector.calls, calls, len(kept), model.total) == (1, 1, 1, 0)


def test_a_probe_reaches_neither_the_gradients_nor_their_hooks():
    class Updater:
        gradient_norm = None

    model, seen = identity(), []
    model.weight.register_hook(seen.append)
    gradient = model.weight.grad = torch.ones(2, 2)
    tasks = [Task(POINTS, POINTS, 2)]
    runner = ProbeRunner({"a": Sharpness(1)}, evaluator_of(model), Updater(), tasks, (0, 1), 0)
    runner.measure(0)
    assert runner.readings["a"]["old tasks"][0] > 0
    assert model.weight.grad is gradient and not seen
    model.weight.sum().backward()
    assert len(seen) == 1


class MeanOutput(Objective):
    score = LOSS

    def loss_from_logits(self, logits, batch):
        return logits

    def evaluate(self, model, batch):
        return self.loss(model, batch).sum(), torch.tensor(len(batch.labels))


class Numbers(Source):
    objective = MeanOutput()
    shape = (1,)

    def __len__(self):
        return 300

    def fetch(self, rows, rng):
        return Batch({"input": torch.from_numpy(rows).float()}, torch.zeros(len(rows)))

    def digest(self):
        return ""


def test_dict_batches_of_unequal_sizes_give_the_mean_over_all_examples():
    evaluator = Evaluator(nn.Identity(), ReferenceEngine([Numbers()]))
    assert evaluator.evaluate([np.arange(300)])[0].value == 149.5


@torch.no_grad()
def test_a_frozen_backbone_runs_again_only_when_it_computes_something_else():
    torch.manual_seed(0)
    points = Examples(torch.randn(200, 2), torch.randint(3, (200,)), (2,))
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)).eval()
    model[:2].requires_grad_(False)
    engine, passed = ReferenceEngine([points]), []
    model[0].register_forward_hook(lambda _, given, outputs: passed.append(len(outputs)))

    def examples_run(rows=200):
        right = model(points.pixels[:rows]).argmax(1) == points.labels[:rows]
        passed.clear()
        assert engine.evaluate(model, [np.arange(rows)])[0].value == 100 * int(right.sum()) / rows
        return sum(passed)

    assert examples_run() == 202
    model[2].weight.neg_()
    assert examples_run() == 2
    model[1].running_mean += 1
    assert [examples_run(), examples_run(), examples_run(100)] == [202, 2, 102]
    model.append(nn.Threshold(0.5, 9))  # The logits no longer come from the head.
    assert [examples_run(100), examples_run(100)] == [102, 102]


@pytest.mark.parametrize(("helpers", "in_rounds"), [(0, False), (2, False), (2, True)])
def test_copies_give_the_scores_of_their_own_steps(helpers, in_rounds):
    model = identity()
    schedule = EvalSchedule(EVERY_STEP, (0, 8), [4])
    given = evaluator_of(model), schedule, 0, helpers, in_rounds
    with ScheduledEvaluator(*given, can_copy=lambda: True) as scheduled:
        for step in range(9):
            scheduled.evaluate(step)
            model.weight.data.neg_()
        assert scheduled.scores()[:, 0].tolist() == [75, 25] * 4 + [75]


def test_a_hook_that_is_added_later_may_write_into_the_weights():
    def negate(module, inputs):
        module.weight.data.neg_()

    model = identity()
    schedule = EvalSchedule(EVERY_STEP, (0, 2), [4])
    with ScheduledEvaluator(evaluator_of(model), schedule, 0) as scheduled:
        scheduled.evaluate(0)
        model.register_forward_pre_hook(negate)
        for step in (1, 2):
            scheduled.evaluate(step)
            assert torch.equal(model.weight, torch.eye(2))
        assert scheduled.scores()[:, 0].tolist() == [75, 25, 25]
