"""Random streams by purpose, so that no use of chance disturbs another."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The numbers are part of every stored result: add to them, never change them."""

    INITIALISATION = 0
    DATA_ORDER = 1
    TRAINING = 2  # What the model or the optimizer draws, such as dropout masks.
    EVALUATION = 3
    METHOD = 4  # What a method draws at a switch, such as the examples that it keeps.
    PROBE = 5
    SCENARIO = 6
    MITIGATION = 7
    BATCH = 8  # What a source draws for a training batch, such as its augmentation.
    BRANCH = 20  # The seed of a branch with a data order of its own.


def generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *place)))


def torch_seed(seed: int, stream: Stream) -> int:
    return int(generator(seed, stream).integers(2**63))
