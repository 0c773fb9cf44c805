"""How a stored run was evaluated, and its metrics with the noise floor that follows from that."""

from collections.abc import Collection, Mapping
from typing import Any

from stability_gap.config.identity import IMPLIED, identity, show
from stability_gap.config.values import flatten
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import Metrics
from stability_gap.metrics.noise import FIXED, Sampling, measure_curves
from stability_gap.metrics.scores import ACCURACY, score_of
from stability_gap.runs.store import Run

_CLASSES = {"embedded_mnist": 10, "fashion_mnist": 10, "kmnist": 10, "cifar10": 10, "cifar100": 100}
# The settings that can change a test set, by their beginnings, and those among them that cannot.
_TEST_SET_KEYS = ("seed", "data.", "scenario.", "eval.samples", "eval.resample", "eval.split")
_TRAINING_KEYS = {
    "data.augment",
    *("scenario.control", "scenario.ramp", "scenario.batch_size", "scenario.growing"),
    *("scenario.steps_per_task", "scenario.epochs"),
}


def sampling_of(record: Mapping[str, Any], tasks: int) -> list[Sampling] | None:
    """Return how each task was evaluated, or None where run.json does not say."""
    settings = record["config"].get("eval")
    if not isinstance(settings, dict) or not isinstance(settings.get("resample"), bool):
        return None
    if not settings["resample"] or settings.get("samples") == "all":
        return [FIXED] * tasks
    if score_of(record["config"]) != ACCURACY:
        return None
    try:
        samples = int(settings["samples"])
        sizes = [None if size is None else int(size) for size in record["test_sizes"]]
    except (KeyError, TypeError, ValueError):
        return None
    are_plausible = all(size is None or 0 < size < 10**9 for size in sizes)
    if samples < 1 or len(sizes) != tasks or not are_plausible:
        return None
    return [Sampling(min(samples, size or samples), size) for size in sizes]


def measure_run(
    run: Run, variant: str = "equations", tasks: Collection[int] | None = None
) -> Metrics:
    """Compute a stored run's metrics and floors, over all tasks or `tasks`, counted from 1."""
    return measure_curves(run.curves, sampling_of(run.record, run.curves.tasks), variant, tasks)


def control_curves(run: Run, control: Run) -> Curves:
    """Return the curves of a run's control, or raise `InputError` if its test sets are others."""
    if control.folder.resolve() == run.folder.resolve():
        raise InputError(f"The run in {run.folder} cannot be its own control.")
    if control.diverged:
        raise InputError(f"The control in {control.folder} has diverged.")
    ours = _test_set_facts(run)
    theirs = _test_set_facts(control)
    for key, value in ours.items():
        if value is not None and theirs.get(key) not in (None, value):
            raise InputError(
                f"The run and its control have other test sets: {key} is {show(value)} in "
                f"{run.folder}, and {show(theirs[key])} in {control.folder}."
            )
    return control.curves


def _test_set_facts(run: Run) -> dict[str, Any]:
    """Return what is known to fix the test sets of the tasks before a run's first switch."""
    facts = {}
    if "source" not in run.config:
        facts = {
            key: value
            for key, value in (IMPLIED | identity(run.config)).items()
            if key.startswith(_TEST_SET_KEYS) and key not in _TRAINING_KEYS
        }
        # A pretrained model brings its own tokenizer or preprocessing.
        facts |= {key: run.record.get(key) for key in ("data_sha256", "pretrained_sha256")}
    first_tasks = max(run.curves.past_tasks, 1)
    for key in ("test_sizes", "test_sha256"):
        for task, value in enumerate(run.record.get(key, [])[:first_tasks], 1):
            facts[f"{key} of task {task}"] = value
    return facts


def sizes_of(run: Run) -> list[int | None]:
    """Return each task's test size, or None for one that is unknown or was never evaluated."""
    sizes = run.record.get("test_sizes")
    if not isinstance(sizes, list) or len(sizes) != run.curves.tasks:
        return [None] * run.curves.tasks
    return [size if isinstance(size, int) else None for size in sizes]


def chance_of(run: Run) -> float | None:
    """Return the accuracy of guessing in percent, or None where the classes are unknown."""
    settings = {} if "source" in run.config else IMPLIED | flatten(run.config)
    data, scenario = (str(settings.get(f"{group}._target_")) for group in ("data", "scenario"))
    classes = _CLASSES.get(data.rpartition(".")[2])
    if classes is None or not all(path.startswith("stability_gap.") for path in (data, scenario)):
        return None
    has_heads = settings.get("scenario.incremental") == "task"
    return 100 / classes * (settings.get("scenario.tasks", run.curves.tasks) if has_heads else 1)
