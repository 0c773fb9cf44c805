"""Classify by the nearest class mean, which shows whether the head or the features dip.

Łapacz, Marczak, Szatkowski and Trzciński, Exploring the Stability Gap in Continual Learning: The
Role of the Classification Head, WACV 2025.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn.functional import normalize

from stability_gap.data.examples import Examples
from stability_gap.errors import InputError
from stability_gap.methods.base import Batch, Method
from stability_gap.mitigations.base import Mitigation
from stability_gap.mitigations.layers import head_and_features, some_inputs
from stability_gap.utils.checks import check_int


class NearestClassMean(Mitigation):
    """Evaluate with the class means of the normalised features as the head. Training is unchanged.

    The means are normalised too, so the nearest one has the largest product with the features.

    Args:
        samples: The training examples per task that give the means, at each evaluation.

    Example:
        stability-gap train scenario=split_class method=replay mitigation=ncm
    """

    needs_old_examples = True

    def __init__(self, samples: int = 500) -> None:
        self.samples = check_int("mitigation.ncm.samples", samples, 1)

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Examples]) -> None:
        head, _ = head_and_features(model, some_inputs(tasks))
        uses = sum(p is head.weight for _, p in model.named_parameters(remove_duplicate=False))
        if uses != 1 or type(head).forward is not nn.Linear.forward:
            raise InputError("It needs a plain linear head: not pruned, parametrised or shared.")

    def readout(self, model: nn.Module, examples: Callable[[int], Batch]) -> None:
        batch = examples(self.samples)
        head, features = head_and_features(model, batch.inputs)
        # Where tasks share a class, each counts equally, however few examples are left of it.
        sizes = batch.labels.new_tensor(batch.sizes)
        weighted = normalize(features) / sizes.repeat_interleave(sizes)[:, None]
        means = normalize(torch.zeros_like(head.weight).index_add_(0, batch.labels, weighted))
        # A class without examples gets less than the others' average score, so it never wins.
        is_known = batch.labels.bincount(minlength=len(means)) > 0
        head.weight.copy_(means.where(is_known[:, None], means[is_known].mean(0)))
        if head.bias is not None:
            head.bias.copy_(is_known.float() - 1)
