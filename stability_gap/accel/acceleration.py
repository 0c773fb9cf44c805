"""The quicker parts of one run. Each does its work in plain PyTorch once the guard has stopped."""

from collections.abc import Sequence

from torch import nn

from stability_gap.accel.engine import TunedEngine
from stability_gap.accel.examples import with_compiled_take
from stability_gap.accel.guard import Guard
from stability_gap.accel.optimizers import QuickOptimizerCalls
from stability_gap.accel.sparse import SparsePerceptron
from stability_gap.config.schema import Settings
from stability_gap.data.examples import Task
from stability_gap.methods.base import Method
from stability_gap.utils.machine import cores


class Acceleration:
    def __init__(
        self, settings: Settings, model: nn.Module, method: Method, tasks: Sequence[Task]
    ) -> None:
        self.guard = Guard(model)
        self.tasks = with_compiled_take(tasks, self.guard)
        self.engine = TunedEngine([task.test for task in self.tasks], self.guard)
        self.optimizer_calls = QuickOptimizerCalls(self.guard)
        self.sparse_model = SparsePerceptron(model, self.guard, _product_threads(settings, tasks))
        self._model = model
        self._watch_model = settings.runs_user_code
        # Not inherited: a subclass may take second derivatives where its base takes none.
        self._trains_sparsely = vars(type(method)).get("first_order_only", False)

    def serves(self) -> bool:
        """Say whether the model is still the one that was checked, and no kernel has failed."""
        return self.guard.check_model() if self._watch_model else self.guard.active

    def training_model(self) -> nn.Module:
        """Return the model that the method is to call."""
        return self.sparse_model if self._trains_sparsely and self.serves() else self._model


def _product_threads(settings: Settings, tasks: Sequence[Task]) -> int:
    """Let the other cores help with training where evaluation leaves them mostly idle."""
    evaluated = (settings.eval.samples or len(tasks[0].test)) / settings.eval.every
    return (settings.threads or cores()) if evaluated <= 2 * settings.scenario.batch_size else 1
