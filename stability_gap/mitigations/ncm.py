"""Classify by the nearest class mean, which shows whether the head or the features dip.

Łapacz, Marczak, Szatkowski and Trzciński, Exploring the Stability Gap in Continual Learning: The
Role of the Classification Head, WACV 2025.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn.functional import normalize

from stability_gap.data.batches import Source
from stability_gap.methods.base import Batch, Method, require_classes
from stability_gap.mitigations.base import Mitigation
from stability_gap.mitigations.layers import check_plain_head, head_inputs, trial_inputs
from stability_gap.models.inspection import head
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

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        require_classes(tasks)
        check_plain_head(model, trial_inputs(tasks))

    def readout(self, model: nn.Module, examples: Callable[[int], Batch]) -> None:
        batch = examples(self.samples)
        features = head_inputs(model, batch.inputs)
        layer = head(model)
        # Where tasks share a class, each counts equally, however few examples are left of it.
        sizes = batch.labels.new_tensor(batch.sizes)
        weighted = normalize(features) / sizes.repeat_interleave(sizes)[:, None]
        means = normalize(torch.zeros_like(layer.weight).index_add_(0, batch.labels, weighted))
        # A class without examples gets less than the others' average score, so it never wins.
        is_known = batch.labels.bincount(minlength=len(means)) > 0
        layer.weight.copy_(means.where(is_known[:, None], means[is_known].mean(0)))
        if layer.bias is not None:
            layer.bias.copy_(is_known.float() - 1)
