import pytest
import torch
from targets import altered

from stability_gap.models.copying import eval_copy


@pytest.mark.parametrize(
    "how", ["method", "closure", "whole_forward", "forward_hook", "pruned", "parametrised"]
)
def test_a_copy_computes_the_same_from_weights_of_its_own(how):
    model, inputs = altered((5,), 3, None, how), torch.rand(4, 5)
    expected = model(inputs).detach()
    copied = eval_copy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(copied(inputs), expected)
