"""Compare the ladder of `diagnose` with Reuss's table, on top of `experiment=reuss`.

    python benchmarks/ladder.py

A. Reuss, Walking the Valley: Mitigating the Stability Gap in Continual Learning, bachelor's thesis,
University of Groningen. His values are the mean and the SD of the depth over five seeds.
"""

from collections import defaultdict
from functools import cache, partial
from typing import Any

import numpy as np
from tqdm import tqdm

from stability_gap.config.composer import compose
from stability_gap.diagnosis.arms import ladder
from stability_gap.diagnosis.engine import ArmRunner
from stability_gap.diagnosis.own_run import RunSwitch

PUBLISHED = {
    0.0: {1: (22.9, 4.2), 3: (5.6, 1.6), 10: (4.9, 1.4)},
    0.9: {1: (15.4, 2.2), 3: (10.1, 0.7), 10: (5.4, 0.3)},
}
SEEDS = 5
STEPS = 30


@cache
def with_more(given: tuple[str, ...], more: tuple[str, ...]) -> dict[str, Any]:
    return compose([*given, *more])


def main() -> None:
    print("| Momentum | c | Ours | Reuss | z |\n| --- | --: | --: | --: | --: |")
    for momentum, rungs in PUBLISHED.items():
        depths: dict[int, list[float]] = defaultdict(list)
        for seed in range(SEEDS):
            given = [
                "experiment=reuss",
                "grid=[]",
                f"optimizer.momentum={momentum}",
                f"seed={seed}",
            ]
            switch = RunSwitch(partial(with_more, tuple(given)), task=2)
            switch.train_trunk()
            runner = ArmRunner(switch, orders=1, folder=None, bar=tqdm(disable=True))
            for stretch in rungs:
                depths[stretch] += list(runner.run(ladder(stretch), STEPS).depths)
        for stretch, (their_mean, their_sd) in rungs.items():
            mean = np.mean(depths[stretch])
            sd = np.std(depths[stretch], ddof=1)
            z = (mean - their_mean) / np.sqrt((sd**2 + their_sd**2) / SEEDS)
            cells = f"{mean:.1f} ± {sd:.1f} | {their_mean} ± {their_sd} | {z:.1f}"
            print(f"| {momentum:g} | {stretch} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
