"""Pass a sweep's secrets to its jobs in an environment variable, and not in the launcher's files.

submitit pickles each job's overrides, the sweep's config and the job's result into `output_dir`.
"""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf, open_dict

from stability_gap.config.secrets import Mask, without_secrets
from stability_gap.config.values import flatten

_VARIABLE = "STABILITY_GAP_SECRETS"


def in_environment(mask: Mask) -> AbstractContextManager[None]:
    return env_override({_VARIABLE: json.dumps(mask.secrets)})


def masked_config(master: DictConfig, mask: Mask) -> DictConfig:
    """Copy the sweep's config without its secrets. The launcher's own settings stay as they are."""
    config = copy.deepcopy(master)
    if not mask.secrets:
        return config
    with open_dict(config):
        for key, value in mask.hide(OmegaConf.to_container(master)).items():
            if key != "hydra":
                config[key] = value
    config.hydra.overrides.task = []
    config.hydra.job.override_dirname = ""
    config.hydra.sweeper.params = None
    return config


def masked_overrides(overrides: Sequence[str], config: Mapping[str, Any], mask: Mask) -> list[str]:
    """Return the overrides that give `config`, with a stand-in for each secret that they set."""
    if not mask.secrets:
        return list(overrides)
    shown = flatten(without_secrets(config))
    secret_keys = [key for key, value in flatten(config).items() if value != shown[key]]
    words = []
    for word in overrides:
        key = word.partition("=")[0].lstrip("+")
        sets_secret = any(f"{secret}.".startswith(f"{key}.") for secret in secret_keys)
        words.append(mask.hide(word) if sets_secret else word)
    return words


def reveal_in_job(composed: DictConfig, values: dict[str, Any]) -> dict[str, Any]:
    """Return a job's `values` with their secrets.

    This also empties `composed`, which the launcher stores with the job's result.
    """
    mask = Mask(json.loads(os.environ.get(_VARIABLE, "{}")))
    with open_dict(composed):
        for key in values if mask.secrets else ():
            del composed[key]
    return mask.reveal(values)
