"""Runs in the sandbox: a completion's code, then a row's tests. It prints a secret only if the tests reach their end.

An exit code would prove nothing, since the code can exit with 0 at any time.
"""

import ast
import importlib.util
import json
import os
import sys
import types

_SOLUTION, _TESTS = "solution", "tests"
_EXITS = {"sys.exit", "exit", "quit", "unittest.main"}


def main() -> None:
    request, report = json.load(sys.stdin), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or the code could read the request again
    tests = ast.parse(request["tests"])
    if missing := _missing_module(tests):
        os.write(report, f"{request['secret']} {missing}".encode())
        return
    # As a module, so that what it keeps under `if __name__ == "__main__"` does not run.
    module = sys.modules[_SOLUTION] = types.ModuleType(_SOLUTION)
    exec(compile(request["code"], _SOLUTION, "exec"), vars(module))
    module.__name__, sys.modules["__main__"] = "__main__", module
    if "unittest" in request["tests"]:
        _run_with_unittest(tests, module, may_skip="skip" in request["tests"].lower())
    else:
        _run(tests, module)
    os.write(report, request["secret"].encode())
    os._exit(0)  # without waiting for the code's threads


def _missing_module(tests: ast.Module) -> str | None:
    names = [alias.name for node in tests.body if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in tests.body if isinstance(node, ast.ImportFrom) and node.module]
    packages = {name.partition(".")[0] for name in names} - {_SOLUTION, "__main__"}
    return next((name for name in sorted(packages) if importlib.util.find_spec(name) is None), None)


def _run(tests: ast.Module, module: types.ModuleType) -> None:
    try:
        exec(compile(tests, _TESTS, "exec"), vars(module))
    except SystemExit as ending:
        if ending.code not in (None, 0) or not _is_their_own_exit(ending, tests):
            raise


def _is_their_own_exit(ending: SystemExit, tests: ast.Module) -> bool:
    """Whether the tests say to exit at that very place. After `from sys import exit as add`, add(0) does not."""
    import traceback

    last = [frame for frame in traceback.extract_tb(ending.__traceback__) if frame.filename in (_SOLUTION, _TESTS)][-1]
    return last.filename == _TESTS and any(
        (node.end_lineno, node.end_col_offset) == (last.end_lineno, last.end_colno)
        for node in ast.walk(tests)
        if isinstance(node, ast.Raise) or (isinstance(node, ast.Call) and ast.unparse(node.func) in _EXITS)
    )


def _run_with_unittest(tests: ast.Module, module: types.ModuleType, may_skip: bool) -> None:
    """Its runners keep failures to themselves, so every result is looked at here. Cases that none ran are run."""
    import unittest

    results: list[unittest.TestResult] = []
    create = unittest.TestResult.__init__

    def create_and_keep(result: unittest.TestResult, *arguments: object, **keywords: object) -> None:
        create(result, *arguments, **keywords)  # type: ignore[arg-type]
        results.append(result)

    unittest.TestResult.__init__ = create_and_keep  # type: ignore[assignment]
    # unittest.main() would run the code's own cases too.
    for name, value in list(vars(module).items()):
        if isinstance(value, type) and issubclass(value, unittest.TestCase) and value.__module__ == _SOLUTION:
            delattr(module, name)
    _run(tests, module)
    if not any(result.testsRun for result in results):
        unittest.defaultTestLoader.loadTestsFromModule(module).run(unittest.TestResult())
    # Raising SkipTest is one more way to leave early.
    if not all(result.wasSuccessful() and (may_skip or not result.skipped) for result in results):
        sys.exit(1)


if __name__ == "__main__":
    main()
