"""Give every evaluation of a run to its own engine and to plain PyTorch, on one thread.

Takes the overrides of `stability-gap train`. Prints how many predictions differ and the time of
both, and exits with 1 if over one in 100,000 differs.
"""

import sys
import time
from collections.abc import Sequence

from torch import Tensor, nn

from stability_gap.cli.terminal import command_line
from stability_gap.config.composer import compose
from stability_gap.data.examples import Rows
from stability_gap.errors import InputError
from stability_gap.evaluation.reference import PredictingEngine, ReferenceEngine
from stability_gap.training.run import Job
from stability_gap.training.single_run import train


class BothEngines(PredictingEngine):
    def __init__(self, ours: ReferenceEngine) -> None:
        super().__init__(ours.tests)
        self.ours = ours
        self.predictions = 0
        self.different = 0
        self.our_seconds = 0.0
        self.plain_seconds = 0.0

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        start = time.thread_time()
        found = self.ours.predict(model, picks)
        middle = time.thread_time()
        expected = super().predict(model, picks)
        self.our_seconds += middle - start
        self.plain_seconds += time.thread_time() - middle
        for ours, plain in zip(found, expected, strict=True):
            self.predictions += len(ours)
            self.different += int((ours != plain).sum())
        return expected


def main() -> None:
    with command_line():
        experiment = Job(compose([*sys.argv[1:], "threads=1"])).prepare()
        if experiment.engine.name == "reference":
            raise InputError("This run is evaluated in plain PyTorch anyway.")
        both = experiment.evaluator.engine = BothEngines(experiment.engine)
        result = train(experiment)
        if experiment.fallback:
            raise InputError(f"The engine has stopped, as {experiment.fallback}.")
    print(f"{both.different:,} of {both.predictions:,} predictions differ.")
    print(
        f"Plain PyTorch took {both.plain_seconds:.1f} s and the engine {both.our_seconds:.1f} s: "
        f"{both.plain_seconds / both.our_seconds:.2f} times as fast."
    )
    print(f"Final scores: {result.curves.values[-1]}")
    sys.exit(both.different * 100_000 > both.predictions)


if __name__ == "__main__":
    main()
