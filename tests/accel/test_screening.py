"""The screen runs few images, and still finds each one whose class has changed."""

import numpy as np
import pytest
import tiny_models
import torch
from helpers import config, trained

from stability_gap.accel.screening import MAX_AGE, SENTINELS, Screen
from stability_gap.training.run import Job

IMAGES = 1000
LEADS = torch.arange(IMAGES) / 100 + 0.005  # Of class 0 over class 1. Class 2 is far behind.
LOGITS = torch.stack([LEADS, torch.zeros(IMAGES), torch.full((IMAGES,), -100.0)], 1)


def evaluate(screen, logits, error=0.0):
    """Return the classes that the screen gives, and the rows that it has run."""
    asked = []

    def compute(rows):
        asked.extend(rows.tolist())
        return logits[rows], error

    return screen.logits(compute).argmax(1), set(asked)


def started(allowed=None, error=0.0):
    screen = Screen(np.arange(IMAGES), allowed)
    assert len(evaluate(screen, LOGITS, error)[1]) == IMAGES
    return screen


def sentinels():
    return evaluate(started(), LOGITS)[1]


def test_an_unchanged_model_runs_only_the_sentinels_until_the_others_are_old():
    screen = started()
    counts = [len(evaluate(screen, LOGITS)[1]) for _ in range(MAX_AGE + 1)]
    assert counts == [SENTINELS] * MAX_AGE + [IMAGES]


def test_a_shift_of_all_images_runs_those_that_it_flips():
    moved = LOGITS + torch.tensor([0, 2.0, 0])
    classes, asked = evaluate(started(), moved)
    assert classes.tolist() == [1] * 200 + [0] * 800
    assert asked == sentinels() | set(range(200))


def test_the_safe_margin_is_one_and_a_half_times_the_largest_change_of_a_sentinel():
    moved = LOGITS.clone()
    moved[0, 1] += 2  # The mean change is 0.01, and this sentinel is 1.99 beyond it.
    assert evaluate(started(), moved)[1] == sentinels() | set(range(300))


def test_small_changes_add_up():
    screen = started()
    for step in range(1, 11):
        moved = LOGITS + torch.tensor([0, 0.1 * step, 0])
        assert torch.equal(evaluate(screen, moved)[0], moved.argmax(1))


def test_a_margin_within_the_error_of_rough_logits_is_not_safe():
    assert evaluate(started(error=0.5), LOGITS)[1] == sentinels() | set(range(50))


def test_a_class_that_is_not_allowed_may_change_freely():
    moved = LOGITS + torch.tensor([0, 0, 1.0]) * torch.arange(IMAGES)[:, None]
    assert evaluate(started(torch.tensor([True, True, False])), moved)[1] == sentinels()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_runs_every_image(value):
    broken = LOGITS.clone()
    broken[0, 0] = value
    screen = started()
    assert len(evaluate(screen, broken)[1]) == len(evaluate(screen, LOGITS)[1]) == IMAGES


@pytest.mark.parametrize("model", ["cnn", "vit"])
def test_a_screened_run_has_the_curves_of_plain_pytorch(tmp_path, monkeypatch, model):
    given = ["model=cnn", "model.channels=[4]", "model.hidden=[16]", "optimizer=adam"]
    if model == "vit":
        given = ["model=timm", f"model.id={tiny_models.timm_vit(tmp_path)}", "optimizer.lr=0.001"]
    given += ["scenario=split_task", "scenario.steps_per_task=12", "scenario.batch_size=16"]
    given += ["eval.samples=450", "eval.new_every=12", "branch.task=2", "branch.steps=8"]
    renewed = []
    renew = Screen._renew

    def counting(screen, images, logits, error):
        renewed.append(len(logits))
        renew(screen, images, logits, error)

    monkeypatch.setattr(Screen, "_renew", counting)
    ours, plain = (
        trained(Job(config(*given, "threads=1", f"eval.engine={engine}")).prepare()).curves
        for engine in ("auto", "reference")
    )
    np.testing.assert_array_equal(ours.values, plain.values)
    assert 0 < sum(renewed) < 0.9 * 450 * np.isfinite(ours.values).sum()


@pytest.mark.parametrize(
    ("overrides", "engine"),
    [
        ("eval.samples=400", "screened"),
        ("eval.samples=399", "reference"),
        ("eval.samples=400 eval.resample=true", "reference"),
        ("eval.samples=400 accelerate=false", "reference"),
    ],
)
def test_only_many_fixed_images_are_screened(tmp_path, overrides, engine):
    model = "model=timm", f"model.id={tiny_models.timm_vit(tmp_path)}"
    assert Job(config(*model, *overrides.split())).prepare().engine.name == engine
