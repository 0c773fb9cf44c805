"""A Mitigator under accumulation, a gradient scaler and models of all kinds, beside plain loops."""

import copy
import gc
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from stability_gap import InputError, RunWarning
from stability_gap.mitigations import (
    LPR,
    AdaptiveCurriculum,
    Balanced,
    Curriculum,
    Mitigator,
    Projection,
)

INPUTS = torch.randn(3, 8, 5, generator=torch.Generator().manual_seed(0))  # Two old tasks, one new.
LABELS = torch.arange(24).view(3, 8) % 3
WEIGHTS = [0.1, 0.1, 0.8]
STACKS = {
    "curriculum": lambda: [Curriculum(3)],
    "adaptive": lambda: [AdaptiveCurriculum(momentum=0.5)],
    "balanced": lambda: [Balanced()],
    "lpr": lambda: [LPR(every=2), Curriculum(2)],
    "gem": lambda: [Projection("gem", reweight=False)],
}


@pytest.fixture(autouse=True, scope="module")
def no_optimizer_hook_is_left():
    yield
    gc.collect()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))


def losses(model, rows=slice(None)):
    return [cross_entropy(model(x[rows]), y[rows]) for x, y in zip(INPUTS, LABELS, strict=True)]


def after_a_switch(mitigations, model=None):
    model = model or network()
    mitigator = Mitigator(model, mitigations)
    mitigator.switch(INPUTS[0])
    return model, mitigator, torch.optim.SGD(model.parameters(), 0.5)


def whole_batches(stack, updates=5):
    model, mitigator, optimizer = after_a_switch(STACKS[stack]())
    for _ in range(updates):
        mitigator.backward(losses(model), WEIGHTS)
        optimizer.step()
    return model.state_dict()


def by_hand(model):
    for parameter in model.parameters():
        parameter.data -= 0.5 * parameter.grad


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("kind", ["plain", "fused warm-up", "by hand"])
@pytest.mark.parametrize("parts", [1, 4])
def test_accumulation_gives_the_weights_of_a_plain_loop(parts, kind, clears):
    def stepper(model):
        if kind == "by hand":
            return lambda: by_hand(model)
        if kind == "plain":
            return torch.optim.SGD(model.parameters(), 0.5).step
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 1))
        return lambda: (optimizer.step(), schedule.step())

    (model, mitigator, _), twin = after_a_switch([Curriculum(3)]), network()
    step, twin_step = stepper(model), stepper(twin)
    for update in range(5):
        for part in range(parts):
            found = losses(model, slice(part, None, parts))
            mitigator.backward([loss / parts for loss in found], WEIGHTS)
        step()
        if clears:
            model.zero_grad()
        first, second, new = losses(twin)
        (0.1 * first + 0.1 * second + min(update / 3, 1) * 0.8 * new).backward()
        twin_step()
        twin.zero_grad()
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_micro_batches_and_a_scaler_change_no_mitigation(stack, scaled):
    model, mitigator, optimizer = after_a_switch(STACKS[stack]())
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=scaled)
    for _ in range(5):
        for part in range(4):
            found = losses(model, slice(part, None, 4))
            mitigator.backward(scaler.scale(found), [weight / 4 for weight in WEIGHTS])
        scaler.step(optimizer)
        scaler.update()
    assert_close(model.state_dict(), whole_batches(stack))


def test_a_balanced_step_has_the_length_of_the_learning_rate_under_any_scale():
    model, mitigator, optimizer = after_a_switch([Balanced()])
    scaler = torch.amp.GradScaler("cpu", init_scale=3.0, backoff_factor=0.1)
    for factor, length in [(1, 0.5), (math.inf, 0), (1, 0.5)]:  # The scale falls to 0.3.
        before = nn.utils.parameters_to_vector(model.parameters())
        mitigator.backward([0.5 * scaler.scale(factor * loss) for loss in losses(model)])
        scaler.step(optimizer)
        scaler.update()
        after = nn.utils.parameters_to_vector(model.parameters())
        assert (after - before).norm().item() == pytest.approx(length, abs=1e-5)


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_an_update_that_the_scaler_skips_leaves_no_trace(stack, clears):
    model, mitigator, optimizer = after_a_switch(STACKS[stack]())
    scaler = torch.amp.GradScaler("cpu")
    for update in range(6):
        for part in range(4):
            factor = (math.inf if (update, part) == (1, 1) else 1) / 4
            found = losses(model, slice(part, None, 4))
            mitigator.backward(scaler.scale(found), [factor * weight for weight in WEIGHTS])
        scaler.step(optimizer)
        scaler.update()
        if clears:
            optimizer.zero_grad()
    assert_close(model.state_dict(), whole_batches(stack))


def test_a_loop_that_skips_a_broken_gradient_itself_goes_on():
    model, mitigator, optimizer = after_a_switch(STACKS["adaptive"]())
    mitigator.backward([math.nan * loss for loss in losses(model)], WEIGHTS)
    with pytest.warns(RunWarning, match="not finite"):
        mitigator.backward(losses(model), WEIGHTS)
    optimizer.step()
    assert_close(model.state_dict(), whole_batches("adaptive", updates=1))


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (lambda model, _: losses(model)[0].backward(), "Pass every loss"),
        (lambda model, _: model[0].requires_grad_(False), "trained parameters have changed"),
        (lambda _, mitigator: mitigator.switch(), "no update has used"),
    ],
)
def test_a_micro_batch_that_cannot_be_added_is_refused(between, cause):
    model, mitigator, _ = after_a_switch([Balanced()])
    mitigator.backward(losses(model))
    between(model, mitigator)
    with pytest.raises(InputError, match=cause):
        mitigator.backward(losses(model))


