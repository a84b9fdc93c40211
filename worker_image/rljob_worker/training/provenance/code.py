"""Finds the files of a job's own code without running any of it. No torch here."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from rljob_api.spec import RLJobSpec
from rljob_worker.weights.inventory import describe_file


def code_files(spec: RLJobSpec) -> list[Path]:
    """The modules that the spec names, and those that they import. Of an installed package, only the one named."""
    named = [
        spec.algorithm.name if spec.algorithm.is_custom else None,
        *(reward.function for reward in spec.rewards),
        *(spec.hooks.before_step, spec.hooks.after_step, spec.evaluation.post_process),
        spec.replay.select if spec.replay else None,
        *(spec.agent.code if spec.agent else ()),
    ]
    everywhere = [Path(), *map(Path, sys.path)]
    own_roots = [root for root in everywhere if not _is_installed(root)]
    found: dict[Path, None] = {}
    for module in (reference.rpartition(":")[0] for reference in named if reference):
        is_path = module.endswith(".py")
        waiting = [Path(module)] if is_path else _files_of(module, everywhere)
        roots = [*own_roots, Path(module).parent] if is_path else own_roots
        while waiting:
            file = _shortened(waiting.pop())
            if file not in found and file.is_file():
                found[file] = None
                waiting += () if _is_installed(file) else _imported_by(file, roots)
    return sorted(found)


def code_identity(files: Iterable[Path]) -> dict[str, str]:
    return {str(file): describe_file(file).xxh3_128 for file in files if file.is_file()}


def _files_of(module: str, roots: list[Path]) -> list[Path]:
    """What importing it runs: the `__init__.py` of each package on the way, and the module."""
    parts = module.split(".")
    for root in roots:
        stems = [root.joinpath(*parts[: count + 1]) for count in range(len(parts))]
        candidates = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
        if files := [file for file in candidates if os.path.isfile(file)]:
            return files
    return []


def _imported_by(file: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # importing it will say what is wrong
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = (node.module, node.level) if isinstance(node, ast.ImportFrom) else (None, 0)
            within = [file.parent.joinpath(*[".."] * (level - 1))] if level else roots
            for alias in node.names:
                module = ".".join(filter(None, (package, alias.name)))
                # RLJob itself goes by its version, also when it runs from a clone.
                if level or not module.startswith(("rljob_api", "rljob_worker")):
                    yield from _files_of(module, within)


def _is_installed(path: Path) -> bool:
    path = path.absolute()
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def _shortened(file: Path) -> Path:
    """The working directory differs from one attempt to the next, and between a laptop and a pod."""
    file = Path(os.path.normpath(file))
    return file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
