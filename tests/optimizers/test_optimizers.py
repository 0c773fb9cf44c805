import copy
import math
from dataclasses import replace

import pytest
import torch
from helpers import config, small_run
from torch import nn

from stability_gap.config.schema import UpdateConfig, parse_settings, update_config
from stability_gap.evaluation.weights import EvaluatedWeights
from stability_gap.optimizers import sgd_with_plain_head
from stability_gap.optimizers.updater import Updater, rate

GRADIENTS = [1.0, -2.0, 0.5, 3.0, 1.5, 2.0, -1.0, 0.25, 4.0, 1.0, -0.5, 2.0, 1.0, 3.0]


def updater_of(model, *overrides):
    return Updater(model, update_config(parse_settings(config(*overrides))))


def scalar(*overrides):
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    nn.init.ones_(model.weight)
    return model.weight, updater_of(model, *overrides)


def push(weight, updater, loss, done=0, length=100):
    """The change that one update on `loss(weight)` makes."""

    def backward():
        value = loss(weight).sum()
        value.backward()
        return value

    before = weight.item()
    updater.update(backward, done, length)
    return weight.item() - before


def changes(*overrides):
    """The updates from the given gradients, with a switch after the sixth."""
    weight, updater = scalar(*overrides)
    found = []
    for i, gradient in enumerate(GRADIENTS):
        if i == 6:
            updater.switch(updater.config)
        found.append(push(weight, updater, lambda w, g=gradient: g * w))
    return found


def average(values, beta):
    weights = [beta**age for age in reversed(range(len(values)))]
    return sum(w * v for w, v in zip(weights, values, strict=True)) / sum(weights)


def squares(policy):
    """What the second moment averages. After its reset, the first is no less than the mean's."""
    found = [g * g for g in GRADIENTS]
    if policy == "reset_second":
        found[6] = max(found[6], average(GRADIENTS[:7], 0.9) ** 2)
    return found


STARTS = {"keep": (0, 0), "reset": (6, 6), "reset_first": (6, 0), "reset_second": (0, 6)}


@pytest.mark.parametrize("policy", STARTS)
@pytest.mark.parametrize("name", ["adam", "adamw", "radam"])
def test_each_moment_is_the_unbiased_average_since_its_reset(name, policy):
    found = changes(f"optimizer={name}", f"switch={policy}", "+optimizer.eps=0.1")
    first, second = STARTS[policy]
    for i in range(6, len(GRADIENTS)):
        m = average(GRADIENTS[first : i + 1], 0.9)
        v, t = average(squares(policy)[second : i + 1], 0.99), i + 1 - second
        expected = -0.001 * m / (math.sqrt(v) + 0.1)
        if name == "adamw":
            expected -= 0.001 * 0.01 * (1 + sum(found[:i]))
        if name == "radam":  # Liu et al., algorithm 2, with torch's place for eps.
            rho = 199 - 2 * t * 0.99**t / (1 - 0.99**t)
            trust = math.sqrt(max(rho - 4, 0) * abs(rho - 2) * 199 / (195 * 197 * rho))
            divisor = (math.sqrt(v) + 0.1 / math.sqrt(1 - 0.99**t)) / trust if rho > 5 else 1
            expected = -0.001 * m / divisor
        assert found[i] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("policy", ["reset_first", "reset_second"])
def test_nadam_after_a_reset(policy):
    found = changes("optimizer=nadam", f"switch={policy}")
    first, second = STARTS[policy]
    mu = [0.9 * (1 - 0.5 * 0.96 ** (0.004 * t)) for t in range(1, 20)]
    for i in range(6, len(GRADIENTS)):
        m = average(GRADIENTS[first : i + 1], 0.9) * (1 - 0.9 ** (i + 1 - first))
        v, product = (
            average(squares(policy)[second : i + 1], 0.99),
            math.prod(mu[first : i + 1]),
        )
        ahead = (1 - mu[i]) * GRADIENTS[i] / (1 - product) + mu[i + 1] * m / (
            1 - product * mu[i + 1]
        )
        assert found[i] == pytest.approx(-0.001 * ahead / math.sqrt(v), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("optimizer=rmsprop switch=reset_second", [0.001, -0.00025 / math.sqrt(0.9625 / 1.9)]),
        ("optimizer=rmsprop switch=reset", [0.001 / math.sqrt(0.1), -0.00025 / math.sqrt(0.09625)]),
        ("optimizer=sgd switch=reset_first", [0.1, 0.1 * (0.9 - 0.25)]),
        ("optimizer=adagrad switch=reset_second", [0.01, -0.0025 / math.sqrt(1.0625)]),
        ("optimizer=lion switch=reset_first", [0.0002, -0.0002]),
    ],
)
def test_other_resets_by_hand(settings, expected):
    """The gradients after the switch are -1 and 0.25."""
    assert changes(*settings.split())[6:8] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", ["adam", "nadam"])
