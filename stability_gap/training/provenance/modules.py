"""Read the user's own modules, by following their import statements.

The statements are read from the source, so it does not matter what else the process has imported.
"""

import ast
import hashlib
import importlib.util
import json
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from stability_gap.runs.record import PLATFORM

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_WITH_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef)
_IMPORT_FUNCTIONS = ("import_module", "__import__")


@dataclass(frozen=True)
class ModuleFile:
    """One module's file. `digest` leaves out comments, docstrings and layout."""

    path: Path
    edited_at: float
    digest: str
    imports: tuple[str, ...]
    constants: dict[str, object]  # The numbers and texts that it assigns once, at its top level.


@dataclass
class Modules:
    """What some modules consist of. In `sources`, a module comes after those that it imports."""

    sources: dict[str, ModuleFile] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)  # Of installed packages.

    def used_by(self, name: str) -> dict[str, ModuleFile]:
        """Return a module's source, and those that it imports, directly or through others."""
        used = {}
        pending = [name]
        while pending:
            if (current := pending.pop()) in self.sources and current not in used:
                used[current] = self.sources[current]
                pending += used[current].imports
        return used

    def digest_of(self, name: str) -> str:
        digests = "".join(source.digest for source in self.used_by(name).values())
        return hashlib.sha256(digests.encode()).hexdigest()


def read_modules(names: Iterable[str], known: dict[str, ModuleFile]) -> Modules:
    """Read the user's modules among `names`, and all that they import. Nothing is imported.

    Those in `known` are not read again, and the others are added to it.
    """
    found = Modules()
    visited = set()

    def visit(name: str) -> None:
        if name in visited:
            return
        visited.add(name)
        is_own, versions = _classify(name)
        found.versions |= versions
        if is_own and (source := known.get(name) or _read(name)):
            known[name] = source
            for imported in source.imports:
                visit(imported)
            found.sources[name] = source

    for name in sorted(names):
        for module in _with_parents(name):
            visit(module)
    return found


def is_library(name: str) -> bool:
    """Say whether a module is installed or ours, and so neither a notebook nor the user's file."""
    return name != "__main__" and _find(name) is not None and not _classify(name)[0]


def has_file(name: str) -> bool:
    """Say whether a module can be read from a file. A notebook or the main script cannot."""
    return _file(_find(name)) is not None


def _with_parents(name: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`, since importing that runs all three."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _find(name: str) -> ModuleSpec | None:
    """Find a module as `import` would, but without running its parents."""
    if name == "__main__" or not all(name.split(".")):
        return None
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, last = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    package = _find(parent)
    folders = package and package.submodule_search_locations
    return PathFinder.find_spec(last, list(folders)) if folders else None


def _file(spec: ModuleSpec | None) -> Path | None:
    if spec and spec.has_location and spec.origin and Path(spec.origin).is_file():
        return Path(spec.origin)
    return None


def _classify(name: str) -> tuple[bool, dict[str, str]]:
    """Return whether a module is the user's own, and the version of its package if it has one."""
    package = name.partition(".")[0]
    if package.replace("_", "-") in PLATFORM or not (spec := _find(package)):
        return False, {}
    place = next(iter(spec.submodule_search_locations or ()), None) or _file(spec)
    return _classify_package(package, Path(place).resolve().parent) if place else (False, {})


@cache
def _classify_package(package: str, folder: Path) -> tuple[bool, dict[str, str]]:
    is_installed = not _INSTALL_FOLDERS.isdisjoint(folder.parts)
    if not is_installed and folder.is_relative_to(_STANDARD_LIBRARY):
        return False, {}
    found = list(metadata.distributions(name=package, path=[str(folder)]))
    if is_installed and not found:  # Such as PIL, whose package is Pillow.
        found = [metadata.distribution(name) for name in _package_names().get(package, ())]
    versions = {}
    for distribution in found:
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if "dir_info" in origin and "conda" not in (distribution.read_text("INSTALLER") or ""):
            return True, {}  # After `pip install .`, the version need not follow the code.
        commit = origin.get("vcs_info", {}).get("commit_id", "")[:12]
        name = re.sub(r"[-_.]+", "-", distribution.name).lower()
        versions[name] = f"{distribution.version}@{commit}" if commit else distribution.version
    return not (is_installed and found), versions


_package_names = cache(metadata.packages_distributions)  # It reads every package's list of files.


def _read(name: str) -> ModuleFile | None:
    if not (path := _file(_find(name))):
        return None
    edited_at = path.stat().st_mtime
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    return ModuleFile(path, edited_at, *_parse(path.read_bytes(), package))


@cache
def _parse(content: bytes, package: str) -> tuple[str, tuple[str, ...], dict[str, object]]:
    """Return a file's digest, the modules that it imports, and its constants."""
    try:
        tree = _without_inert_parts(ast.parse(content))
    except (SyntaxError, ValueError):  # A compiled module, or one whose import will say what fails.
        return hashlib.sha256(content).hexdigest(), (), {}
    digest = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()
    imports = [module for found in _imports(tree, package) for module in _with_parents(found)]
    return digest, tuple(imports), _constants(tree)


def _without_inert_parts(tree: ast.Module) -> ast.Module:
    """Drop the docstrings, and the block that runs only if the file is the main script."""
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            node.body = [ast.Pass()]
    for part in ast.walk(tree):
        if isinstance(part, _WITH_DOCSTRING) and ast.get_docstring(part):
            del part.body[0]
    return tree


def _constants(tree: ast.Module) -> dict[str, object]:
    assignments: Counter[str] = Counter()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assignments[node.id] += 1
    constants: dict[str, object] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign(
                [ast.Name(name)], ast.Constant(int() | float() | str() as value)
            ) | ast.AnnAssign(
                ast.Name(name), _, ast.Constant(int() | float() | str() as value)
            ) if assignments[name] == 1:
                constants[name] = value
    return constants


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield what may be a module among all that is imported, inside functions too."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = _absolute("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(
                ast.Name(called) | ast.Attribute(_, called), [ast.Constant(str(text)), *_]
            ):
                if called in _IMPORT_FUNCTIONS:
                    yield _absolute(text, package)


def _absolute(name: str, package: str) -> str:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        return ""
