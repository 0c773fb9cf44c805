"""Run a model in place without leaving a trace on it, or on any global random state.

`isolated` is the one way to do that. `copy.deepcopy` is no substitute: it doubles the memory,
fails on pruned models, and leaves hooks and patched methods pointing at the original.

The contract for a model: its state lives in buffers, in its modules' attributes (numbers, tensors,
random generators, and lists, dicts and sets of them), or in what its hooks have captured. Global
variables are not restored. Nor are writes into a parameter, so pass copies of such as `weights`.
"""

import copy
import operator
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Weights = Sequence[tuple[Tensor, Tensor]]  # A model's tensors, each with other values for it.
Generator = torch.Generator | np.random.Generator | random.Random
Value = TypeVar("Value")
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)


def get_rng_state(devices: Iterable[torch.device] = ()) -> dict[str, Any]:
    """Return Python's, NumPy's and torch's global random states, as plain values and tensors."""
    name, key, *rest = np.random.get_state()
    on_devices = {
        str(device): torch.get_device_module(device).get_rng_state(device)
        for device in set(devices)
        if device.type not in ("cpu", "meta")
    }
    numpy = (name, torch.from_numpy(np.asarray(key, np.int64)), *rest)
    return {"python": random.getstate(), "numpy": numpy, "cpu": torch.get_rng_state(), **on_devices}


def set_rng_state(state: dict[str, Any]) -> None:
    name, key, *rest = state["numpy"]
    np.random.set_state((name, key.cpu().numpy().astype(np.uint32), *rest))
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"].cpu())
    for device in map(torch.device, state.keys() - {"python", "numpy", "cpu"}):
        module = torch.get_device_module(device)
        wanted = state[str(device)].cpu()
        # Setting a GPU's state, even to what it is, restarts the dropout of cuDNN's RNNs.
        if not torch.equal(module.get_rng_state(device), wanted):
            module.set_rng_state(wanted, device)


@contextmanager
def preserve_rng_state(
    devices: Iterable[torch.device] = (), generators: Iterable[Generator] = ()
) -> Iterator[None]:
    """Restore the global random states, and those of `generators`."""
    with ExitStack() as stack:
        stack.callback(set_rng_state, get_rng_state(devices))
        for generator in generators:
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
            elif isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
            else:
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
        yield


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Seed the global generators for a while: Python's, NumPy's, the CPU's and those of `devices`.

    `torch.manual_seed` would seed every GPU, also those that are not restored afterwards.
    """
    devices = {device for device in devices if device.type not in ("cpu", "meta")}
    with preserve_rng_state(devices):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for device in devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def seed_global_rngs(seed: int) -> None:
    """Seed torch's generators, and Python's and NumPy's for users' own code."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def copied(model: nn.Module) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors(model)]


def with_copies(originals: Iterable[Tensor]) -> Weights:
    """Pair each tensor with a copy of its present values."""
    return [(tensor, tensor.detach().clone()) for tensor in originals]


@contextmanager
def swapped(weights: Weights) -> Iterator[None]:
    """Give each tensor its other values, and afterwards its own. Nothing is copied."""
    originals = [tensor.data for tensor, _ in weights]
    try:
        for tensor, values in weights:
            tensor.data = values
        yield
    finally:
        for (tensor, _), original in zip(weights, originals, strict=True):
            tensor.data = original


@contextmanager
def isolated(model: nn.Module, weights: Weights = (), undo_hooks: bool = True) -> Iterator[None]:
    """Give `model` the `weights` for the block, and afterwards undo all that the block did to it.

    Only what a forward pass may write into is copied, and not the parameters. Lazy layers keep the
    weights that they make.

    Args:
        model: The model, which may be in training.
        weights: Other values for some of its tensors.
        undo_hooks: Whether to undo what its hooks and patched methods write outside the model too.
    """
    attributes = Attributes(model, undo_hooks)
    parameters = [parameter for parameter in model.parameters() if not is_lazy(parameter)]
    devices = {tensor.device for tensor in tensors(model)}
    with ExitStack() as stack:
        for module in model.modules():  # `attributes` misses those of lazy and scripted modules.
            stack.callback(setattr, module, "training", module.training)
            if isinstance(module, torch.jit.ScriptModule):
                for name, buffer in module.named_buffers(recurse=False):
                    stack.callback(setattr, module, name, buffer)
        stack.callback(attributes.restore)
        for parameter in parameters:
            stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        stack.enter_context(swapped([(p, p.data) for p in parameters if type(p) is nn.Parameter]))
        stack.enter_context(swapped(weights))
        stack.enter_context(swapped(with_copies(attributes.written_tensors)))
        stack.enter_context(preserve_rng_state(devices, attributes.generators))
        # Autocast's cache holds each weight as it was when the autocast block first used it.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextmanager
