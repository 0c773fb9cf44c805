"""The user's files that a run reads. Their paths do not say what they hold, so digests do."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from stability_gap.config.schema import Settings
from stability_gap.config.targets import TargetConfig, instantiate
from stability_gap.data.fingerprint import fingerprint
from stability_gap.data.published import lacks_checksums
from stability_gap.errors import InputError
from stability_gap.runs.record import Record
from stability_gap.runs.store import Run


def anchor_paths(settings: Settings, base: Path) -> Settings:
    """Start the relative paths at `base`, since a worker may have another working directory."""
    data = settings.data
    if data.is_builtin:
        given = {key: data.arguments.get(key) for key in ("path", "root")}
        paths = {k: base / Path(str(v)).expanduser() for k, v in given.items() if v is not None}
        data = replace(data, arguments=data.arguments | {k: str(p) for k, p in paths.items()})
    weights = None if settings.init_weights is None else base / settings.init_weights
    return replace(settings, data=data, init_weights=weights, output_dir=base / settings.output_dir)


def input_digests(settings: Settings) -> Record:
    """Return the SHA-256 of each input that no checksum vouches for, and that can be read here."""
    digests = Record()
    if digest := _data_digest(settings.data):
        digests["data_sha256"] = digest
    if settings.init_weights and (digest := fingerprint(settings.init_weights)):
        digests["init_weights_sha256"] = digest
    return digests


def _data_digest(data: TargetConfig) -> str | None:
    if not data.is_builtin:
        return None
    if "path" in data.arguments:
        return fingerprint(Path(data.arguments["path"]))
    if not lacks_checksums(data):
        return None
    try:
        pairs = instantiate(replace(data, arguments=data.arguments | {"download": False}))
    except InputError:
        return None
    digest = hashlib.sha256()
    for array in (np.ascontiguousarray(array) for pair in pairs for array in pair):
        digest.update(repr(array.shape).encode())
        digest.update(array.data)
    return digest.hexdigest()


def check_same_inputs(run: Run, settings: Settings, digests: Record, root: object) -> None:
    """Raise `InputError` if the stored run was made from other files. `root` is `data.root`."""
    advice = "or set overwrite=true to replace that run."
    stored = run.record.get("data_sha256")
    same_root = run.config.get("data", {}).get("root") == root
    if not settings.data.is_builtin:  # A user's function has no digest, so only its root can tell.
        same_data = same_root
    elif stored is None and "path" not in settings.data.arguments:
        same_data = same_root or "data_sha256" not in digests
    else:
        same_data = digests.get("data_sha256", stored) == stored
    if not same_data:
        place = settings.data.arguments.get("path") or f"The dataset in data.root={root}"
        raise InputError(
            f"{place} has changed since the run in {run.folder} was made, or is read otherwise "
            f"now. Give the new data another data.name, {advice}"
        )
    stored = run.record.get("init_weights_sha256")
    if digests.get("init_weights_sha256", stored) != stored:
        raise InputError(
            f"{settings.init_weights} has changed since the run in {run.folder} was made. "
            f"Give the new weights another file name, {advice}"
        )
