"""Time and memory at ten times the steps, and at ten times the tasks, beside the arithmetic."""

import sys

from commands import THESIS_EVAL, train

from stability_gap.reporting.tables import align


def main() -> None:
    base = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    rows, first = [["tasks", "steps per task", "arithmetic", "time", "seconds", "peak GB"]], None
    train("scenario.steps_per_task=1")  # Compiles the kernels, if no run has yet.
    for tasks, steps in ((4, base), (4, 10 * base), (40, base)):
        size = f"scenario.tasks={tasks}", f"scenario.steps_per_task={steps}"
        cost, record = train("optimizer=rmsprop", "scenario=rotated", *THESIS_EVAL, *size)
        # Both the batch and the evaluation of a step grow with the tasks seen.
        work, seconds = steps * tasks * (tasks + 1) / 2, record["wall_time_s"]
        first = first or (work, seconds)
        ratios = f"{work / first[0]:.0f}", f"{seconds / first[1]:.1f}"
        rows.append([str(tasks), str(steps), *ratios, f"{seconds:.1f}", f"{cost.gigabytes:.2f}"])
    print(f"\n{align(rows, left=[])}")


if __name__ == "__main__":
    main()
