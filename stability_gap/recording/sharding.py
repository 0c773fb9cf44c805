"""What it takes to evaluate a model that FSDP2 has sharded, and to keep its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import distributed, nn

from stability_gap.errors import InputError
from stability_gap.recording.ranks import Ranks
from stability_gap.utils.isolation import Snapshot, Weights, with_copies


def is_shard(tensor: Any) -> bool:
    """Recognise a `DTensor` without importing its module, which is slow."""
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """Return what this rank holds of a tensor."""
    return tensor.to_local() if is_shard(tensor) else tensor


def sharded_modules(model: nn.Module) -> list[Any]:
    """Return the modules that `fully_shard` was applied to."""
    return [module for module in model.modules() if hasattr(module, "set_reshard_after_backward")]


def refuse_other_sharding(model: nn.Module) -> None:
    """Raise `InputError` for a model that is spread over processes by anything but FSDP2."""
    kinds = (type(module).__name__ for module in model.modules())
    is_other = any(kind.endswith("FullyShardedDataParallel") for kind in kinds)
    has_fsdp2 = bool(sharded_modules(model))
    for parameter in model.parameters():
        is_other |= hasattr(parameter, "ds_id")
        if is_shard(parameter):
            shard: Any = parameter
            spans_all_ranks = shard.device_mesh.size() == distributed.get_world_size()
            has_one_axis = all(place.is_replicate() for place in shard.placements[:-1])
            is_other |= not (has_fsdp2 and spans_all_ranks and has_one_axis)
    if is_other:
        raise InputError(
            "The model is sharded by FSDP1, DeepSpeed or tensor parallelism, which the recorder "
            "cannot evaluate. It serves one device, DDP, and FSDP2 (fully_shard) over all ranks."
        )


def reshard(model: nn.Module) -> None:
    """Free the whole parameters that a forward pass leaves in place for its backward pass."""
    for module in sharded_modules(model):
        module.reshard()


@contextmanager
def in_step(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Let the ranks meet before each sharded module runs, and reshard the model afterwards.

    Such a module gathers its parameters from all ranks, and would wait for one that has failed.
    """
    running: list[Any] = []

    def before(module: nn.Module, inputs: Any) -> None:
        ranks.exchange("a sharded layer")
        running.append(module)

    with ExitStack() as stack:
        stack.callback(reshard, model)
        for module in sharded_modules(model):
            stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
            stack.enter_context(module.register_forward_hook(lambda done, *_: running.remove(done)))
        try:
            yield
        finally:
            if running and hasattr(running[0], "reset_iter_state"):  # A forward pass broke off.
                running[0].reset_iter_state()


class ShardedSnapshot(Snapshot):
    """A snapshot that writes into the shards. FSDP2 would not notice if they were swapped."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._shards = [pair for pair in self._weights if is_shard(pair[0])]
        self._weights = [pair for pair in self._weights if not is_shard(pair[0])]

    @contextmanager
    def restored(self) -> Iterator[None]:
        present = with_copies(shard for shard, _ in self._shards)
        try:
            _write(self._shards)
            with super().restored():
                yield
        finally:
            _write(present)


@torch.no_grad()
def _write(weights: Weights) -> None:
    for tensor, values in weights:
        tensor.copy_(values)


def gathered(weights: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Return a state dict with whole tensors on rank 0. All ranks must call this."""
    whole = {}
    for name, value in weights.items():
        value = value.full_tensor().cpu() if is_shard(value) else value
        if ranks.rank == 0:
            whole[name] = value
    return whole


def sharded_like(own: Any, whole: Any) -> Any:
    """Return this rank's shard of a whole tensor, if the model's `own` tensor is a shard."""
    if not is_shard(own):
        return whole
    return distributed.tensor.distribute_tensor(whole, own.device_mesh, own.placements)
