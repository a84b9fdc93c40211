"""Imports what a manifest names as `module:attribute`. No torch here."""

import asyncio
import bdb
import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from rljob_api.errors import UserError, suggest
from rljob_worker.runtime.pinned_code import pin_imports, pin_later_imports, spec_of_file

_WORKER_FOLDER = os.path.dirname(os.path.dirname(__file__))
_MAX_TRACEBACK_LENGTH = 16000


def load_attribute(reference: str, field: str) -> Any:
    """The module is looked for in the working directory first, and may be given as the path of a .py file."""
    module_name, _, attribute = reference.rpartition(":")
    _search(os.getcwd())
    pin_imports()
    try:
        found: Any = _import_file(module_name) if module_name.endswith(".py") else importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise UserError(f"{field}: {_explain_import(module_name, error)}", "InvalidUserCode") from None
    pin_later_imports()
    for name in attribute.split("."):
        if not hasattr(found, name):
            offered = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            fix = suggest(name, offered) if offered else "Define it there."
            raise UserError(f"{field}: {module_name} has no `{attribute}`. {fix}", "InvalidUserCode")
        found = getattr(found, name)
    return found


def describe_error(error: BaseException) -> str:
    """One line for an exception in a user's code, with the last place that it passed outside of libraries."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<", _WORKER_FOLDER, os.path.dirname(os.__file__)))
    ]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    if isinstance(error, bdb.BdbQuit):
        return f"it reached a breakpoint{place}, which only `rljob score` and `rljob sample` stop at"
    return f"{type(error).__name__}: {str(error)[:500]}{place}"


def own_traceback(error: BaseException) -> str:
    """An exception's traceback from where it left our code."""
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename.startswith((_WORKER_FOLDER, os.path.dirname(asyncio.__file__))):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start))[-_MAX_TRACEBACK_LENGTH:].rstrip()


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()


def _import_file(name: str) -> ModuleType:
    path = Path(name).absolute()
    # A name of its own, since files called reward.py or math.py must not meet other modules of that name.
    unique = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if unique not in sys.modules:
        spec = spec_of_file(unique, os.path.abspath(path))
        if spec is None or spec.loader is None:
            raise ModuleNotFoundError(name=name)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[unique] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[unique]
            raise
    return sys.modules[unique]


def _explain_import(module_name: str, error: BaseException) -> str:
    if not isinstance(error, ModuleNotFoundError):
        return f"importing {module_name} raised {describe_error(error)}"
    if f"{module_name}.".startswith(f"{error.name}."):
        file = module_name if module_name.endswith(".py") else f"{module_name.replace('.', '/')}.py"
        return f"there is no {file}. Put it beside the manifest, or in a ConfigMap that spec.files names."
    return f"{module_name} imports `{error.name}`, which is not installed. Install it, or add it to spec.image."
