"""A model's head is the linear layer that it calls last, wherever it defines that layer."""

import numpy as np
import pytest
import torch
from helpers import small_run
from torch import nn

from stability_gap.mitigations import init_from_class_means


class Network(nn.Module):
    def __init__(self, shape, classes, hidden, head_first):
        super().__init__()
        self.input_shape = int(np.prod(shape))  # A name that the trainer must leave to its users.
        layers = {
            "body": nn.Sequential(nn.Flatten(), nn.Linear(self.input_shape, 8), nn.BatchNorm1d(8)),
            "head": nn.Linear(8, classes),
        }
        for name in sorted(layers, reverse=head_first):
            self.add_module(name, layers[name])

    def forward(self, inputs):
        return self.head(self.body(inputs).relu())


@pytest.mark.parametrize("keys", [("mitigation=ncm",), ("freeze=[backbone]", "mitigation=ngm")])
def test_the_order_of_definition_changes_no_run(keys):
    given = "model._target_=tests.models.test_head.Network", "scenario.angles=[0,90]", *keys
    first, last = (small_run(*given, f"+model.head_first={flag}") for flag in (True, False))
    np.testing.assert_array_equal(first.curves.values, last.curves.values)


def test_class_means_reach_the_head_in_your_own_loop():
    torch.manual_seed(0)
    model = Network((3,), 2, None, head_first=True).eval()
    inputs = torch.randn(1, 3)
    init_from_class_means(model, [(inputs, torch.tensor([1]))])
    features = model.body(inputs).relu()[0]
    torch.testing.assert_close(model.head.weight[1], features / features.norm())
