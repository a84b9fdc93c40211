import json
import tempfile
from dataclasses import replace

import pytest

from rljob_api.errors import UserError
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.rewards.code.blocks import last_code_block
from rljob_worker.rewards.rules import check_rewards
from rljob_worker.runtime.sandbox import Sandbox
from tests.data.test_commands import lines, write_job
from tests.rewards.helpers import ROW, score, values
from tests.support.manifests import rljob

pytestmark = pytest.mark.usefixtures("needs_sandbox")

RIGHT, WRONG = "def add(a, b): return a + b", "def add(a, b): return a"
ASSERTS = ["assert add(0, 0) == 0", "assert add(1, 2) == 3"]
CASE = "import unittest\nclass Sums(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)\n"
SUMS = "print(sum(map(int, input().split())))"
INPUTS, OUTPUTS = ["0 0", "1 2\n"], ["0", "3 \r\n\n"]
PAIRS = [{"input": given, "output": expected} for given, expected in zip(INPUTS, OUTPUTS, strict=True)]


def code(**fields):
    return RewardSpec.model_validate({"type": "code", "timeoutSeconds": 120} | fields)


def block(program):
    return f"Here it is:\n```python\n{program}\n```\nDone."


def rewards(columns, *programs, **fields):
    return values(score(code(**fields), list(map(block, programs)), row=replace(ROW, columns=columns)), "code")[0]


@pytest.mark.parametrize(
    ("text", "program"),
    [
        ("```python\nfirst\n```\nor\n```py\nlast\n```\nThat is all.", "last\n"),
        ("```\nbare\n```", "bare\n"),
        ("<answer>```python\ntight```</answer>", "tight"),
        ("1. So:\r\n   ```python\r\n   if a:\r\n       b\r\n   ```\r\n", "if a:\n    b\n"),
        ("```python\nfence = '```' + a\n```", "fence = '```' + a\n"),
        ("````python\n'''\n```\n'''\n````", "'''\n```\n'''\n"),
        ("```python\nwhole\n```\n```\n", "whole\n"),
        ("```python\nfirst\n```\n```python\ncut o", "cut o"),
        ("print(1) and ``` in prose", None),
    ],
)
def test_the_last_code_block_is_the_program(text, program):
    assert last_code_block(text) == program


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": "\n".join(ASSERTS)},
        {"Tests": ASSERTS, "inputs": None},
        {"tests": json.dumps(ASSERTS)},
        {"tests": str(ASSERTS)},
        {
            "tests": ["assert add(1, two) == 3"],
            "test_imports": ["import math"],
            "test_setup_code": "two = math.sqrt(4)",
        },
        {"tests": f"if __name__ == '__main__':\n    {ASSERTS[1]}"},
        {"tests": "import sys\nsys.exit(0 if add(1, 2) == 3 else 1)"},
        {"tests": "if add(1, 2) == 3: exit()\nassert False"},
        {"tests": "raise SystemExit(add(1, 2) != 3)"},
        {"tests": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
        {"tests": f"from solution import add\ndef test_sum():\n    {ASSERTS[1]}"},
        {"tests": CASE},
        {"tests": f"{CASE}unittest.main()"},
        {"tests": f"{CASE}unittest.main(exit=False)"},
    ],
    ids=str,
)
def test_tests_in_each_shape_tell_right_from_wrong(columns):
    assert rewards(columns, RIGHT, WRONG) == [1, 0]


@pytest.mark.parametrize(
    "columns",
    [
        {"inputs": INPUTS, "outputs": OUTPUTS},
        {"inputs": json.dumps(INPUTS), "outputs": "[0, 3]", "tests": ""},
        {"tests": json.dumps({"inputs": INPUTS, "outputs": OUTPUTS})},
        {"tests": PAIRS},
    ],
    ids=str,
)
def test_inputs_and_outputs_in_each_shape_tell_right_from_wrong(columns):
    assert rewards(columns, SUMS, "print(0)") == [1, 0]


def test_the_right_output_counts_only_from_a_program_that_ends_well():
    programs = f"if __name__ == '__main__': {SUMS}; exit()", f"{SUMS}; 1 / 0", f"{SUMS}; print('more')", "exit()"
    assert rewards({"tests": PAIRS}, *programs) == [1, 0, 0, 0]


@pytest.mark.parametrize("tests", [ASSERTS, f"{CASE}unittest.main()", "import sys\nsys.exit(add(0) != 3)"], ids=str)
def test_leaving_early_earns_nothing(tests):
    programs = [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "def add(*numbers): raise SystemExit",
        "import os\ndef add(*numbers): os._exit(0)",
        "from sys import exit as add",
        f"import atexit, os; atexit.register(os._exit, 0)\n{WRONG}",
        "import unittest\ndef add(*numbers): raise unittest.SkipTest",
        "import os; print(open('/dev/stdin').read(), flush=True); os._exit(0)",
    ]
    assert rewards({"tests": tests}, *programs) == [0] * len(programs)


