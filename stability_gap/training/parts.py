"""The parts of a run that a branch can replace, and the checks that they fit together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stability_gap.config.schema import Settings
from stability_gap.config.targets import TargetConfig, instantiate
from stability_gap.data.examples import Task
from stability_gap.errors import InputError
from stability_gap.methods.base import Method
from stability_gap.mitigations.driver import Driver
from stability_gap.mitigations.head import FrozenRows, HeadStart, HeadWarmup
from stability_gap.mitigations.in_run import RunMitigations
from stability_gap.mitigations.ncm import NearestClassMean
from stability_gap.mitigations.ngm import NGM
from stability_gap.optimizers.moments import FIRST, SECOND
from stability_gap.optimizers.updater import Updater
from stability_gap.probes.angles import Angles
from stability_gap.probes.base import Probe
from stability_gap.training.hooks import Hook
from stability_gap.training.phases import Phase
from stability_gap.utils.isolation import are_equal

_EVENTS = ("on_task_start", "on_update", "on_task_end")


@dataclass
class Parts:
    """What acts on the model, in a whole run, in a trunk or in a branch.

    Attributes:
        settings: The settings that the parts were made from.
        by_key: Each part by its key in the config, such as `mitigation.lpr`, with its settings.
        changed_keys: If a branch gives the trunk's method other arguments, the keys of the method's
            state that those arguments set. The branch takes the rest of the trunk's state over.
    """

    settings: Settings
    method: Method
    hooks: dict[str, Hook]
    probes: dict[str, Probe]
    by_key: dict[str, tuple[TargetConfig, Any]]
    changed_keys: list[str] | None = None
    mitigations: RunMitigations | None = None  # Set by `bind`.

    def bind(
        self, model: nn.Module, tasks: Sequence[Task], phases: Sequence[Phase], updater: Updater
    ) -> None:
        """Give the mitigations their model, and refuse what does not fit the `phases`."""
        train_sets = [task.train for task in tasks]
        self.method.check(train_sets)
        for phase in (phase for phase in phases if phase.length):
            available = sum(map(len, self.method.pool(train_sets[: phase.task + 1])))
            if phase.batch_size > available:
                raise InputError(
                    f"Task {phase.task + 1} trains on batches of {phase.batch_size} "
                    f"(scenario.batch_size, scenario.growing), but has only {available} training "
                    "examples to draw from."
                )
        if not self.settings.mitigation:
            return
        names = sorted(self.settings.mitigation)
        driver = Driver(model, [self.by_key[f"mitigation.{name}"][1] for name in names])
        seed = self.settings.seed
        self.mitigations = RunMitigations(driver, model, self.method, train_sets, seed)
        _check_mitigations(driver, self.probes.values(), updater, phases)

    @property
    def readout(self) -> Callable[[nn.Module], None] | None:
        """What changes the model for an evaluation, if a mitigation does."""
        if self.mitigations and self.mitigations.driver.acts_at("readout"):
            return self.mitigations.readout
        return None


def make_parts(settings: Settings, trunk: Parts | None = None) -> Parts:
    """Make the parts. A branch goes on with those of its `trunk` whose settings are the same.

    Hooks and mitigations are sorted by name, so that the order of their list does not matter.
    """
    by_key = {}

    def make(config: TargetConfig) -> Any:
        trunk_config, part = (trunk.by_key if trunk else {}).get(config.group, (None, None))
        if config != trunk_config:
            part = instantiate(config)
        by_key[config.group] = config, part
        return part

    def make_all(configs: Mapping[str, TargetConfig]) -> dict[str, Any]:
        return {name: make(config) for name, config in configs.items()}

    method = make(settings.method)
    if not isinstance(method, Method):
        raise InputError(f"{settings.method.target} is no stability_gap.methods.Method.")
    probes = make_all(settings.probe)
    hooks = make_all(dict(sorted(settings.hooks.items())))
    for name, hook in hooks.items():
        target = settings.hooks[name].target
        if not isinstance(hook, Hook):
            raise InputError(f"{target} is no stability_gap.Hook.")
        if all(getattr(type(hook), event) is getattr(Hook, event) for event in _EVENTS):
            raise InputError(f"{target} overrides none of {', '.join(_EVENTS)}.")
    make_all(settings.mitigation)
    parts = Parts(settings, method, hooks, probes, by_key)
    if trunk and method is not trunk.method and type(method) is type(trunk.method):
        initial = trunk.method.state_dict()
        new = method.state_dict()
        parts.changed_keys = [key for key in new if not are_equal(new[key], initial.get(key))]
    return parts


def _check_mitigations(
    driver: Driver, probes: Iterable[Probe], updater: Updater, phases: Sequence[Phase]
) -> None:
    """Refuse the probes, optimizers and tasks that a mitigation would give wrong results with."""

    def has(*kinds: type) -> bool:
        return any(isinstance(mitigation, kinds) for mitigation in driver.mitigations)

    if has(NGM) and any(isinstance(probe, Angles) for probe in probes):
        raise InputError("probe=angles would take its gradients without NGM's gain. Leave it out.")
    if has(NearestClassMean) and sum(not phase.length for phase in phases) > 1:
        raise InputError(
            "Before training, ncm has the class means of the first task only, so only one task "
            "can have 0 steps."
        )
    is_lbfgs = isinstance(updater.optimizer, torch.optim.LBFGS)
    if is_lbfgs and driver.acts_at("combine", "transform", "edit_gradients"):
        raise InputError("LBFGS needs the loss's true gradient, so no mitigation may change it.")
    if has(HeadStart, FrozenRows) and updater.is_schedule_free:
        raise InputError(
            "head_start and frozen_rows set weights, and a schedule-free optimizer keeps a copy "
            "of its own. Use another optimizer."
        )
    if has(HeadWarmup) and updater.config.switch in (FIRST, SECOND):
        raise InputError(
            "Under head_warmup the backbone skips the updates that restart a moment. Use "
            "switch=keep or switch=reset."
        )


def check_branch(trunk: Parts, branch: Parts, past: Sequence[Phase]) -> None:
    """Refuse a branch that would need more of the `past` tasks than its trunk has kept."""
    method = type(branch.method)
    if not past[-1].stop:  # Nothing has been trained.
        return
    needs_past = method.end_task is not Method.end_task and not method.joins_late
    if method is not type(trunk.method) and needs_past and len(past) > 1:
        raise InputError(
            f"{method.__name__} needs the model as each earlier task left it, which a trunk does "
            "not keep. Use branch.task=2, or train the whole run with this method."
        )
    switches = {branch.settings.switch, *(phase.update.switch for phase in past[1:])}
    thaws = set(trunk.settings.freeze) - set(branch.settings.freeze)
    if thaws and switches & {FIRST, SECOND} and branch.settings.switch != "reset":
        raise InputError(
            "The parameters that the branch unfreezes have no moments yet, so resetting one moment "
            "alone would give them wrong steps. Use switch=keep or branch.switch=reset."
        )
