"""Digest the classes and functions that a notebook or the main script defines, as they are now.

A notebook has no file, and most of a script is no part of the run. The digest therefore covers
what a target reaches: its bytecode, its bases, and the variables that it reads, with their values.
"""

import copyreg
import dis
import hashlib
import os
import pickle
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from stability_gap.training.provenance.modules import has_file, is_library

Variable = tuple[Hashable, str]  # A class or the name of a module, and a name within that.

# A run may change a variable, as a hook does that appends to a list. That is no edit, so this maps
# a variable and its digest after a run to its digest before.
_before_run: dict[tuple[Variable, str], str | None] = {}


class LiveCode:
    """The `digest` of `targets`, and the `modules` that they take anything from."""

    def __init__(self, targets: Iterable[Any], earlier: "LiveCode | None" = None) -> None:
        self.modules: set[str] = set()
        self._targets = list(targets)
        self._earlier = earlier
        self._variables: dict[Variable, str | None] = {}
        self._digests: dict[int, tuple[Any, str]] = {}  # Holding an object keeps its id in use.
        self._is_in_library_object = False
        self.digest = self._digest(self._targets)

    def ignore_changes_by_run(self) -> None:
        """Let the variables, as a run has left them, count as they were when this was made."""
        LiveCode(self._targets, earlier=self)

    def _variable(self, variable: Variable, value: Any) -> str | None:
        found = self._digest(value)
        digest = _before_run.get((variable, found), found)
        if self._earlier and digest != self._earlier._variables.get(variable):
            digest = _before_run[variable, found] = self._earlier._variables.get(variable)
        self._variables[variable] = digest
        return digest

    def _named(self, owner: Hashable, values: dict[str, Any]) -> list[tuple[str, str]]:
        digests = ((name, self._variable((owner, name), values[name])) for name in sorted(values))
        return [(name, digest) for name, digest in digests if digest]

    def _digest(self, value: Any) -> str:
        if isinstance(value, str):
            return repr(_without_location(value))
        if type(value) in (type(None), bool, int, float, complex):
            return repr(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "itself"
            description = repr(self._describe(value)).encode()
            self._digests[id(value)] = value, hashlib.sha256(description).hexdigest()
        return self._digests[id(value)][1]

    def _describe(self, value: Any) -> Any:
        """Return text, or lists of text, that differ wherever the value may act otherwise."""
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(self._digest, value)]
        if type(value) is dict:
            return [(self._digest(key), self._digest(item)) for key, item in value.items()]
        match value:
            case bytes():
                return hashlib.sha256(value).hexdigest()
            case set() | frozenset():
                return sorted(map(self._digest, value))
            case os.PathLike():
                return self._digest(os.fspath(value))
            case torch.Tensor():
                flat = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
                return [
                    str(value.dtype),
                    value.shape,
                    hashlib.sha256(flat.numpy().data).hexdigest(),
                ]
            case np.ndarray() if not value.dtype.hasobject:
                return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
            case ModuleType():
                self.modules.add(value.__name__)
                return value.__name__
            case CodeType():
                layout = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
                return [value.co_code, value.co_names, layout, self._digest(value.co_consts)]
            case type():
                return self._describe_class(value)
            case FunctionType():
                return self._describe_function(value)
            case MethodType():
                return self._digest([value.__func__, value.__self__])
            case property():
                return self._digest([value.fget, value.fset])
            case cached_property():
                return self._digest(value.func)
        if callable(value) or isinstance(value, classmethod):  # Such as `functools.cache` gives.
            with suppress(AttributeError):
                return self._digest([type(value), value.__wrapped__])
        return self._describe_object(value)

    def _describe_class(self, kind: type) -> Any:
        self.modules.add(kind.__module__)
        if is_library(kind.__module__):
            return kind.__qualname__
        members = {
            name: member
            for name, member in vars(kind).items()
            if callable(member) or not name.startswith(("__", "_abc_"))  # Python's own records.
        }
        return [kind.__qualname__, self._digest(kind.__bases__), self._named(kind, members)]

    def _describe_function(self, function: FunctionType) -> Any:
        module = function.__globals__.get("__name__", "")
        code = function.__code__
        self.modules.add(module)
        captured = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                captured[name] = cell.cell_contents
        parts = [code.co_qualname, self._named(function, captured)]
        if is_library(module):
            return parts
        parts.append(self._digest([code, function.__defaults__, function.__kwdefaults__]))
        if not has_file(module):  # Otherwise the digest of that file covers what it reads.
            parts.append(self._named(module, self._globals_read(function)))
        return parts

    def _globals_read(self, function: FunctionType) -> dict[str, Any]:
        """Return the globals that a function reads, and note the modules that it imports."""
        read = {}
        path = ""
        for instruction in _instructions(function.__code__):
            operation = instruction.opname
            name = instruction.argval
            if operation in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                value = read[name] = function.__globals__[name]
                path = value.__name__ if isinstance(value, ModuleType) else ""
            elif operation in ("LOAD_ATTR", "LOAD_METHOD") and path:  # It may be a submodule.
                path = f"{path}.{name}"
            elif operation == "IMPORT_NAME":
                path = imported = name
            elif operation == "IMPORT_FROM":
                path = f"{imported}.{name}"
            else:
                path = ""
            if path:
                self.modules.add(path)
        return read

    def _describe_object(self, value: Any) -> Any:
        """Describe an object as pickle would.

        A library's object that holds a lock or an open file, as a logger does, counts only by its
        class: its state is no input, and never the same twice.
        """
        was_inside = self._is_in_library_object
        self._is_in_library_object = is_library(type(value).__module__)
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
            return [self._digest(list(p) if isinstance(p, Iterator) else p) for p in parts]
        except (TypeError, ValueError, RuntimeError, pickle.PickleError):
            if was_inside:
                raise
            return self._digest(type(value))
        finally:
            self._is_in_library_object = was_inside


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _without_location(text: str) -> str:
    """Make a path relative that starts at the script's folder, or at the notebook's."""
    if not os.path.isabs(text):
        return text
    script = getattr(sys.modules["__main__"], "__file__", "notebook")
    return text.removeprefix(os.path.dirname(os.path.abspath(script)))
