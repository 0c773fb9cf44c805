"""Compose the many configs of a sweep by Hydra's own steps, without repeating what they share.

Hydra takes a tenth of a second for each: it reads every file again, and builds its own settings.
"""

import pickle
from collections.abc import Sequence
from functools import cache
from typing import cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import Overrides, create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf


class SweepLoader(ConfigLoaderImpl):
    """`master` is the config that the command line gives, with the sweep still in it.

    Shared configs are kept pickled, since loading one is several times as fast as `deepcopy`.
    """

    def __init__(self, loader: ConfigLoaderImpl, master: DictConfig) -> None:
        super().__init__(loader.config_search_path)
        self._name = master.hydra.job.config_name
        words = cast(list[str], OmegaConf.to_container(master.hydra.overrides.hydra))
        self._hydra_overrides, self._repo = self._parse_overrides_and_create_caching_repo(
            self._name, words
        )
        self._parse = cache(OverridesParser.create().parse_override)
        self._compose_groups = cache(self._compose)
        self._files: dict[tuple[object, ...], bytes] = {}
        self._seen_options: set[str] = set()

    def load_run(self, words: Sequence[str]) -> DictConfig | None:
        """Return a run's config without `hydra` and `grid`, or None if `hydra` needs a check."""
        overrides = [self._parse(word) for word in words]
        if any(override.is_hydra_override() for override in overrides):
            return None
        self.validate_sweep_overrides_legal(overrides, RunMode.RUN, from_shell=True)
        values = Overrides(self._repo, overrides).config_overrides
        options = tuple(word for word in words if not any(self._parse(word) is v for v in values))
        if not self._seen_options.issuperset(options):  # Its file may get Hydra's keys wrong.
            self._seen_options.update(options)
            return None
        config = pickle.loads(self._compose_groups(options))
        self._apply_overrides_to_config(values, config)
        OmegaConf.set_struct(config, False)
        config.pop("grid", None)
        return config

    def _compose(self, options: tuple[str, ...]) -> bytes:
        """Return the config that these options of groups give."""
        overrides = [*self._hydra_overrides, *map(self._parse, options)]
        listed = create_defaults_list(self._repo, self._name, overrides, True, False).defaults
        ours = [entry for entry in listed if str(entry.package).partition(".")[0] != "hydra"]
        config = self._compose_config_from_defaults_list(ours, self._repo)
        config.pop("hydra", None)
        OmegaConf.set_struct(config, True)
        return pickle.dumps(config)

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        key = default.config_path, default.package, default.primary
        if key not in self._files:
            loaded = super()._load_single_config(default, self._repo.delegate)
            self._files[key] = pickle.dumps(loaded)
        return pickle.loads(self._files[key])  # Merging takes its nodes, and writes to them.