def evaluating(model: nn.Module, weights: Weights = ()) -> Iterator[None]:
    """Isolate `model` for a pass that is part of the training, such as a teacher's.

    Every layer is in eval mode, but the model's own `eval()` is not called: a LoRA layer would
    merge its weights, and have no gradient any more.
    """
    with isolated(model, weights, undo_hooks=False), torch.no_grad():
        for module in model.modules():
            module.training = False
        _keep_rnns_differentiable(model)
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Within `isolated`, put the model into eval mode by its own `eval()`, without gradients."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if any(map(_has_own_modes, model.modules())):
            stack.enter_context(_after_own_eval(model))
        else:
            for module in model.modules():
                module.training = False
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                # Its own forward broadcasts the buffers, which the other ranks do not expect.
                vars(module)["forward"] = module.module
        _keep_rnns_differentiable(model)
        yield


def _keep_rnns_differentiable(model: nn.Module) -> None:
    """Within `isolated`, let an RNN avoid cuDNN, which gives no gradient in eval mode."""

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cudnn = torch.backends.cudnn
        with ExitStack() as stack:
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = cudnn.enabled and not torch.is_grad_enabled()
            return original(*args, **kwargs)

    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["forward"] = partial(forward, module.forward)


def _has_own_modes(module: nn.Module) -> bool:
    kind = type(module)
    is_patched = "train" in vars(module) or "eval" in vars(module)
    if isinstance(module, torch.fx.GraphModule):  # Those of `torch.export` only raise an error.
        is_patched = False
    return is_patched or kind.train is not nn.Module.train or kind.eval is not nn.Module.eval


@contextmanager
def _after_own_eval(model: nn.Module) -> Iterator[None]:
    """Call `eval()`, and `train(mode)` afterwards, and undo what both write into tensors.

    A LoRA layer adds its update to the weight and subtracts it again, which rounds.
    """
    modes = {module: module.training for module in model.modules()}
    writes = UndoableWrites()
    try:
        with writes:
            model.eval()
        yield
    finally:
        with writes:
            for module in filter(_has_own_modes, modes):  # Outer modules come first.
                if module.training != modes[module]:
                    module.train(modes[module])
        writes.undo()


