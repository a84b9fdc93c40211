"""Keeps the user's code as it was first read, so that every process of an attempt runs the same version.

Modules keep their own paths. Only their text comes from here, and is handed on to the processes that start later.
"""

import ast
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

Sources = dict[str, str]  # by absolute path

_OWN_PACKAGES = ("rljob", "rljob_api", "rljob_worker")
_sources: Sources = {}


def pinned() -> Sources:
    return dict(_sources)


def pin(sources: Mapping[str, str], replace: bool = False) -> None:
    """Takes over what another process has read."""
    _sources.update(sources if replace else {**sources, **_sources})


def edited() -> list[str]:
    """The files that are no longer what was read."""

    def differs(path: str) -> bool:
        try:
            return _read(path) != _sources[path]
        except (OSError, ValueError, SyntaxError):
            return True

    return list(filter(differs, pinned()))


def pin_imports() -> None:
    """From now on, this process imports the user's modules from their pinned text."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def spec_of_file(name: str, path: str) -> ModuleSpec | None:
    if path not in _sources and not os.path.isfile(path):
        return None
    return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path))


def pin_later_imports() -> None:
    """Reads ahead what the pinned files import inside their functions, which may first happen hours from now."""
    done: set[str] = set()
    while waiting := _sources.keys() - done:
        for path in waiting:
            done.add(path)
            with suppress(SyntaxError, ValueError, OSError):  # the import itself will say so
                for folders, name in _imports(path):
                    _pin_module(folders, name)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never from a .pyc file, which stands for whatever is on disk."""
        return compile(_source(self.path), self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        found = PathFinder.find_spec(name, path, target)
        if found is None or found.origin is None:  # it may have been moved away
            stems = (os.path.join(folder, name.rpartition(".")[2]) for folder in (sys.path if path is None else path))
            files = (os.path.abspath(stem + end) for stem in stems for end in ("/__init__.py", ".py"))
            return next((spec_of_file(name, file) for file in files if file in _sources), found)
        return spec_of_file(name, os.path.abspath(found.origin)) if _is_users(found) else found


def _source(path: str) -> str:
    if path not in _sources:
        _sources[path] = _read(path)
    return _sources[path]


def _read(path: str) -> str:
    return importlib.util.decode_source(Path(path).read_bytes())


def _is_users(spec: ModuleSpec) -> bool:
    if type(spec.loader) is not SourceFileLoader or spec.name.partition(".")[0] in _OWN_PACKAGES:
        return False
    depth = spec.name.count(".") + (spec.submodule_search_locations is not None)
    root = str(Path(str(spec.origin)).parents[depth])
    return root == os.getcwd() or not _holds_libraries(root)


@functools.cache
def _holds_libraries(folder: str) -> bool:
    known = folder == os.path.dirname(os.__file__) or {"site-packages", "dist-packages"} & set(Path(folder).parts)
    return bool(known) or any(Path(folder).glob("*.dist-info"))


def _imports(path: str) -> Iterator[tuple[list[str] | None, str]]:
    """Each name that may be a module, with the folder that it is relative to."""
    for node in ast.walk(ast.parse(_sources[path])):
        if isinstance(node, ast.Import):
            yield from ((None, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            folders = (
                [str(parent) for parent in Path(path).parents][node.level - 1 : node.level] if node.level else None
            )
            yield from ((folders, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def _pin_module(folders: list[str] | None, name: str) -> None:
    for part in name.split("."):
        found = PathFinder.find_spec(part, folders)
        if found is None or (found.origin and not _is_users(found)):
            return
        if found.origin:
            _source(os.path.abspath(found.origin))
        folders = [
            inner
            for folder in (sys.path if folders is None else folders)
            if os.path.isdir(inner := os.path.join(folder, part))
        ]
