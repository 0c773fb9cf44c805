import pytest
import torch
from torch import nn

from stability_gap.utils.isolation import eval_mode, evaluating, isolated


class Spy(nn.GRU):
    def forward(self, inputs):
        return torch.backends.cudnn.enabled


@pytest.mark.parametrize("mode", [evaluating, eval_mode])
def test_an_rnn_in_eval_mode_avoids_cudnn_only_for_a_gradient(mode):
    model = Spy(1, 1)
    with isolated(model), mode(model):
        with torch.enable_grad():
            assert not model(None)
        with torch.no_grad():
            assert model(None)
    assert model(None) and "forward" not in vars(model)
