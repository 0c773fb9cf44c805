"""Which runs can be stacked, and which stacks can be CUDA graphs."""

from dataclasses import replace

import torch

from stability_gap.config.schema import Training
from stability_gap.data.examples import as_inputs
from stability_gap.methods import Finetune, Joint
from stability_gap.optimizers.moments import kind
from stability_gap.training.build import Experiment
from stability_gap.training.stacking.model import Stack
from stability_gap.utils.isolation import preserve_rng_state

_CAPTURABLE = ("torch.Adam", "torch.AdamW", "torch.RAdam", "torch.NAdam", "torch.RMSprop")
# Each weight's update depends on that weight alone, so the seeds cannot reach each other.
_ELEMENT_WISE = (*_CAPTURABLE, "torch.SGD", "torch.Adagrad", "pytorch_optimizer.Lion")
_NOT_ELEMENT_WISE = {"use_gc", "adanorm", "cautious", "orthogonal"}  # Options of Lion.


def obstacle(run: Experiment) -> str | None:
    """Why this run has to train by itself, or None."""
    settings = run.settings
    options = settings.training.optimizer.arguments.keys()
    if kind(run.updater.optimizer) not in _ELEMENT_WISE or options & _NOT_ELEMENT_WISE:
        return "the optimizer is not known to be element-wise"
    if type(run.method) not in (Joint, Finetune):
        return "only joint training and fine-tuning are stacked"
    if settings.probes or settings.branch or settings.checkpoint_every:
        return "probes, branches and checkpoints need a run of their own"
    if settings.evaluation.average:
        return "averaged weights need a run of their own"
    images = run.tasks[0].train.take(torch.zeros(2, dtype=torch.long, device=run.device))
    try:
        with preserve_rng_state([run.device]):
            stack = Stack([run.model] * 2)
            for training in (True, False):
                stack(torch.stack([as_inputs(images)] * 2), training)
    except RuntimeError:
        return "the model has random layers or running statistics"
    return None


def for_stack(run: Experiment) -> tuple[Training, bool]:
    """The settings of the stack's updater, and whether its updates can be a CUDA graph.

    A graph repeats the learning rate that it was recorded with. The stack does its own clipping.
    """
    training, name = replace(run.settings.training, clip=None), kind(run.updater.optimizer)
    steady = (
        not training.warmup and training.decay == "none" and training.switch in ("keep", "reset")
    )
    graphed = run.device.type == "cuda" and steady and name in (*_CAPTURABLE, "torch.SGD")
    if graphed and name in _CAPTURABLE:
        arguments = training.optimizer.arguments | {"capturable": True}
        training = replace(training, optimizer=replace(training.optimizer, arguments=arguments))
    return training, graphed
