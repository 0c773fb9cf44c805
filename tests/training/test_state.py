"""Forks, sources other than images, and what a resume fetches."""

import numpy as np
import pytest
import targets
import torch
from helpers import killed_at, small, trained
from torch.nn.utils import parameters_to_vector

import stability_gap.models
from stability_gap.training.contract import CannotResume
from stability_gap.training.state import TrainState

BASE = ("optimizer=adam", "model.hidden=[16]", "scenario.angles=[0,50,100]")
PAIRS = (*BASE, "scenario._target_=targets.pairs", "model._target_=targets.Comparer")


def weights(state):
    return parameters_to_vector(state.experiment.model.parameters()).detach()


@pytest.mark.parametrize(
    ("step", "overrides"),
    [
        (0, ["optimizer=schedulefree", "method._target_=targets.Shuffling"]),
        (4, ["method=ewc", "method.samples=4", "eval.average=0.5"]),
        (6, ["method=replay", "mitigation=adaptive_curriculum", "probe=update"]),
        (6, ["model._target_=targets.stochastic", "data.size=28"]),
        (6, ["model._target_=targets.altered", "model.how=closure"]),
        (6, ["method._target_=targets.Reservoir"]),
        (6, ["method._target_=targets.Decaying"]),
    ],
)
def test_a_fork_and_its_parent_both_train_as_the_unbroken_run(step, overrides):
    unbroken, parent = (TrainState(small(*BASE, *overrides).prepare()) for _ in range(2))
    unbroken.train()
    parent.train(step)
    fork = parent.fork()
    for until in (9, 12):  # In turns, so that anything shared would show.
        fork.train(until)
        parent.train(until)
    for state in (fork, parent):
        assert torch.equal(weights(state), weights(unbroken))
        assert torch.equal(state.losses, unbroken.losses)
        np.testing.assert_array_equal(state.scores, unbroken.scores)
        assert state.probes.readings == unbroken.probes.readings


def test_a_fork_makes_neither_the_data_nor_the_model_again(monkeypatch):
    state = TrainState(small(*BASE).prepare())
    state.train(4)
    settings = small(*BASE, "branch.task=2", "branch.freeze=[backbone]").settings
    monkeypatch.setattr(targets, "blobs", None)
    monkeypatch.setattr(stability_gap.models, "mlp", None)
    fork = state.fork(settings)
    fork.train()
    first_layers = [run.experiment.model[1].weight for run in (state, fork)]
    assert torch.equal(*first_layers)
    assert [weight.requires_grad for weight in first_layers] == [True, False]


def test_a_fork_that_would_differ_is_refused():
    state = TrainState(small(*BASE, "model._target_=targets.with_own_generator").prepare())
    state.train(2)
    with pytest.raises(CannotResume, match="neither plain nor in a state_dict"):
        state.fork()


def test_a_source_with_dict_inputs_trains_under_a_mitigation():
    given = "optimizer.lr=0.1", "scenario.steps_per_task=[40,5,5]", "mitigation=curriculum"
    run = small(*PAIRS, *given, "method=replay").prepare()
    result = trained(run)
    values = run.tasks[0].test.values
    right = result.model.linear(values).argmax(1) == (values[:, 0] > values[:, 1])
    assert result.curves.values[-1, 0] == right.sum().item() / 2 > 95


@pytest.mark.parametrize(
    "method", ["method=joint", "method=replay", "method=agem", "method._target_=targets.RandomRows"]
)
def test_a_resume_fetches_only_the_batches_to_come_and_augments_them_alike(tmp_path, method):
    noises = targets.Pairs.noises
    job = small(*PAIRS, method, f"output_dir={tmp_path}", "checkpoint_every=7")
    unbroken = TrainState(job.prepare())
    unbroken.train(7)
    noises.clear()
    unbroken.train()
    expected = noises.copy()
    killed_at(job, 8)
    noises.clear()
    assert job.run(job.prepare()).record["resumed_at"] == 7
    assert noises == expected
    assert len(set(noises)) == len(noises) >= 5
