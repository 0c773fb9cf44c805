"""The CPU time of training with an optimizer and mitigations, as a multiple of plain SGD's.

Takes the overrides of `stability-gap train`. Those of other keys hold for both sides.
"""

import sys

from stability_gap.cli.terminal import command_line
from stability_gap.config.composer import compose
from stability_gap.leaderboard.cost import measure_costs
from stability_gap.leaderboard.plan import key_of


def main() -> None:
    overrides = sys.argv[1:]
    shared = [o for o in overrides if not key_of(o).startswith(("optimizer", "mitigation"))]
    with command_line():
        (cost,) = measure_costs(compose(shared), [compose(overrides)])
    print(f"{cost.ratio:.2f} times SGD's {cost.plain_ms} ms per update, on {cost.cpu}.")


if __name__ == "__main__":
    main()
