"""Which runs can be stacked, and which stacks can be CUDA graphs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor

from stability_gap.config.schema import UpdateConfig
from stability_gap.config.targets import resolve
from stability_gap.data.examples import Examples, as_inputs
from stability_gap.methods import Finetune, Joint
from stability_gap.models.inspection import customisation, plain_attributes
from stability_gap.optimizers.moments import kind
from stability_gap.training.build import Experiment
from stability_gap.training.stacking.stack import Stack
from stability_gap.utils import hardware
from stability_gap.utils.isolation import copied, deep_copy, preserve_rng_state, tensors

_CAPTURABLE = ("torch.Adam", "torch.AdamW", "torch.RAdam", "torch.NAdam", "torch.RMSprop")
# Each weight's update depends on that weight alone, so the seeds cannot reach each other.
_ELEMENT_WISE = (*_CAPTURABLE, "torch.SGD", "torch.Adagrad", "pytorch_optimizer.Lion")
_NOT_ELEMENT_WISE = {"use_gc", "adanorm", "cautious", "orthogonal"}  # Options of Lion.


def unsupported_reason(run: Experiment) -> str | None:
    """Say why this run has to train by itself, or return None."""
    settings = run.settings
    options = settings.optimizer.arguments.keys()
    if kind(run.updater.optimizer) not in _ELEMENT_WISE or options & _NOT_ELEMENT_WISE:
        return "the optimizer is not known to be element-wise"
    if resolve(settings.optimizer) is not type(run.updater.optimizer):
        return "a function makes the optimizer, and may group the parameters by their shapes"
    if type(run.method) not in (Joint, Finetune):
        return "only joint training and fine-tuning are stacked"
    parts = (part for task in run.tasks for part in (task.train, task.test))
    if not all(isinstance(part, Examples) and part.in_memory for part in parts):
        return "only images in memory are stacked"
    unserved = {
        "probes": settings.probe,
        "hooks": settings.hooks,
        "mitigations": settings.mitigation,
        "branches": settings.branch.task,
        "checkpoints": settings.checkpoint_every,
        "adapters": settings.adapter,
        "ramps and augmentation": settings.scenario.ramp or settings.data.augment,
        "averaged weights": settings.eval.average,
        "lr_factors": settings.lr_factors,
        "accumulate and precision": settings.accumulate > 1 or settings.precision != "fp32",
        "schedules that do not restart": not settings.schedule.restart,
        "tasks in the past": not run.phases[0].length,
    }
    for what, is_used in unserved.items():
        if is_used:
            return f"{what} need a run of their own"
    if reason := customisation(run.model):
        return reason
    try:
        with preserve_rng_state([run.device]):
            stack = Stack([run.model] * 2)
            for training in (True, False):
                stack(torch.stack([_images(run)] * 2), training)
    except RuntimeError:
        return "the model has random layers or running statistics"
    if _changes_itself(run):
        return "the model changes its own buffers or attributes"
    return None


@torch.no_grad()
def _changes_itself(run: Experiment) -> bool:
    def attributes() -> str:
        return repr([plain_attributes(m) for m in model.modules()])

    model = deep_copy(run.model, {})
    before = attributes()
    buffers = copied(model)
    model(_images(run))
    return attributes() != before or not all(map(torch.equal, buffers, tensors(model)))


def disagreement(runs: Sequence[Experiment]) -> str | None:
    """Say if the seeds differ in what a stack shares, such as a random mask in a buffer."""
    # A stack has the first seed's tasks, and a user's scenario may draw them by the seed.
    own_scenario = not runs[0].settings.scenario.tasks.is_builtin
    if own_scenario and not all(_same_tasks(runs[0], run) for run in runs[1:]):
        return "the seeds' tasks differ"
    with hardware.torch_settings(runs[0].threads), torch.no_grad():
        images = _images(runs[0])
        stacked = Stack([run.model for run in runs])(torch.stack([images] * len(runs)), False)
        alone = torch.stack([deep_copy(run.model, {}).eval()(images) for run in runs])
    if (stacked - alone).norm() > 1e-4 * alone.norm():
        return "the seeds' models differ in more than their parameters"
    return None


def _same_tasks(first: Experiment, second: Experiment) -> bool:
    def data(run: Experiment) -> list[Tensor | None]:
        parts = (part for task in run.tasks for part in (task.train, task.test))
        return [t for part in parts for t in (part.pixels, part.labels, part.source, part.outputs)]

    pairs = zip_longest(data(first), data(second))
    return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)


def _images(run: Experiment) -> Tensor:
    train = run.tasks[0].train
    return as_inputs(train.take(torch.arange(8, device=run.device) % len(train)))


def update_config_for(run: Experiment) -> tuple[UpdateConfig, bool]:
    """Return the settings of the stack's updater, and whether its updates can be a CUDA graph.

    A graph repeats the learning rate that it was recorded with. The stack does its own clipping.
    """
    config = replace(run.phases[0].update, clip=None)
    name = kind(run.updater.optimizer)
    steady = not config.warmup and config.decay == "none" and config.switch in ("keep", "reset")
    graphed = run.device.type == "cuda" and steady and name in (*_CAPTURABLE, "torch.SGD")
    if graphed and name in _CAPTURABLE:
        arguments = config.optimizer.arguments | {"capturable": True}
        config = replace(config, optimizer=replace(config.optimizer, arguments=arguments))
    return config, graphed
