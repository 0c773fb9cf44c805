"""The remedy for each cause, as overrides of our trainer and as lines for a user's own loop.

What is printed is what has been run: the overrides are composed, and the lines are executed.
"""

from collections.abc import Mapping
from typing import Any

from stability_gap.config.schema import Settings
from stability_gap.diagnosis.arms import ADAMS, MORE_OLD, Remedy, without_momentum
from stability_gap.optimizers import moments
from stability_gap.optimizers.composites import leaves

_KINDS = {
    "restart": "keep_state",
    "overshoot": "lower_rate",
    "batch_norm": "freeze_batch_norm",
    "second_moment": "reset_second",
    "replay_noise": "more_old",
    "head": "ramp",
    "path": "ramp",
}
_LABELS = {
    "keep_state": "keep the optimizer's state",
    "lower_rate": "divide the rate by {divisor}",
    "freeze_batch_norm": "freeze batch norm's statistics",
    "reset_second": "restart the second moment's average",
    "no_momentum": "drop the momentum, at the same step size",
    "emptied": "empty the momentum at the switch",
    "more_old": "train on more old examples",
    "ramp": "let the new task in over {steps} steps",
    "replay": "replay as many old examples as new ones",
}
_RATE_LINES = """\
for group in optimizer.param_groups:
    group["lr"] /= {divisor}
"""
_SCHEDULED_RATE_LINES = """\
def scale_rate(factor):  # Around each step, so that the scheduler goes on as before.
    for group in optimizer.param_groups:
        group["lr"] *= factor
optimizer.register_step_pre_hook(lambda *_: scale_rate(1 / {divisor}))
optimizer.register_step_post_hook(lambda *_: scale_rate({divisor}))
"""
_LINES = {
    "freeze_batch_norm": """\
for layer in model.modules():  # Again after each model.train().
    if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
        layer.eval()
""",
    # Adam's bias correction then keeps the next updates from growing with the gradient.
    "reset_second": """\
for state in optimizer.state.values():
    state["step"].zero_()
""",
    "no_momentum": """\
for group in optimizer.param_groups:
    group["lr"] *= (1 - group.get("dampening", 0)) / (1 - group["momentum"])
    group["momentum"] = 0.0
""",
    "emptied": """\
for state in optimizer.state.values():
    if "momentum_buffer" in state:
        state["momentum_buffer"].zero_()
""",
}
_ADAM_LINES = {
    "no_momentum": """\
for group in optimizer.param_groups:
    group["betas"] = (0.0, group["betas"][1])
""",
    "emptied": """\
for state in optimizer.state.values():
    state["exp_avg"].zero_()
""",
}
_BATCH_LINES = """\
def batch_sizes(step):  # The old and the new examples in each update, from step 0.
{body}
"""


def kind_of_remedy(cause: str, arm: str) -> str:
    """Choose by the cause, and for momentum by the `arm` that has shown it."""
    return _KINDS.get(cause, arm)


def as_settings(
    kind: str, optimizer: Any, divisor: int, steps: int, settings: Settings, task: int
) -> Remedy:
    """Return the overrides that make a branch at `task`, in which `settings` would hold."""
    arguments = settings.optimizer.arguments
    if kind == "reset_second" and not moments.can_reset(optimizer, moments.SECOND):
        kind = "lower_rate"
    changes: Mapping[str, Any]
    if kind == "lower_rate":
        rate = arguments.get("lr", leaves(optimizer)[0].defaults["lr"])
        changes = {"optimizer.lr": rate / divisor}
    elif kind == "no_momentum":
        group = {**leaves(optimizer)[0].defaults, **arguments}
        changed = without_momentum(group) | ({"nesterov": False} if group.get("nesterov") else {})
        changes = {f"optimizer.{key}": value for key, value in changed.items()}
    elif kind == "more_old":
        changes = {"scenario.batch_size": MORE_OLD * settings.scenario.batch_size}
        if buffer := settings.method.arguments.get("buffer"):
            changes = {**changes, "method.buffer": MORE_OLD * buffer}
    else:
        fixed: dict[str, dict[str, Any]] = {
            "keep_state": {"switch": "keep"},
            "freeze_batch_norm": {"freeze_batch_norm": True},
            "reset_second": {"switch": moments.SECOND},
            "emptied": {"switch": moments.FIRST},
            "ramp": {"scenario.ramp": steps},
            "replay": {"method": "replay"},
        }
        changes = fixed[kind]
    overrides = [f"branch.{key}={_spell(value)}" for key, value in changes.items()]
    label = _LABELS[kind].format(divisor=divisor, steps=steps)
    return Remedy(label, settings=[f"branch.task={task}", *overrides])


def as_code(
    kind: str, optimizer: Any, divisor: int, steps: int, sizes: tuple[int, int], scheduled: bool
) -> Remedy:
    """Return lines to run at the switch. `sizes` are a batch's old and new examples."""
    is_adam = isinstance(leaves(optimizer)[0], ADAMS)
    # A scheduler would undo a change of the rate or of the momentum.
    cannot = {"keep_state": True, "reset_second": not is_adam, "no_momentum": scheduled}
    if cannot.get(kind):
        kind = "lower_rate"
    old, new = sizes
    if kind == "ramp" and not old:
        kind = "replay"
    bodies = {
        "more_old": f"    return {max(MORE_OLD * old, new)}, {new}",
        "replay": f"    return {new}, {new}",
        "ramp": f"    new = min({new} * step // {steps}, {new})\n    return {old + new} - new, new",
    }
    if kind in bodies:
        code = _BATCH_LINES.format(body=bodies[kind])
    elif kind == "lower_rate":
        code = (_SCHEDULED_RATE_LINES if scheduled else _RATE_LINES).format(divisor=divisor)
    else:
        code = (_LINES | _ADAM_LINES if is_adam else _LINES)[kind]
    return Remedy(_LABELS[kind].format(divisor=divisor, steps=steps), code=code)


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_spell, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()
