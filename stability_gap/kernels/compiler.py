"""Compilation with a cache on disk, where the disk allows one."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


class _OptionalCache(FunctionCache):
    """A full disk or a damaged cache file costs a compilation, not the run."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling a cut-off file can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def kernel(signature: str, reorder: bool = False) -> Callable[[Function], Function]:
    """Compile for one signature, free of the GIL. `reorder` lets sums run in any order."""

    def decorate(function: Function) -> Function:
        compiled = njit(nogil=True, fastmath={"reassoc", "contract"} if reorder else False)(
            function
        )
        with suppress(RuntimeError):  # No folder that Numba would cache in is writable.
            compiled._cache = _OptionalCache(function)
        compiled.compile(signature)
        compiled.disable_compile()
        return cast(Function, compiled)

    return decorate
