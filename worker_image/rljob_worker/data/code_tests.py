"""A row's tests for the `code` reward, from the shapes that public sets have."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from rljob_worker.data.problems import BadRow
from rljob_worker.data.values import as_text, by_lower_case, structured

_EMPTY: tuple[Any, ...] = (None, "", [], {})
_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP's
_TEST_FUNCTION = re.compile(r"test.*|check")


@dataclass(frozen=True)
class CodeTests:
    script: str | None  # Python that runs after the completion's code
    cases: list[tuple[str, str]]  # standard input and expected output


def code_tests(columns: dict[str, Any]) -> CodeTests | None:
    """None if the row has none. Raises BadRow for tests that would pass, or fail, whatever the code does."""
    cells = by_lower_case(columns)
    tests, script, cases = _joined(cells.get("tests")), None, _cases(cells)
    if isinstance(tests, str):
        setup = (text for name in _SETUP_COLUMNS if isinstance(text := _joined(cells.get(name)), str) and text)
        script = _runnable("\n".join([*setup, tests]), cells.get("entry_point")) if tests.strip() else None
    elif isinstance(tests, dict) and tests.keys() >= {"inputs", "outputs"}:
        cases += _cases(tests)
    elif isinstance(tests, list) and all(isinstance(c, dict) and c.keys() >= {"input", "output"} for c in tests):
        cases += [pair for case in tests for pair in _cases(case | {f"{k}s": [case[k]] for k in ("input", "output")})]
    elif tests not in _EMPTY:
        raise BadRow(
            "`tests` must be Python, a list of its statements, a list of {input, output}, or {inputs, outputs}. "
            "Convert it to one of these."
        )
    return CodeTests(script, cases) if script or cases else None


def _joined(cell: Any) -> Any:
    """A list of statements as one text."""
    value = structured(cell)
    return "\n".join(value) if isinstance(value, list) and all(isinstance(line, str) for line in value) else value


def _cases(cells: dict[str, Any]) -> list[tuple[str, str]]:
    inputs, outputs = (_texts(cells, name) for name in ("inputs", "outputs"))
    if len(inputs) != len(outputs):
        raise BadRow(f"has {len(inputs)} `inputs` and {len(outputs)} `outputs`. Give one output for each input.")
    return list(zip(inputs, outputs, strict=True))


def _texts(cells: dict[str, Any], name: str) -> list[str]:
    values = structured(cells.get(name))
    if values in _EMPTY:
        return []
    if not isinstance(values, list):
        raise BadRow(f"`{name}` must be a list, with one text for each run. Put it in one.")
    if cells.get("fn_name") or cells.get("testtype") == "functional":
        raise BadRow("its inputs are a function's arguments, not standard input. Write them as asserts in `tests`.")
    if any(value is None or isinstance(value, list | dict | bool) for value in values):
        raise BadRow(f"each of `{name}` must be text. Join its lines, or write calls as asserts in `tests`.")
    return [as_text(value, name) for value in values]


def _runnable(script: str, entry_point: Any) -> str:
    """With a call of each test function that the script only defines."""
    try:
        tree = ast.parse(script, "tests")
        compile(tree, "tests", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadRow(f"`tests` is not valid Python: {error}. Mend it.") from None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    calls = []
    _refuse_what_cannot_fail(tree)
    for node in tree.body:
        match node:
            case ast.Expr(ast.Compare()):
                raise BadRow(f"line {node.lineno} of `tests` is a comparison, which cannot fail. Put `assert` first.")
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if _TEST_FUNCTION.fullmatch(name):
                calls += [] if name in used else [_call_of(node, entry_point)]
            case ast.ClassDef(name, bases=[]) if name.startswith("Test") and name not in used:
                raise BadRow(f"`tests` never runs the class `{name}`. Derive it from unittest.TestCase.")
    if any(isinstance(node, ast.Call) and _is_pytest_main(node.func) for node in ast.walk(tree)):
        raise BadRow("`tests` calls pytest.main, which would find no file. Remove it: test functions are called.")
    if not calls and all(map(_does_nothing, tree.body)):
        raise BadRow("`tests` checks nothing, so any code would pass. Add an assert, or call what it defines.")
    return "\n".join([script, *calls])


def _refuse_what_cannot_fail(tree: ast.Module) -> None:
    nodes = list(ast.walk(tree))
    can_fail = any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)
    coroutines = {node.name for node in tree.body if isinstance(node, ast.AsyncFunctionDef)}
    for node in nodes:
        match node:
            case ast.Assert(ast.Tuple([_, *_])):
                raise BadRow(f"line {node.lineno} of `tests` asserts a tuple, which cannot fail. Remove its brackets.")
            case ast.Call(ast.Name("print"), [ast.Compare()]) if not can_fail:
                raise BadRow(f"line {node.lineno} of `tests` prints a comparison, which cannot fail. Use `assert`.")
            case ast.Expr(ast.Call(ast.Name(name))) if name in coroutines:
                raise BadRow(f"line {node.lineno} of `tests` never awaits `{name}`. Write asyncio.run({name}()).")


def _call_of(function: ast.FunctionDef | ast.AsyncFunctionDef, entry_point: Any) -> str:
    name, needed = function.name, len(function.args.posonlyargs + function.args.args) - len(function.args.defaults)
    if isinstance(function, ast.FunctionDef) and not function.decorator_list:
        if needed == 0:
            return f"assert {name}() is not False"
        if (name, needed) == ("check", 1) and isinstance(entry_point, str) and entry_point:
            return f"assert check({entry_point}) is not False"
    fix = f"End with asyncio.run({name}())" if isinstance(function, ast.AsyncFunctionDef) else "Call it at the end"
    fix += ", or name the function to check in `entry_point`." if name == "check" else "."
    raise BadRow(f"`tests` defines `{name}` but never calls it. {fix}")


def _is_pytest_main(function: ast.expr) -> bool:
    return isinstance(function, ast.Attribute) and function.attr == "main" and ast.unparse(function.value) == "pytest"


def _does_nothing(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value):
            return not any(isinstance(node, ast.Call) for node in ast.walk(value))
        case ast.ClassDef(bases=bases):
            return not any("TestCase" in ast.unparse(base) for base in bases)
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.AsyncFunctionDef)