def test_a_weight_with_momentum_but_no_gradient_is_not_flung_away(name):
    weight, updater = scalar(f"optimizer={name}")
    for _ in range(50):
        push(weight, updater, lambda w: w)
    updater.switch(replace(updater.config, switch="reset_second"))
    moves = [-push(weight, updater, lambda w: 0 * w) for _ in range(30)]
    assert name != "adam" or moves[0] == pytest.approx(0.001)
    assert 0 < min(moves) < max(moves) < 0.002


def test_schedules():
    def shares(**settings):
        return [rate(UpdateConfig(None, **settings), done, 6) for done in range(6)]

    assert shares(warmup=4) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert shares(warmup=2, decay="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert shares(warmup=3, decay="cosine")[3:] == pytest.approx([1, 0.75, 0.25])


def test_the_warm_up_starts_anew_with_each_task_and_clipping_bounds_the_update():
    plain = "optimizer.momentum=0", "probe=update", "scenario.angles=[0,90]"
    warm = small_run(*plain, "schedule.warmup=2").readings["update"]
    assert list(warm["effective step size"].values()) == pytest.approx(
        [0.05, 0.1, 0.1, 0.1] * 2, rel=1e-3
    )
    clipped = small_run(*plain, "clip=0.01").readings["update"]
    assert list(clipped["all layers"].values()) == pytest.approx([0.001] * 8, rel=1e-2)


def test_sam_descends_along_the_gradient_at_the_raised_point():
    weight, updater = scalar("optimizer=sam", "optimizer.rho=0.5")
    assert push(weight, updater, lambda w: w**2) == pytest.approx(-0.1 * 2 * 1.5)


def test_lbfgs_finds_the_minimum_and_a_plain_closure_costs_one_pass():
    lbfgs = "optimizer=adagrad", "optimizer._target_=torch.optim.LBFGS", "optimizer.lr=1"
    assert push(*scalar(*lbfgs), lambda w: (w - 4) ** 2) == pytest.approx(3)
    passes = []
    weight, updater = scalar("optimizer._target_=targets.Closed")
    assert push(weight, updater, lambda w: passes.append(1) or w**2) == pytest.approx(-0.2)
    assert len(passes) == 1


def test_a_second_pass_repeats_the_dropout_and_leaves_batch_norm_alone():
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    inputs, states = torch.randn(16, 3), []
    for settings in (["optimizer=sgd"], ["optimizer=sam", "optimizer.rho=1e-6"]):
        model = copy.deepcopy(start)

        def backward(model=model):
            (loss := model(inputs).square().mean()).backward()
            return loss

        torch.manual_seed(1)
        updater_of(model, *settings).update(backward, 0, 1)
        states.append(model.state_dict())
    torch.testing.assert_close(*states)


@pytest.mark.parametrize(
    ("settings", "decay", "in_training", "evaluated"),
    [
        # Steps of 0.1 take z to 0.9, 0.8 and 0.7. Their mean x is 0.8, and y = 0.1 z + 0.9 x.
        (["optimizer=schedulefree"], None, 0.79, 0.8),
        (["optimizer.momentum=0"], 0.5, 0.7, (0.9 / 4 + 0.8 / 2 + 0.7) / 1.75),
    ],
)
def test_the_evaluated_weights(settings, decay, in_training, evaluated):
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    nn.init.ones_(model.weight)
    updater = updater_of(model, *settings, "optimizer.lr=0.1")
    view = EvaluatedWeights(model, decay)
    for step in (1, 2, 3):
        push(model.weight, updater, lambda w: w)
        view.follow(updater, step, torch.ones(1, 1))
    assert (model.weight.item(), view.state_dict()["weight"].item()) == pytest.approx(
        (in_training, evaluated)
    )


def test_an_average_changes_the_curves_but_not_the_training():
    plain, averaged = (small_run(f"eval.average={d}") for d in ("null", 0.9))
    assert plain.record["weights_sha256"] == averaged.record["weights_sha256"]
    assert (plain.curves.values[-1] != averaged.curves.values[-1]).any()


def test_sgd_with_a_plain_head_keeps_momentum_only_in_the_backbone():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    optimizer = sgd_with_plain_head(model.parameters(), lr=1, momentum=0.5)
    for parameter in model.parameters():
        parameter.data.zero_()
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.step()
    assert [parameter.item() for parameter in model.parameters()] == [-2.5, -2.5, -2, -2]
