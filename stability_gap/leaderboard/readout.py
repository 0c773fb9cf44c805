"""Recognise runs whose curves are not those of the network in training."""

from collections.abc import Mapping
from typing import Any

from stability_gap.config.schema import parse_settings, update_config
from stability_gap.config.targets import instantiate, resolve
from stability_gap.mitigations import NGM
from stability_gap.mitigations.base import overrides


def has_other_readout(config: Mapping[str, Any]) -> bool:
    settings = parse_settings(config)
    optimizers = (update_config(settings, t).optimizer for t in (1, settings.branch.task or 1))
    is_schedule_free = any(hasattr(resolve(optimizer), "eval") for optimizer in optimizers)
    mitigations = map(instantiate, settings.mitigation.values())
    # NGM's readout only gives the copy the gain that training has.
    reads_out = any(overrides(m, "readout") and type(m) is not NGM for m in mitigations)
    return bool(settings.eval.average) or is_schedule_free or reads_out
