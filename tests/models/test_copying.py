import pytest
import torch
from targets import altered

from stability_gap.models.copying import eval_copy


@pytest.mark.parametrize(
    "how",
    ["method", "closure", "whole_forward", "listed", "forward_hook", "pruned", "parametrised"],
)
def test_a_copy_computes_the_same_from_weights_of_its_own(how):
    model, inputs = altered((5,), 3, None, how), torch.rand(4, 5)
    expected = model(inputs).detach()
    copied = eval_copy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(copied(inputs), expected)


def test_a_copys_hooks_write_to_lists_of_their_own():
    model = altered((5,), 3, None, "keeps_activations")
    copied = eval_copy(model)
    copied(torch.rand(4, 5))
    assert (len(model.kept), len(copied.kept)) == (1, 2)


def test_a_hook_may_belong_to_something_that_cannot_be_copied(tmp_path):
    class Logger:
        def hook(self, module, inputs, out):
            self.file.write("called")

    model, logger = altered((5,), 3, None, "not"), Logger()
    model.register_forward_hook(logger.hook)
    with (tmp_path / "log").open("w") as logger.file:
        eval_copy(model)(torch.rand(4, 5))
    assert (tmp_path / "log").read_text() == "called"
