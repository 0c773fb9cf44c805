"""Whole runs against the papers' formulas, in a float64 loop that shares only the batches."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import small, trained
from remedies import Tape
from scipy.optimize import lsq_linear
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils import parameters_to_vector

from stability_gap.training.state import TrainState

WIDTH, LR, STEPS = 20, 0.3, 3
BASE = (
    *("scenario=split_class", f"scenario.steps_per_task={STEPS}", "scenario.growing=false"),
    *(f"model.hidden=[{WIDTH}]", f"optimizer.lr={LR}", "optimizer.momentum=0", "eval.samples=all"),
    "accelerate=false",
)
JOINT, REPLAY = ("method=joint",), ("method=replay", "method.alpha=0.3", "method.buffer=20")


@cache
def taped(overrides):
    """The initial weights, tasks and batches of the plain run."""
    run = small(*BASE, *overrides, "+hooks.tape._target_=remedies.Tape").prepare()
    start = parameters_to_vector(run.model.parameters()).detach().double()
    Tape.updates.clear()
    trained(run)
    return start, run.tasks, list(Tape.updates)


def layers(vector):
    w1, b1, w2, b2 = vector.split([WIDTH * 81, WIDTH, 10 * WIDTH, 10])
    return (w1.view(WIDTH, 81), b1), (w2.view(10, WIDTH), b2)


def forward(weights, inputs, gain=1):
    (w1, b1), (w2, b2) = layers(weights)
    hidden = (gain * inputs.flatten(1).double() @ w1.T + b1).relu()
    return hidden, gain * hidden @ w2.T + b2


class Update:
    def __init__(self, weights, task, step, batch, tasks, kept):
        self.weights, self.task, self.step = weights.requires_grad_(), task, step
        self.batch, self.tasks, self.kept = batch, tasks, kept
        self.owner = batch.labels // 2 + 1
        self.is_new, size = self.owner == task, len(batch.labels)
        self.shares = torch.full((size,), 1 / size) if batch.weights is None else batch.weights
        self.hidden, self.logits = forward(weights, batch.inputs)
        self.old, self.new = (self.of(self.shares * part) for part in (~self.is_new, self.is_new))

    def of(self, shares, logits=None, penalty=0):
        logits = self.logits if logits is None else logits
        loss = cross_entropy(logits, self.batch.labels, reduction="none") @ shares.double()
        return torch.autograd.grad(loss + penalty, self.weights, retain_graph=True)[0]

    def mean(self, chosen):
        return self.of(chosen / chosen.sum())


def plain(u):
    return u.old + u.new


def curriculum(u):
    return u.old + (min(u.step / 2, 1) if u.task > 1 else 1) * u.new


def adaptive(u):
    if u.task == 1:
        return u.new
    u.kept.r = (u.kept.r if u.step else 0) * 0.95
    u.kept.r += 0.05 * u.old.norm() / u.new.norm()
    return u.old + min(u.kept.r, 1) * u.new


def balanced(u):
    both = normalize(u.old, dim=0) + normalize(u.new, dim=0)
    return both / both.norm() if u.task > 1 else u.new


@torch.no_grad()
def lpr(u, gradient=None):
    gradient = plain(u) if gradient is None else gradient
    if u.task == 1:
        return gradient
    if u.step % 2 == 0:
        old = torch.cat([task.train.pixels for task in u.tasks[: u.task - 1]]).double() / 255
        u.kept.z = [torch.cat([z, z[:, :1] ** 0], 1) for z in (old, forward(u.weights, old)[0])]
    parts = []
    for (weight, bias), z in zip(layers(gradient), u.kept.z, strict=True):
        matrix = torch.eye(z.shape[1]) + 3 * z.T @ z / len(z)
        solved = torch.linalg.solve(matrix, torch.cat([weight, bias[:, None]], 1), left=False)
        parts += [solved[:, :-1].flatten(), solved[:, -1]]
    return torch.cat(parts)


def projected(u, references, margin, ridge):
    if u.task == 1:
        return u.new
    gradient = u.mean(u.is_new) / u.task + (1 - 1 / u.task) * u.mean(~u.is_new)
    rows = torch.stack([u.mean(chosen) for chosen in references if chosen.any()])
    if (rows @ gradient >= 0).all():
        return gradient
    u.kept.conflicts += 1
    system = np.vstack([rows.T, ridge**0.5 * np.eye(len(rows))])
    wanted = np.concatenate([-gradient, np.zeros(len(rows))])
    shares = lsq_linear(system, wanted, (margin, np.inf), "bvls").x
    return gradient + torch.from_numpy(shares) @ rows


def agem(u):
    return projected(u, [~u.is_new], 0, 0)


def gem(u):
    return projected(u, [u.owner == task for task in range(1, u.task)], 0.5, 1e-3)


def decay(u):
    return u.of(u.shares, penalty=1e-3 * u.hidden.square().sum())


def ngm(u):
    u.kept.gain = 0.9 * u.kept.gain + 0.1 + 0.1 * u.kept.entropy
    logits = u.batch.allowed(forward(u.weights, u.batch.inputs, u.kept.gain)[1])
    u.kept.entropy = torch.distributions.Categorical(logits=logits.detach()).entropy().mean()
    return u.of(u.shares, logits)


def ace(u):
    hidden = u.is_new[:, None] & ~torch.isin(torch.arange(10), u.batch.labels[u.is_new])
    if u.task == 1:
        return u.new
    in_reservoir = u.step / ((u.task - 1) * STEPS + u.step)
    replayed = (1 - in_reservoir) * u.mean(~u.is_new) + in_reservoir * u.mean(u.is_new)
    incoming = u.of(u.shares * u.is_new, u.logits - 1e9 * hidden)
    return incoming + u.shares[~u.is_new].sum() * replayed


def loop(overrides, rule):
    """The weights and the gain at each step, and the number of projections."""
    weights, tasks, updates = taped(overrides)
    kept, path = SimpleNamespace(gain=1, entropy=0, conflicts=0), [(weights, 1)]
    for step, (task, batch) in enumerate(updates):
        update = Update(weights.clone(), task, step % STEPS, batch, tasks, kept)
        weights = weights - LR * rule(update).detach()
        path.append((weights, kept.gain))
    return path, kept.conflicts


CURRICULUM = "mitigation.curriculum.steps=2"
LPR = "mitigation.lpr.strength=3 mitigation.lpr.every=2"
NGM = "mitigation=ngm mitigation.ngm.rate=0.1"


@pytest.mark.parametrize(
    ("base", "chosen", "rule"),
    [
        (REPLAY, f"mitigation=curriculum {CURRICULUM}", curriculum),
        (("scenario.batch_size=1", "seed=1"), f"mitigation=curriculum {CURRICULUM}", curriculum),
        (REPLAY, "mitigation=adaptive_curriculum", adaptive),
        (REPLAY, "mitigation=balanced", balanced),
        (JOINT, f"mitigation=lpr {LPR}", lpr),
        (JOINT, f"mitigation=[lpr,curriculum] {LPR} {CURRICULUM}", lambda u: lpr(u, curriculum(u))),
        (REPLAY, "mitigation=projection", agem),
        (REPLAY, "mitigation=projection mitigation.projection.rule=gem", gem),
        (REPLAY, "mitigation=neuronal_decay mitigation.neuronal_decay.strength=1e-3", decay),
        (JOINT, NGM, ngm),
        (("scenario.incremental=task",), NGM, ngm),
        (REPLAY, "mitigation=er_ace", ace),
        (JOINT, "mitigation=er_ace", ace),
    ],
)
def test_a_run_follows_its_formula(base, chosen, rule):
    run = small(*BASE, *base, *chosen.split()).prepare()
    TrainState(run).train()
    found = parameters_to_vector(run.model.parameters()).detach().double()
    path, conflicts = loop(base, rule)
    assert (found - path[-1][0]).abs().max() < 1e-5
    assert (found - loop(base, plain)[0][-1][0]).abs().max() > 1e-3
    assert conflicts or rule not in (agem, gem)


def test_ngms_curves_have_the_gain_of_each_update():
    curves = trained(small(*BASE, *NGM.split()).prepare()).curves
    test = taped(JOINT)[1][0].test
    for found, (weights, gain) in zip(curves.values[:, 0], loop(JOINT, ngm)[0], strict=True):
        right = forward(weights, test.pixels / 255, gain)[1].argmax(1) == test.labels
        assert found == pytest.approx(100 * right.double().mean().item())
