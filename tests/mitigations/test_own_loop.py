import copy
import io
import re

import pytest
import torch
from helpers import ROOT
from remedies import Unbatched, normed
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from stability_gap import InputError
from stability_gap.mitigations import (
    ERACE,
    LPR,
    NGM,
    AdaptiveCurriculum,
    Balanced,
    Curriculum,
    Mitigator,
    NearestClassMean,
    NeuronalDecay,
    Projection,
)

INPUTS = torch.rand(20, 81, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(20) % 10


def losses(model):
    """The old and the new loss, from one pass."""
    torch.manual_seed(0)
    each = cross_entropy(model(INPUTS), LABELS, reduction="none")
    return [each[:12].mean(), each[12:].mean()]


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_it_leaves_the_gradient_of_the_weighted_losses_and_nothing_else():
    model = normed((81,), 10, [])
    twin, mitigator = copy.deepcopy(model), Mitigator(model, [Curriculum(4), LPR(1e-12, every=1)])
    mitigator.switch(INPUTS)
    for step in range(6):
        model.zero_grad()
        mitigator.backward(losses(model), [0.7, 0.3])
        twin.zero_grad()
        old, new = losses(twin)
        (0.7 * old + min(step / 4, 1) * 0.3 * new).backward()
        assert_close(gradients(model), gradients(twin))
    assert_close(model.state_dict(), twin.state_dict())


def test_its_state_goes_through_a_file():
    model, file = normed((81,), 10, []), io.BytesIO()
    first, second = (
        Mitigator(model, [AdaptiveCurriculum(), LPR(samples=5, every=2)]) for _ in "ab"
    )
    first.switch(INPUTS)
    first.backward(losses(model))
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for _ in range(2):
        both, found = [losses(model) for _ in "ab"], []
        for mitigator, own in zip((first, second), both, strict=True):
            model.zero_grad()
            mitigator.backward(own)
            found.append(gradients(model))
        assert_close(*found, rtol=0, atol=0)
    with pytest.raises(InputError, match="state of"):
        Mitigator(model, [Curriculum(), Balanced()]).load_state_dict(first.state_dict())


def test_a_state_of_format_1_goes_on():
    """The sample was saved after one update on these losses, with the old input (1, 0).

    So r is 0.5 · 1/2, and becomes 0.375. LPR halves the first weight's gradient.
    """
    model = torch.nn.Linear(2, 1, bias=False)
    mitigator = Mitigator(model, [AdaptiveCurriculum(momentum=0.5), LPR(strength=1)])
    sample = ROOT / "tests" / "samples" / "mitigator_state_1.pt"
    mitigator.load_state_dict(torch.load(sample, weights_only=True))
    mitigator.backward([model.weight[0, 0], 2 * model.weight[0, 1]], [1, 1])
    assert_close(model.weight.grad, torch.tensor([[0.5, 0.375 * 2]]))


@pytest.mark.parametrize(
    "kind", [NGM, ERACE, NeuronalDecay, NearestClassMean, Unbatched, Projection]
)
def test_what_it_cannot_do_is_refused(kind):
    with pytest.raises(InputError, match=r"gradients alone|reweight=False"):
        Mitigator(normed((81,), 10, []), [kind()])


def test_a_slip_in_the_loop_is_named():
    model = normed((81,), 10, [])
    mitigator, (old, new) = Mitigator(model, [LPR()]), losses(model)
    with pytest.raises(InputError, match="has not been called"):
        mitigator.backward([old, new])
    mitigator.switch()
    for given, cause in [
        ([old + new], "must be a list"),
        ([[old + new]], "apart"),
        ([[old, new], [1]], "1 weights for 2 losses"),
        ([[old, new]], r"switch\(old_inputs\)"),
    ]:
        with pytest.raises(InputError, match=cause):
            mitigator.backward(*given)
    for inputs in ([INPUTS], {}, {"a": INPUTS, "b": LABELS[:3]}, {"a": [1, 2]}):
        with pytest.raises(InputError, match="a row per example"):
            mitigator.switch(inputs)


def test_the_manuals_loop_keeps_the_old_task_and_learns_the_new_one():
    page = (ROOT / "docs" / "mitigations.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    torch.manual_seed(0)
    model, old, new = torch.nn.Linear(81, 10), (INPUTS[:5], LABELS[:5]), (INPUTS[5:9], LABELS[5:9])
    given = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5)}
    given |= {"old_inputs": old[0], "batches": [(old, new)] * 80, "cross_entropy": cross_entropy}
    exec(code, given)
    assert model(INPUTS[:9]).argmax(1).tolist() == list(range(9))
