"""One round of `speed.py`: each comparison is a method, which runs both sides in turn."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from commands import THESIS_EVAL, Cost, measure, output_dir, script, seconds_to_first_run, train

from stability_gap.utils.machine import cores

RARELY = 500
SWEEP_OF_2000 = (
    "optimizer=sgd,nag,adagrad,rmsprop,adam",
    "model=mlp,mlp3",
    "method=joint,replay",
    "optimizer.lr=0.0001,0.0003,0.001,0.003,0.01",
    "seed=range(20)",
)


class Timing(NamedTuple):
    seconds: float
    baseline: float | None = None  # Its seconds.
    gigabytes: float | None = None
    bare_seconds: float | None = None  # Without start-up.
    fallback: str | None = None


@dataclass
class Round:
    optimizer: str
    steps: int
    plain_steps: int  # Of `accelerate=false` and its yardstick.
    sweep_runs: int
    scratch: Path
    _yardsticks: dict[int, tuple[Cost, float]] = field(default_factory=dict)  # By their steps.

    def yardstick(self) -> Timing:
        cost, bare = self._yardstick(self.steps)
        return Timing(cost.seconds, None, cost.gigabytes, bare)

    def default(self) -> Timing:
        return self._train(self.yardstick().seconds, self.steps)

    def sweep(self) -> Timing:
        seeds = f"seed=range({self.sweep_runs})", "--multirun"
        whole = self._train(self.yardstick().seconds, self.steps, *seeds)
        return Timing(whole.seconds / self.sweep_runs, whole.baseline, fallback=whole.fallback)

    def normalise(self) -> Timing:
        return self._train(self.yardstick().seconds, self.steps, "normalise=true")

    def fashion(self) -> Timing:
        data = "data=fashion_mnist", "data.download=false"
        return self._train(self.yardstick().seconds, self.steps, *data)

    def cnn(self) -> Timing:
        return self._evaluate("cnn")

    def resnet18(self) -> Timing:
        return self._evaluate("resnet18")

    def rare(self) -> Timing:
        plain, _ = script("rare_yardstick.py", self.optimizer, str(self.steps), str(RARELY))
        return self._train(plain.seconds, self.steps, f"eval.every={RARELY}")

    def plain(self) -> Timing:
        yardstick, _ = self._yardstick(self.plain_steps)
        timing = self._train(yardstick.seconds, self.plain_steps, "accelerate=false")
        return timing._replace(fallback=None)

    def start(self) -> Timing:
        return Timing(seconds_to_first_run(*SWEEP_OF_2000))

    def _yardstick(self, steps: int) -> tuple[Cost, float]:
        if steps not in self._yardsticks:
            options = f"--optimizer={self.optimizer}", f"--steps={steps}", f"--threads={cores()}"
            self._yardsticks[steps] = script("yardstick.py", *options)
        return self._yardsticks[steps]

    def _train(self, baseline: float, steps: int, *overrides: str) -> Timing:
        common = f"optimizer={self.optimizer}", f"scenario.steps_per_task={steps}"
        cost, record = train(*common, *THESIS_EVAL, *overrides)
        bare, fallback = record["wall_time_s"], record["fallback"]
        return Timing(cost.seconds, baseline, cost.gigabytes, bare, fallback)

    def _evaluate(self, model: str) -> Timing:
        weights = _trained_weights(model, max(1, self.steps // 5), self.scratch)
        given = f"model={model}", f"init_weights='{weights.as_posix()}'", "threads=1"
        cost, ours = script("conv_speed.py", *given, *THESIS_EVAL)
        return Timing(ours, float(cost.output.split()[-2]))


@cache
def _trained_weights(model: str, steps: int, scratch: Path) -> Path:
    """Train briefly on all four tasks, since the share of close calls decides the speed."""
    measure(
        *("-m", "stability_gap.train", f"model={model}", "optimizer=adam", "schedule.decay=linear"),
        *(f"scenario.steps_per_task={steps}", "scenario.batch_size=32", "scenario.growing=false"),
        *(f"eval.every={steps}", "eval.samples=16", "save_weights=true"),
        output_dir(str(scratch / model)),
    )
    return next(scratch.glob(f"{model}/*/weights.pt"))