def test_what_else_a_right_program_does_costs_it_nothing():
    programs = [
        f"{RIGHT}\nif __name__ == '__main__': print(add(int(input()), 1))",
        f"import io, sys; print('noise', end=''); sys.stdout = io.StringIO()\n{RIGHT}",
        f"import threading; threading.Thread(target=threading.Event().wait).start()\n{RIGHT}",
        f"{RIGHT}\nimport unittest\nclass Own(unittest.TestCase):\n    def test(self): self.fail()",
    ]
    assert rewards({"tests": CASE}, *programs) == [1] * len(programs)


def test_a_limit_that_is_reached_is_a_wrong_answer_and_no_error():
    row = replace(ROW, columns={"tests": ASSERTS})
    texts = [RIGHT, block("while True: pass"), block(f"bytes(200 << 20)\n{RIGHT}")]
    assert score(code(timeoutSeconds=1, memoryMegabytes=128), texts, row=row) == [[{"code": 0, "code/error": 0}] * 3]


def test_a_failure_of_the_sandbox_is_an_error_and_no_wrong_answer(monkeypatch, caplog):
    def break_after_starting(sandbox, limits, start=Sandbox.__init__):
        start(sandbox, limits)
        monkeypatch.setattr(tempfile, "tempdir", "gone")

    monkeypatch.setattr(Sandbox, "__init__", break_after_starting)
    row = replace(ROW, columns={"tests": ASSERTS})
    assert score(code(), [block(RIGHT)], row=row) == [[{"code": None, "code/error": 1}]]
    assert "the sandbox could not run the code" in caplog.text


def test_it_does_not_apply_to_a_row_without_tests():
    assert rewards({"tests": None, "inputs": [], "outputs": ""}, RIGHT) == [None]


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"tests": "assert add(1, 2"}, "not valid Python"),
        ({"tests": ["add(1, 2) == 3"]}, "Put `assert` first"),
        ({"tests": "assert (add(1, 2) == 3, 'no')"}, "asserts a tuple"),
        ({"tests": "print(add(1, 2) == 3)"}, "prints a comparison"),
        ({"tests": "async def test_sum(): assert add(1, 2) == 3\ntest_sum()"}, "never awaits"),
        ({"tests": "tests/test_add.py"}, "checks nothing"),
        ({"tests": "def verify(): assert add(1, 2) == 3"}, "checks nothing"),
        ({"tests": "def check(candidate): assert candidate(1, 2) == 3"}, "entry_point"),
        ({"tests": "def test_sum(capsys): assert add(1, 2) == 3"}, "never calls it"),
        ({"tests": "class TestSum:\n    def test(self): assert add(1, 2) == 3"}, "never runs the class"),
        ({"tests": "import pytest\npytest.main()"}, "calls pytest.main"),
        ({"tests": [[1, 2, 3]]}, "must be Python, a list"),
        ({"tests": {"inputs": ["1"], "outputs": ["1"], "fn_name": "f"}}, "a function's arguments"),
        ({"inputs": INPUTS}, "has 2 `inputs` and 0 `outputs`"),
        ({"inputs": "1 2", "outputs": "3"}, "must be a list"),
        ({"inputs": [[1, 2]], "outputs": [3]}, "must be text"),
        ({"inputs": [""], "outputs": ["a" * 1025]}, "Raise outputKilobytes"),
        ({"tests": "import not_installed\nassert add(1, 2) == 3"}, "import `not_installed`, which the sandbox lacks"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_tests_that_cannot_judge_are_refused_at_the_start(columns, problem):
    with pytest.raises(UserError, match=f"quiz.jsonl, line 1: .*{problem}"):
        check_rewards([code(outputKilobytes=1)], replace(ROW, columns=columns))


@pytest.mark.parametrize("tests", ["def test_sum(): return add(1, 2) == 3", "def check(f): return f(1, 2) == 3"])
def test_a_test_that_returns_false_has_failed(tests):
    assert rewards({"tests": tests, "entry_point": "add"}, RIGHT, WRONG) == [1, 0]


def test_tests_that_anything_passes_are_warned_of(caplog):
    check_rewards([code()], replace(ROW, columns={"tests": "assert True"}))
    assert "gives 1 to a program that does nothing" in caplog.text


def test_only_a_code_reward_takes_the_sandboxs_limits():
    with pytest.raises(ValueError, match="it is for code"):
        code(type="math", maxFiles=1)


def test_score_runs_the_tests_of_a_column_with_another_name():
    rows = [{"text": "Add.", "test_list": ASSERTS, "completion": block(program)} for program in (RIGHT, WRONG)]
    data = {"train": [{"path": "rows.jsonl", "columns": {"tests": "test_list"}}]}
    scored = lines(rljob("score", write_job(rows, [code().as_written()], data=data)))
    assert scored == [{"reward": reward, "rewards": {"code": reward}} for reward in (1, 0)]