def test_gem_refuses_micro_batches_whose_losses_are_no_means():
    model, mitigator, _ = after_a_switch(STACKS["gem"]())
    mitigator.backward([loss / 2 for loss in losses(model)])
    with pytest.raises(InputError, match="divide the weights"):
        mitigator.backward([loss / 2 for loss in losses(model)])


def test_a_head_that_no_loss_uses_is_left_alone_as_in_a_plain_loop():
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(5, 3) for _ in range(3))
    twin, mitigator = copy.deepcopy(model), Mitigator(model, [Curriculum(2)])
    optimizers = [torch.optim.AdamW(m.parameters(), 0.1, weight_decay=0.5) for m in (model, twin)]
    mitigator.switch()
    for update in range(4):
        ours, (old, new) = (
            [cross_entropy(heads[task](INPUTS[task]), LABELS[task]) for task in range(2)]
            for heads in (model, twin)
        )
        mitigator.backward(ours)
        twin.zero_grad()
        (old + min(update / 2, 1) * new).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert model[2].weight.grad is None
    assert_close(model.state_dict(), twin.state_dict())


def damped(gradient, inputs, bias):
    """LPR's definition at a strength of 1, for a gradient [outputs, inputs] and the bias's."""
    if bias is not None:
        inputs = torch.cat([inputs, torch.ones(len(inputs), 1)], 1)
        gradient = torch.cat([gradient, bias[:, None]], 1)
    matrix = torch.eye(inputs.shape[1]) + inputs.T @ inputs / len(inputs)
    return torch.linalg.solve(matrix, gradient.T).T


def test_lpr_serves_gpt2_on_a_tokenizers_padded_batch():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 6, "vocab_size": 11}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    ids, mask = torch.randint(11, (4, 6)), torch.arange(6) < torch.tensor([[6], [3], [4], [2]])
    old = transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask.long()})
    layers = [m for m in model.modules() if isinstance(m, transformers.Conv1D)]
    seen = {}
    hooks = [m.register_forward_pre_hook(lambda m, x: seen.update({m: x[0][mask]})) for m in layers]
    model(**old, labels=ids).loss.backward()
    wanted = [damped(m.weight.grad.T, seen[m].detach(), m.bias.grad) for m in layers]
    for hook in hooks:
        hook.remove()

    mitigator = Mitigator(model, [LPR()])
    mitigator.switch(old)
    loss = model(**old, labels=ids).loss
    mitigator.backward([loss, loss], [0.5, 0.5])
    assert len(layers) == 4
    assert_close([torch.cat([m.weight.grad.T, m.bias.grad[:, None]], 1) for m in layers], wanted)


@pytest.mark.parametrize("takes", ["names", "the dict"])
def test_lpr_passes_a_dict_as_the_model_takes_it(takes):
    class ByName(nn.Sequential):
        def forward(self, x, shift):
            return self[0](x + shift)

    class Whole(nn.Sequential):
        def forward(self, batch):
            return self[0](batch["x"] + batch["shift"])

    layer = nn.Linear(5, 3, bias=False)
    mitigator = Mitigator((ByName if takes == "names" else Whole)(layer), [LPR()])
    mitigator.switch({"x": INPUTS[0], "shift": INPUTS[1], "labels": LABELS[0]})
    mitigator.backward([layer.weight.sum(), layer.weight.sum()])
    assert_close(layer.weight.grad, damped(torch.full((3, 5), 2.0), INPUTS[0] + INPUTS[1], None))


@pytest.mark.parametrize("frozen", [["0.weight", "0.bias"], ["2.bias"], ["2.weight"]])
def test_lpr_follows_parameters_that_are_frozen_and_unfrozen_within_a_task(frozen):
    model, mitigator, optimizer = after_a_switch([LPR(every=100)])
    for is_trained in (True, False, True):
        for name in frozen:
            model.get_parameter(name).requires_grad_(is_trained)
        optimizer.zero_grad()
        twin = copy.deepcopy(model)
        sum(losses(twin)).backward()
        mitigator.backward(losses(model))
        for index in (0, 2):
            ours, plain = model[index], twin[index]
            if plain.weight.requires_grad:
                wanted = damped(plain.weight.grad, twin[:index](INPUTS[0]), plain.bias.grad)
                assert_close(ours.weight.grad, wanted[:, : plain.in_features])
        optimizer.step()


def test_lpr_refuses_a_layer_whose_matrix_would_fill_the_memory():
    model = nn.Linear(10**6, 1)
    mitigator = Mitigator(nn.Sequential(model), [LPR()])
    mitigator.switch(torch.ones(1, 10**6))
    with pytest.raises(InputError, match="has 1,000,001 inputs"):
        mitigator.backward([model.bias.sum(), model.bias.sum()])
