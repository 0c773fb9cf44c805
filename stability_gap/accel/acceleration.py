"""The quicker parts of one run. Each works in plain PyTorch once the failsafe has stopped it."""

from collections.abc import Sequence

from torch import nn

from stability_gap.accel.engine import TunedEngine
from stability_gap.accel.examples import with_compiled_take
from stability_gap.accel.failsafe import Failsafe
from stability_gap.accel.optimizers import QuickOptimizerCalls
from stability_gap.accel.sparse import SparsePerceptron
from stability_gap.config.schema import Settings
from stability_gap.data.examples import Task
from stability_gap.utils.machine import cores


class Acceleration:
    def __init__(self, settings: Settings, model: nn.Module, tasks: Sequence[Task]) -> None:
        self.failsafe = Failsafe(model)
        self.tasks = with_compiled_take(tasks, self.failsafe)
        self.engine = TunedEngine([task.test for task in self.tasks], self.failsafe)
        self.optimizer_calls = QuickOptimizerCalls(self.failsafe)
        self.sparse_model = SparsePerceptron(
            model, self.failsafe, _product_threads(settings, tasks)
        )
        self._watch_model = settings.runs_user_code

    def serves(self) -> bool:
        """Say whether the model is still the one that was checked, and no kernel has failed."""
        return self.failsafe.check_model() if self._watch_model else self.failsafe.active


def _product_threads(settings: Settings, tasks: Sequence[Task]) -> int:
    """Let the other cores help with training where evaluation leaves them mostly idle."""
    evaluated = (settings.eval.samples or len(tasks[0].test)) / settings.eval.every
    return (settings.threads or cores()) if evaluated <= 2 * settings.scenario.batch_size else 1
