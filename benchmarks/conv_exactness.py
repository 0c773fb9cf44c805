"""Count the predictions of a convolutional model's whole run on which the two engines differ.

Takes the overrides of `stability-gap train`, and exits with 1 if over one in 100,000 differs.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from unittest.mock import patch

from torch import Tensor, nn

from stability_gap.accel.convolution.engine import ConvolutionEngine
from stability_gap.accel.convolution.network import Network
from stability_gap.cli.terminal import command_line
from stability_gap.config.composer import compose
from stability_gap.data.examples import Rows
from stability_gap.errors import InputError
from stability_gap.evaluation.reference import PredictingEngine
from stability_gap.training.run import Job
from stability_gap.training.single_run import train


class BothEngines(PredictingEngine):
    def __init__(self, tuned: ConvolutionEngine) -> None:
        super().__init__(tuned.tests)
        self.tuned, self.counts = tuned, Counter[str]()

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        with (
            patch.object(Network, "__call__", autospec=True, side_effect=Network.__call__) as exact,
            patch.object(self.tuned, "classes", wraps=self.tuned.classes) as reference,
        ):
            found = self.tuned.predict(model, picks)
        self.counts["float32"] += sum(len(call.args[-1]) for call in exact.call_args_list)
        self.counts["reference"] += sum(len(call.args[-1]) for call in reference.call_args_list)
        expected = super().predict(model, picks)
        for ours, theirs in zip(found, expected, strict=True):
            self.counts.update(total=len(ours), different=int((ours != theirs).sum()))
        return expected


def main() -> None:
    with command_line():
        experiment = Job(compose(sys.argv[1:])).prepare()
        if not isinstance(experiment.engine, ConvolutionEngine):
            raise InputError("This run does not use the engine for convolutions.")
        experiment.engine = both = BothEngines(experiment.engine)
        result = train(experiment)
        if both.tuned.fallback:
            raise InputError(f"The engine stopped, as {both.tuned.fallback}.")
    counts, total = both.counts, both.counts["total"]
    print(f"{counts['different']:,} of {total:,} predictions differ.")
    print(f"Recomputed in float32: {counts['float32'] / total:.1%}.", end=" ")
    print(f"Left to the reference engine: {counts['reference'] / total:.1%}.")
    print(f"Diverged at step: {result.record['diverged_at']}.")
    sys.exit(counts["different"] * 100_000 > total)


if __name__ == "__main__":
    main()
