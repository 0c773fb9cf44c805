"""Remedies in one line for Hugging Face's `Trainer` and for Lightning's. See docs/remedies.md."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from stability_gap.errors import InputError
from stability_gap.evaluation.predictions import Forward
from stability_gap.integrations.remedies_base import Remedies
from stability_gap.integrations.remedies_data import ReplayMix
from stability_gap.mitigations.base import Mitigation

__all__ = ["Remedies", "ReplayMix", "add_remedies"]
_ADAPTERS = {
    "transformers": "remedies_transformers",
    "lightning": "remedies_lightning",
    "pytorch_lightning": "remedies_lightning",
}


def add_remedies(
    trainer: Any,
    mitigations: Iterable[Mitigation] = (),
    *,
    replay: Any = None,
    old_share: float = 0.5,
    probe: Any = None,
    budget: float | None = None,
    score: Any = "accuracy",
    forward: Forward | None = None,
) -> Remedies:
    """Give a trainer the guard, mitigations of the gradient, or both. Each training is a new task.

    Args:
        trainer: A `Trainer` of Hugging Face or of Lightning.
        mitigations: Any that act on gradients. The trainer's own data count as the new task.
        replay: Old training examples, as a dataset or a data loader.
        old_share: With mitigations, each update also trains on as many batches of `replay` as of
            the trainer's own data, and their loss has this weight. 0 replays nothing.
        probe: For the guard: old examples that nothing trains on, in the same form as `replay`.
        budget: The largest drop on the probe, in the score's unit.
        score: What the probe is scored by, as for `Guard`. "loss" is the trainer's own loss.
        forward: For other scores, `forward(model, inputs, task)` returns the model's output.

    Returns:
        The remedies. Once training has begun, their attribute `guard` is the `Guard`.

    Raises:
        InputError: If an argument is invalid. Training raises it for a setup that is not served.

    Example:
        add_remedies(trainer, probe=held_out, budget=0.05, score="loss", replay=old_train)
    """
    packages = (kind.__module__.partition(".")[0] for kind in type(trainer).__mro__)
    name = next((_ADAPTERS[package] for package in packages if package in _ADAPTERS), None)
    if name is None or not hasattr(trainer, "model"):
        raise InputError(f"A {type(trainer).__name__} is no Trainer of Hugging Face or Lightning.")
    if replay is not None and replay is probe:
        raise InputError("The probe must hold other examples than replay.")
    adapter = import_module(f"stability_gap.integrations.{name}")
    replay = adapter.batched(trainer, replay)
    probe = adapter.batched(trainer, probe)
    remedies = Remedies(mitigations, replay, old_share, probe, budget, score, forward)
    adapter.attach(trainer, remedies)
    return remedies
