"""Load the dataset that the settings name, as one task."""

import torch

from stability_gap.config.targets import TargetConfig, instantiate
from stability_gap.data.arrays import make_task
from stability_gap.data.examples import Task
from stability_gap.data.published import lacks_checksums

MNIST = TargetConfig("data", "stability_gap.data.embedded_mnist", {})
_last: dict[tuple[str, str, torch.device], Task] = {}


def load(config: TargetConfig, split: str, device: torch.device, shared: bool = True) -> Task:
    """Load a dataset. With `shared`, nobody writes into it, so a sweep's runs get one copy."""
    key = (repr(config), split, device)
    if shared and key in _last:
        return _last[key]
    _last.clear()
    source = config.arguments.get("path") or config.arguments.get("root") or config.target
    data = make_task(instantiate(config), split, tail=config == MNIST, source=str(source))
    task = Task(data.train.to(device), data.test.to(device), data.classes)
    may_change = "path" in config.arguments or lacks_checksums(config)
    if shared and config.is_builtin and not may_change:
        _last[key] = task
    return task
