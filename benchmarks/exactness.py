"""Count the predictions of a whole run on which the two engines differ.

Takes the overrides of `stability-gap train`, and exits with 1 if over one in 100,000 differs.
"""

import sys
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from stability_gap.accel.kernels.int8 import Network
from stability_gap.cli.terminal import command_line
from stability_gap.config.composer import compose
from stability_gap.data.examples import Rows, as_inputs
from stability_gap.errors import InputError
from stability_gap.evaluation.reference import PredictingEngine, ReferenceEngine
from stability_gap.objectives.classification import mask_logits
from stability_gap.training.run import Job
from stability_gap.training.single_run import train


class BothEngines(PredictingEngine):
    def __init__(self, tuned: ReferenceEngine) -> None:
        super().__init__(tuned.tests)
        self.tuned = tuned
        self.counts: list[tuple[int, int]] = []
        self.leads: list[float] = []  # Of the top logit, where the engines differ.

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        expected = super().predict(model, picks)
        for task, ours in enumerate(self.tuned.predict(model, picks)):
            rows = torch.from_numpy(picks[task])[ours != expected[task]]
            self.counts.append((len(rows), len(ours)))
            if len(rows):
                test = self.test(task)
                tops = mask_logits(model(as_inputs(test.take(rows))), test.outputs).topk(2).values
                self.leads += (tops[:, 0] - tops[:, 1]).tolist()
        return expected


def main() -> None:
    verify, recomputed, tied = Network.verify, [], []

    def counted(*arguments: Any) -> Any:
        classes, exact = verify(*arguments)
        recomputed.append(int(exact.sum()))
        tied.append(int((classes < 0).sum()))
        return classes, exact

    with command_line():
        experiment = Job(compose(sys.argv[1:])).prepare()
        if experiment.engine.name != "tuned":
            raise InputError("This run does not use the tuned engine.")
        experiment.engine = both = BothEngines(experiment.engine)
        with patch.object(Network, "verify", counted):
            result = train(experiment)
    different, total = map(sum, zip(*both.counts, strict=True))
    print(f"{different:,} of {total:,} predictions differ.")
    if different:
        print(f"The top logit of those leads by at most {max(both.leads):.1e}.")
    print(f"Left to float32: {sum(recomputed) / total:.1%}. Left to PyTorch: {sum(tied):,}.")
    print(f"weights_sha256 under the reference engine: {result.record['weights_sha256']}")
    sys.exit(different * 100_000 > total)


if __name__ == "__main__":
    main()
