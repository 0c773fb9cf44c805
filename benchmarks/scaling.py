"""Time the aggregator on 1,000 and on 10,000 full-length runs: stored ones under new names."""

import json
import tempfile
from itertools import cycle
from pathlib import Path

from commands import measure

from stability_gap.runs import store

STORED = Path(__file__).resolve().parents[1] / "multirun_outputs" / "benchmark"


def main() -> None:
    runs = [store.read_run(folder) for folder in store.find_runs([STORED])]
    with tempfile.TemporaryDirectory() as scratch:
        for index, run in zip(range(10_000), cycle(runs)):
            folder = Path(scratch, str(index // 1000), str(index))
            folder.mkdir(parents=True)
            (folder / store.CURVES).symlink_to(run.folder / store.CURVES)
            # A name per round, since equal curves under two seeds would count as copies.
            config = run.config | {"name": f"round {index // len(runs)}"}
            record = run.record | {"config": config}
            (folder / store.RECORD).write_text(json.dumps(record))
        command = "-m", "stability_gap.aggregate", "--strict"
        few, many = measure(*command, f"{scratch}/0"), measure(*command, scratch)
    for runs_read, cost in ((1_000, few), (10_000, many)):
        print(f"{runs_read:6,} runs: {cost.seconds:5.1f} s, {cost.gigabytes:.2f} GB")
    print(f"Ten times the runs take {many.seconds / few.seconds:.1f} times as long.")


if __name__ == "__main__":
    main()
