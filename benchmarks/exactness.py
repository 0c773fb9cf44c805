"""Count the predictions of a whole run on which the two engines differ.

Takes the overrides of `stability_gap.train`, and exits with 1 if over one in 100,000 differs.
"""

import sys
from collections.abc import Sequence

from torch import Tensor, nn

from stability_gap.errors import InputError, command_line
from stability_gap.evaluation.reference import ReferenceEngine, Rows
from stability_gap.job import Job
from stability_gap.train import Command, parse_arguments


class BothEngines(ReferenceEngine):
    def __init__(self, tuned: ReferenceEngine) -> None:
        super().__init__(tuned.tests)
        self.tuned = tuned
        self.counts: list[tuple[int, int]] = []

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        expected = super().predict(model, picks)
        for ours, theirs in zip(self.tuned.predict(model, picks), expected, strict=True):
            self.counts.append((int((ours != theirs).sum()), len(theirs)))
        return expected


def main() -> None:
    with command_line():
        experiment = Job(Command(parse_arguments()).single()).prepare()
        if experiment.engine.name != "tuned":
            raise InputError("This run does not use the tuned engine.")
        experiment.engine = both = BothEngines(experiment.engine)
        result = experiment.run()
    different, total = map(sum, zip(*both.counts, strict=True))
    print(f"{different:,} of {total:,} predictions differ.")
    print(f"weights_sha256 under the reference engine: {result.provenance['weights_sha256']}")
    sys.exit(different * 100_000 > total)


if __name__ == "__main__":
    main()
