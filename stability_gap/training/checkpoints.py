"""The state of a run under way, as one file. Loading one runs no code from it.

A frozen parameter that still has its initial values is left out, since building the model again
brings it back. Its checksum takes its place. A method's or a probe's copy of such a parameter is
replaced by the parameter's name.
"""

import copy
import io
import pickle
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stability_gap.config.secrets import Mask
from stability_gap.errors import InputError
from stability_gap.methods.ewc import trained_places
from stability_gap.runs.migrations import migrate_checkpoint
from stability_gap.training.build import Experiment
from stability_gap.training.contract import CannotResume
from stability_gap.training.provenance.origin import Origin
from stability_gap.utils.files import write_atomically

FORMAT_VERSION = 4
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their bytes.
_HOST_GENERATORS = ("python", "numpy", "cpu")
_COPY_OF = "a copy of the frozen parameter "
_KEEP_COPIES = ("method", "probes")
_ADVICE = (
    "The state_dict() of the method, the optimizer and the hooks must give tensors, numbers, "
    "text, and lists or dicts of them."
)


@dataclass(frozen=True)
class Checkpointing:
    """Where a run keeps its state, and what a stored state must agree with."""

    checkpoint: Path
    stamp: str  # Digests of the user's data files and initial weights, and our code's revision.
    trunk: Path | None  # The part that all branches of a run share. Its name holds their origin.
    trunk_stamp: str  # As `stamp`, without the corrections of a branch's own optimizer.
    origin: Origin
    invocation: str | None  # Under `overwrite`, only this command's own checkpoints count.
    mask: Mask  # A user's class may keep a secret of the settings among its attributes.
    initial: dict[str, int]  # The checksums of the parameters as they were built.


def checksums(model: nn.Module) -> dict[str, int]:
    """Return the sum of each parameter's bits, which is the same on any device."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: _checksum(parameter) for name, parameter in parameters}


def _checksum(tensor: Tensor) -> int:
    return int(tensor.detach().view(_INTEGERS[tensor.element_size()]).sum())


def without_frozen(
    state: dict[str, Any], model: nn.Module, initial: dict[str, int]
) -> dict[str, Any]:
    """Return `state` without the frozen parameters that still have their `initial` checksums."""
    own = dict(model.named_parameters(remove_duplicate=False))
    frozen = {
        name: initial[name]
        for name, parameter in own.items()
        if not parameter.requires_grad and initial.get(name) == _checksum(parameter)
    }
    state = state | {"frozen": frozen}
    for key in ("model", "average"):
        if state[key]:
            state[key] = copy.copy(state[key])  # A state dict has attributes too.
            for name in frozen:
                state[key].pop(name, None)
    if not frozen:
        return state

    def name_if_frozen(tensor: Tensor) -> Tensor | str:
        names = (name for name in frozen if _is_copy(tensor, own[name]))
        return next((_COPY_OF + name for name in names), tensor)

    return state | {key: tree_map_only(Tensor, name_if_frozen, state[key]) for key in _KEEP_COPIES}


def _is_copy(tensor: Tensor, parameter: Tensor) -> bool:
    kinds = {(t.dtype, t.device, t.layout, t.requires_grad) for t in (tensor, parameter)}
    return type(tensor) is Tensor and len(kinds) == 1 and torch.equal(tensor, parameter)


def _add_frozen(state: dict[str, Any], model: nn.Module) -> None:
    own = dict(model.named_parameters(remove_duplicate=False))
    for name, checksum in state["frozen"].items():
        if name not in own or _checksum(own[name]) != checksum:
            raise CannotResume(f"the frozen parameter {name} has other values now")
    left_out = {
        name: value for name, value in model.state_dict().items() if name in state["frozen"]
    }
    for key in ("model", "average"):
        if state[key] is not None:
            state[key].update(left_out)
    originals = {_COPY_OF + name: own[name].detach() for name in state["frozen"]}

    def copy_if_named(text: str) -> Tensor | str:
        return originals[text].clone() if text in originals else text

    if originals:
        state |= {key: tree_map_only(str, copy_if_named, state[key]) for key in _KEEP_COPIES}


def save(path: Path, state: dict[str, Any], stamp: str) -> None:
    content = {"format_version": FORMAT_VERSION, "stamp": stamp, "state": state}
    write_atomically(path, _serialise(content))


def _serialise(values: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    try:
        torch.save(values, content)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(f"A checkpoint cannot hold this state ({error}). {_ADVICE}") from error
    content.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(content):
        raise InputError(f"A checkpoint cannot hold {', '.join(unsafe)}. {_ADVICE}")
    return content.getvalue()


def load(path: Path, stamp: str, experiment: Experiment) -> dict[str, Any]:
    """Return the state in today's format, on the experiment's device, or raise `CannotResume`.

    Only the archive's own checksums say that it is damaged. Any other error, such as a lack of
    memory, is raised as it is and leaves the file in place.
    """
    _check_archive(path.read_bytes())
    content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, dict) or "format_version" not in content:
        raise CannotResume("it is no checkpoint", "damaged")
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}. Upgrade stability-gap to resume from it.")
    if content["stamp"] != stamp:
        raise CannotResume("the data, the initial weights or the computation have changed since")
    device = experiment.device
    state = _migrate(content["state"], experiment)
    generators = state["rng"]
    saved_on = next((name for name in generators if name not in _HOST_GENERATORS), "cpu")
    same_kind = torch.device(saved_on).type == device.type
    if device.type != "cpu":
        content = torch.load(path, _map_location(device, same_kind), weights_only=True)
        state = _migrate(content["state"], experiment)
    state["rng"] = {name: generators[name] for name in _HOST_GENERATORS}
    if same_kind:
        state["rng"][str(device)] = generators[saved_on]
    _add_frozen(state, experiment.model)
    return state


def _migrate(state: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    state = migrate_checkpoint(state, experiment.schedule.samples, trained_places(experiment.model))
    if state["gradients"] is None:
        acts_at_switch = experiment.hooks or not experiment.settings.method.is_builtin
        if acts_at_switch and state["step"] in experiment.bounds:
            raise CannotResume("it lacks the gradients, which your code may read at the switch")
        state["gradients"] = []
    return state


def _check_archive(content: bytes) -> None:
    """torch does not look at the checksums that it writes."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if archive.testzip():
                raise CannotResume("it fails its checksum", "damaged")
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise CannotResume(f"it is cut off or damaged ({error})", "damaged") from error


def _map_location(device: torch.device, same_kind: bool) -> dict[str, str] | torch.device:
    """Map tensors to `device`. From the same kind of device, the CPU's tensors stay there."""
    if not same_kind:
        return device
    places = [device.type, *(f"{device.type}:{number}" for number in range(64))]
    return dict.fromkeys(places, str(device))