class Attributes:
    """The attributes of a model's modules at one moment, without the values of their tensors.

    A module keeps its layers, parameters, buffers and hooks in dicts, so these are among them.
    With `captured`, so is all that its containers, hooks and patched methods hold.
    """

    def __init__(self, model: nn.Module, captured: bool = False) -> None:
        modules = [module for module in model.modules() if not _is_uninitialised(module)]
        self.written_tensors: list[Tensor] = []  # Those that a forward pass may write into.
        self.generators: list[Generator] = []
        self._classes = [(module, type(module)) for module in modules]
        self._contents: list[tuple[Any, Any]] = []  # Each container or variable, with its content.
        self._captured = captured
        self._seen: set[int] = set()
        for module in modules:
            for value in [vars(module), *vars(module).values(), *module.buffers(recurse=False)]:
                self._keep(value)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                self.written_tensors.append(module.weight)  # It shortens the rows that it reads.

    def restore(self) -> None:
        """Give the modules these attributes."""
        _put_back(self._classes, self._contents)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the modules these attributes, and afterwards the ones that they had."""
        classes = [(module, type(module)) for module, _ in self._classes]
        with ExitStack() as stack:
            stack.callback(_put_back, classes, [])
            stack.enter_context(contents_preserved(holder for holder, _ in self._contents))
            self.restore()
            yield

    def _keep(self, value: Any) -> None:
        if type(value) in (bool, int, float, str, NoneType) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if type(value) in _CONTAINERS:
            self._contents.append((value, value.copy()))
        elif isinstance(value, Tensor):
            is_fixed = isinstance(value, nn.Parameter) or value.is_inference()
            if not is_fixed and value.grad_fn is None:
                self.written_tensors.append(value)
        elif isinstance(value, Generator):
            self.generators.append(value)
        elif isinstance(value, CellType):
            with suppress(ValueError):  # The variable has no value yet.
                self._contents.append((value, value.cell_contents))
        if self._captured:
            for held in _held_by(value):
                self._keep(held)


def _held_by(value: Any) -> list[Any]:
    """Return a container's items, or what a function has captured and its attributes."""
    if type(value) in (*_CONTAINERS, tuple):
        return list(value.values() if isinstance(value, dict) else value)
    held: list[Any] = []
    if isinstance(value, FunctionType):
        keywords = value.__kwdefaults__ or {}
        held = [*(value.__closure__ or ()), *(value.__defaults__ or ()), *keywords.values()]
    elif isinstance(value, CellType):
        with suppress(ValueError):
            held = [value.cell_contents]
    elif isinstance(value, partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        held = [value.__self__]
    elif callable(value) and not isinstance(value, nn.Module):
        held = [value]
    objects = [item for item in held if not isinstance(item, type | ModuleType | Tensor)]
    return held + [vars(item) for item in objects if hasattr(item, "__dict__")]


def _is_uninitialised(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and any(map(is_lazy, tensors(module)))


@contextmanager
def contents_preserved(holders: Iterable[Any]) -> Iterator[None]:
    """Give each dict, list, set or captured variable its present content back afterwards."""
    contents = [(h, h.cell_contents if isinstance(h, CellType) else h.copy()) for h in holders]
    try:
        yield
    finally:
        _put_back([], contents)


def _put_back(classes: list[tuple[nn.Module, Any]], contents: list[tuple[Any, Any]]) -> None:
    for module, kind in classes:
        if type(module) is not kind:  # A parametrization gives its module another class.
            module.__class__ = kind
    for holder, content in contents:  # In place, since a hook may hold the same container.
        if isinstance(holder, CellType):
            holder.cell_contents = content
        elif (holder or content) and not _has_content(holder, content):
            holder.clear()
            if isinstance(holder, list | deque):
                holder.extend(content)
            else:
                holder.update(content)


def _has_content(container: Any, content: Any) -> bool:
    if len(container) != len(content) or not all(map(operator.is_, container, content)):
        return False
    is_dict = isinstance(container, dict)
    return not is_dict or all(map(operator.is_, container.values(), content.values()))


class Snapshot:
    """What a model's output depends on: its attributes, weights, precision and random states.

    With `only_trained`, frozen parameters are not copied, so they must not change meanwhile.
    """

    def __init__(self, model: nn.Module, only_trained: bool = False) -> None:
        self._attributes = Attributes(model)
        kept = [p for p in model.parameters() if p.requires_grad or not only_trained]
        self._weights = with_copies([*kept, *model.buffers()])
        self._devices = {tensor.device for tensor in tensors(model)}
        self._rng_state = get_rng_state(self._devices)
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self._devices)}
            if torch.amp.is_autocast_available(kind)
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Make the model what it was at the snapshot, and afterwards what it is now."""
        weights = [(tensor, values.clone()) for tensor, values in self._weights]
        with ExitStack() as stack:
            stack.enter_context(self._attributes.restored())
            stack.enter_context(swapped(weights))
            stack.enter_context(preserve_rng_state(self._devices))
            set_rng_state(self._rng_state)
            for kind, (dtype, enabled) in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield

    def apply(self) -> None:
        """Give the model the attributes and weights of the snapshot for good."""
        self._attributes.restore()
        for tensor, values in self._weights:
            tensor.data = values


class UndoableWrites(TorchDispatchMode):
    """Copy each tensor before an operation writes into it, so that no other has to be copied.

    With `only`, writes count only if they go to the memory of one of these tensors.
    """

    def __init__(self, only: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self._watched = None if only is None else set(map(_memory_of, only))
        self._before: list[tuple[Tensor, Tensor]] = []

    @property
    def count(self) -> int:
        """The number of writes that have not been undone."""
        return len(self._before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(argument.name)
                for tensor in filter(torch.is_tensor, tree_leaves(given)):
                    if self._watched is None or _memory_of(tensor) in self._watched:
                        self._before.append((tensor.detach(), tensor.clone()))
        return func(*args, **kwargs)

    def undo(self) -> None:
        while self._before:
            tensor, values = self._before.pop()
            tensor.data.copy_(values)


def _memory_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def are_equal(first: Any, second: Any) -> bool:
    """Compare tensors, numbers and containers of them. Anything else counts as different."""
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    except (AssertionError, TypeError):
        return False
    return True


def deep_copy(value: Value, memo: dict[int, Any]) -> Value:
    """Copy as `copy.deepcopy` does, which by itself refuses a tensor that has a history."""
    with _DetachComputedTensors():
        return copy.deepcopy(value, memo)


class _DetachComputedTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
