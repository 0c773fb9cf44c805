"""All code that is compiled, has low precision or skips work. Only training/build.py calls it.

Without this package, everything runs in plain PyTorch. docs/speed.md explains the methods.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import nn

from stability_gap.accel.screening import ScreeningEngine, is_worth_screening
from stability_gap.accel.support import unsupported_reason
from stability_gap.config.schema import Settings
from stability_gap.data.examples import Task
from stability_gap.errors import describe
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.models.pretrained import is_pretrained

if TYPE_CHECKING:
    from stability_gap.accel.acceleration import Acceleration


def accelerate(
    settings: Settings, model: nn.Module, tasks: Sequence[Task], is_checked: bool = False
) -> "Acceleration | ReferenceEngine | str":
    """Return quicker parts for a run, or the reason why it has to stay in plain PyTorch.

    A convolutional or pretrained model gets only an engine.
    `is_checked` says that the kernels have agreed with PyTorch on this model, as for a fork.
    """
    tests = [task.test for task in tasks]
    is_on_cpu = tests[0].labels.is_cpu
    screens = is_on_cpu and is_worth_screening(settings.eval, tests)
    if settings.adapter or is_pretrained(settings.model):
        if screens and not settings.runs_user_code:
            return ScreeningEngine(tests)
        return "the model is pretrained or has an adapter"
    if is_on_cpu and any(isinstance(m, nn.Conv2d) for m in model.modules()):
        from stability_gap.accel.convolution.engine import ConvolutionEngine

        engine = ConvolutionEngine(tests, settings.runs_user_code, screens)
        engine.check(model)
        return engine.fallback or engine
    try:
        if reason := unsupported_reason(model, tasks):
            return reason
        # These import llvmlite, which only x86 machines have.
        from stability_gap.accel.acceleration import Acceleration
        from stability_gap.accel.agreement import disagreement
        from stability_gap.accel.kernels import library

        if not library.has_avx2():
            return "the CPU lacks AVX2, or Numba is told so"
        library.load()
        acceleration = Acceleration(settings, model, tasks)
        if is_checked:
            return acceleration
        return disagreement(acceleration, model, tasks) or acceleration
    except Exception as error:
        return f"the kernels could not be used ({describe(error)})"
