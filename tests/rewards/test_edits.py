"""An attempt runs one version of the user's code, whatever happens to its files."""

from pathlib import Path

import pytest

from tests.data.helpers import spec_for, write_lines
from tests.rewards.helpers import function, score, values
from tests.support.jobs import run_job
from tests.support.tiny import tiny_model

# Its process dies after the edit, so the next call needs a new one.
EDITS_ITSELF = """
    import os, pathlib, sys
    sys.path.append("vendored")
    import near
    def f(completions):
        if completions == ["edit"]:
            for file in list(pathlib.Path().rglob("*.py")):
                {}
            os._exit(0)
        from lazy import inner
        return [1000 + near.VALUE + inner.VALUE]
    """


@pytest.mark.parametrize(
    ("reference", "edit"),
    [
        ("mine:f", "file.write_text(file.read_text().replace('1', '2'))"),
        ("mine.py:f", "file.write_text('broken(')"),
        ("mine:f", "file.unlink()"),
    ],
)
def test_a_process_that_replaces_another_runs_the_same_code(reference, edit, caplog):
    files = {
        "vendored/near.py": "VALUE = 100",
        "lazy/__init__.py": "",
        "lazy/inner.py": "from .last import VALUE",
        "lazy/last.py": "VALUE = 10",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    assert values(score(function(EDITS_ITSELF.format(edit), function=reference), ["edit"], ["a"])) == [[None], [1110]]
    assert "goes on with mine.py as it was at the start. Restart the job to use the edit." in caplog.text


@pytest.mark.parametrize("allocation", ["d1", pytest.param("hf.d1+d1", marks=pytest.mark.slow)])
def test_a_job_trains_on_the_code_that_it_checked_at_its_start(tmp_path, allocation):
    reward = function("def f(completions): return [1] * len(completions)")
    # Hooks are imported after the rewards are checked, and before the processes that score are started.
    Path("hook.py").write_text("import pathlib\npathlib.Path('mine.py').write_text('broken(')\nedit = print")
    settings = {"rewards": [reward.as_written()], "hooks": {"beforeStep": "hook:edit"}, "allocation": allocation}
    models = {"actor": {"path": str(tiny_model(tmp_path / "actor"))}}
    spec = spec_for(write_lines("a.jsonl", [{"prompt": "a"}]), models=models, steps=1, **settings)
    assert run_job(spec.as_written(), tmp_path).metrics[0]["reward"] == 1


@pytest.mark.parametrize(("first_line", "encoding"), [("", "utf-8"), ("", "utf-8-sig"), ("# coding: cp1252", "cp1252")])
def test_code_is_decoded_as_python_decodes_it(first_line, encoding):
    spec = function("")
    Path("mine.py").write_bytes(f"{first_line}\r\ndef f(completions): return [ord('€')]\r\n".encode(encoding))
    assert values(score(spec, ["a"])) == [[ord("€")]]


def test_the_workers_own_modules_are_not_taken_for_the_users():
    spec = function("""
        import rljob_worker.rewards.total
        from rljob_worker.runtime.pinned_code import pinned
        def f(completions): return [len(pinned())]
        """)
    assert values(score(spec, ["a"])) == [[1]]
