"""A user's datasets and scenario, for `_target_`."""

import torch
from torch.utils.data import TensorDataset

X = torch.rand(20, 1, 3, 3, generator=torch.Generator().manual_seed(0))
Y = torch.arange(20) % 2


def as_datasets():
    return {"dark": [TensorDataset(X / 2, Y)] * 2, "light": TensorDataset(X, Y)}


def as_arrays():
    return {"dark": [(X / 2, Y)] * 2, "light": (X, Y)}


def first_rows(data, angles):
    data.train.pixels[:, :80] = 0
    return [data]
