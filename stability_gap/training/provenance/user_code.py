"""Digest the code that a run's `_target_`s name, and see that this process runs that very code."""

import hashlib
import json
import os
import sys
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import psutil

from stability_gap.config.targets import TargetConfig, resolve
from stability_gap.errors import ConfigError, RunWarning
from stability_gap.training.provenance.modules import (
    ModuleFile,
    Modules,
    has_file,
    is_library,
    read_modules,
)

if TYPE_CHECKING:
    from stability_gap.training.provenance.live_code import LiveCode

# By file: the digest of a module with all that it imports, when this process last read it.
_last_read: dict[Path, str] = {}


@dataclass(frozen=True)
class Code:
    """The code that some `_target_`s name, apart from ours and torch's."""

    versions: dict[str, str]  # Of installed packages.
    digest: str | None = None  # Of the user's own code, if there is any.
    edited_at: float = 0  # When a file of that was last written. For a notebook, now.
    live: "LiveCode | None" = None


def read_code(targets: Iterable[str], known: dict[str, ModuleFile]) -> Code:
    """Read the code, but for the modules in `known`. Only the user's own is imported."""
    names = {target: target.replace(":", ".") for target in targets}
    in_memory = [target for target, name in names.items() if _is_in_memory(name)]
    live = _live_code(_resolved(in_memory)) if in_memory else None
    roots = [*names.values(), *(live.modules if live else ())]
    modules = read_modules(roots, known)
    if not (modules.sources or live):
        return Code(modules.versions)

    _reload_edited(modules)
    # An import may extend `sys.path`, and so show modules that could not be found before.
    _resolved(target for target, name in names.items() if not is_library(name.partition(".")[0]))
    modules = read_modules(roots, known)
    for name, source in modules.sources.items():
        _last_read[source.path] = modules.digest_of(name)

    digests = {name: source.digest for name, source in modules.sources.items()}
    digests |= _reassigned_constants(modules)
    times = [source.edited_at for source in modules.sources.values()]
    if live:
        digests["__main__"] = live.digest
        script = getattr(sys.modules["__main__"], "__file__", "")
        times.append(os.path.getmtime(script) if os.path.isfile(script) else time.time())
    digest = hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
    return Code(modules.versions, digest, max(times), live)


def _reassigned_constants(modules: Modules) -> dict[str, str]:
    """Return the constants that were set from outside, as by `my_method.STRENGTH = 3`."""
    found = {}
    for name, source in modules.sources.items():
        for constant, written in source.constants.items():
            value = getattr(sys.modules.get(name), constant, written)
            if repr(value) != repr(written):
                found[f"{name}:{constant}"] = _live_code([value]).digest
    return found


def _is_in_memory(name: str) -> bool:
    """Say whether no file holds a target, as with `__main__.MyMethod`."""
    package = name.partition(".")[0]
    module = sys.modules.get(package)
    if module is None or hasattr(module, "__path__"):
        return False
    return not (is_library(package) or has_file(package))


def _resolved(targets: Iterable[str]) -> list[Any]:
    found = []
    for target in targets:
        with suppress(ConfigError):  # Building the run reports this, and names the setting.
            found.append(resolve(TargetConfig("", target, {})))
    return found


def _live_code(objects: Iterable[Any]) -> "LiveCode":
    from stability_gap.training.provenance.live_code import LiveCode  # It imports torch.

    return LiveCode(objects)


def _reload_edited(modules: Modules) -> None:
    """Load the modules again that were edited after this process had imported them.

    Otherwise the old code would train, and its result would be stored as that of the new code.
    """
    started_at = psutil.Process().create_time()
    reloaded: dict[str, Path] = {}
    for name, source in modules.sources.items():
        used = modules.used_by(name)
        if source.path in _last_read:
            may_be_stale = _last_read[source.path] != modules.digest_of(name)
        else:
            may_be_stale = any(part.edited_at > started_at for part in used.values())
        if not may_be_stale or source.path.suffix != ".py":
            continue
        with suppress(OSError):  # Python would trust it after an edit within the same second.
            os.remove(cache_from_source(str(source.path)))
        module = sys.modules.get(name)
        if module and (reloaded.keys() & used or _differs_from_file(module, source.path)):
            _execute(source.path, vars(module))
            reloaded[name] = source.path
    if reloaded:
        message = f"Reloaded to match the files: {', '.join(reloaded)}."
        warnings.warn(message, RunWarning, stacklevel=1)


def _differs_from_file(module: ModuleType, path: Path) -> bool:
    """Run the file apart from the module, and compare what it defines.

    A needless reload would leave the user's variables with classes that the run no longer uses.
    """
    fresh = {name: value for name, value in vars(module).items() if name.startswith("__")}
    _execute(path, fresh)
    names = [name for name in fresh if not name.startswith("__")]
    loaded = [vars(module).get(name) for name in names]
    return _live_code(loaded).digest != _live_code(fresh[name] for name in names).digest


def _execute(path: Path, namespace: dict[str, Any]) -> None:
    exec(compile(path.read_bytes(), path, "exec"), namespace)
