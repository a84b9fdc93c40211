"""Errors are counted apart from wrong answers, and no process outlives its timeout or its parent."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rljob_api.errors import UserError
from tests.data.helpers import spec_for, write_lines
from tests.rewards.helpers import function, score, values
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import run_job
from tests.support.tiny import tiny_model

MOODY = """
    import os, pathlib, re, signal, subprocess, sys
    {}def f(completions):
        if "raise" in completions:
            raise KeyError("no luck")
        if "exit" in completions:
            sys.exit(0)
        if "crash" in completions:
            os.kill(os.getpid(), signal.SIGKILL)
        if "hang" in completions:
            with open("pids", "a") as file:
                print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=file)
            re.match("(a+)+b", "a" * 99)  # stuck in C, with the interpreter's lock
        return [float(text) for text in completions]
    """


def hung_processes_have_ended():
    def has_ended(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, Path("pids").read_text().split()))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("raise", "KeyError: 'no luck' (mine.py, line 5)"),
        ("exit", "SystemExit"),
        ("crash", "its process ended with SIGKILL"),
        ("nan", "it gave nan"),
    ],
)
def test_an_error_is_counted_apart_from_a_wrong_answer_and_spares_its_neighbours(text, cause, caplog):
    groups = score(function(MOODY.format("")), ["0", text, "1"], ["2"])
    assert values(groups) == [[0, None, 1], [2]]
    assert values(groups, "f/error") == [[0, 1, 0], [0]]
    assert f"spec.rewards[0] (f) failed on quiz.jsonl, line 1: {cause}" in caplog.text


@pytest.mark.parametrize("kind", ["", "async "])
def test_a_hung_process_is_killed_and_replaced(kind, caplog):
    spec = function(MOODY.format(kind), timeoutSeconds=2, concurrency=2)
    assert values(score(spec, ["hang"], ["1"], ["2"], at_once=True)) == [[None], [1], [2]]
    assert "timed out after 2 s" in caplog.text
    wait_for(hung_processes_have_ended, "the hung processes to end", 60)


def test_errors_that_persist_stop_the_job():
    spec = function(MOODY.format(""))
    with pytest.raises(UserError, match=r"no luck.*failed on 2 prompts in a row"):
        score(spec, ["raise"], ["raise"])
    assert len(score(spec, ["1"], *[["raise"]] * 7, ["1"], ["raise"])) == 10
    with pytest.raises(UserError, match="failed on 8 prompts in a row"):
        score(spec, ["1"], *[["raise"]] * 8)
    with pytest.raises(UserError, match="no luck"):
        score(function(MOODY.format(""), maxFailedGroups=0), ["1", "raise"])


def test_a_job_logs_the_error_rate_beside_the_mean_of_the_rest(tmp_path):
    source = """
        def f(prompts, trainer_state, **columns):
            return [trainer_state.max_steps / int(prompt) for prompt in prompts]
        """
    rewards = [function(source, errorScore=-4).as_written()]
    models = {"actor": {"path": str(tiny_model(tmp_path / "actor"))}}
    rows = write_lines("a.jsonl", [{"prompt": "1"}, {"prompt": "0"}, {"prompt": "9" * 600}])
    result = run_job(spec_for(rows, rewards=rewards, models=models, steps=2).as_written(), tmp_path)
    names = ("reward", "reward/f", "reward/f/error", "data/dropped")
    assert [result.metrics[0][name] for name in names] == [-1, 2, 0.5, 1]
    assert "a.jsonl, line 2: ZeroDivisionError" in result.log
    assert any("(f) failed on a.jsonl, line 2: ZeroDivisionError" in text for text in result.status.warnings)


def test_each_new_exception_is_warned_of_however_late_and_none_floods_the_status(caplog):
    groups = [["1", f"word{number}"] for number in range(30)]
    score(function(MOODY.format("")), *groups, ["1", "raise"])
    *floats, last = caplog.messages[::2]
    assert all("Traceback" in text for text in caplog.messages[1::2])  # these go only to the log
    assert [text.split("'")[1] for text in floats] == ["word0", "word1", "word2", "word9"]
    assert "spec.rewards[0] (f) failed on quiz.jsonl, line 1: KeyError: 'no luck' (mine.py, line 5)" in last


def test_an_exception_that_only_a_whole_group_raises_is_warned_of(caplog):
    assert values(score(function("def f(completions):\n (one,) = completions\n return [1]"), ["a", "b"])) == [[1, 1]]
    assert "(f) failed on the group of quiz.jsonl, line 1: ValueError: too many values" in caplog.text


@pytest.mark.parametrize("allocation", ["d2", pytest.param("hf.d1+d1", marks=pytest.mark.slow)])
def test_an_exception_of_the_last_step_reaches_the_status_from_any_process(tmp_path, allocation):
    source = """
        def f(prompts, trainer_state, **columns):
            return [1 / (prompt != "b" or trainer_state.global_step == 0) for prompt in prompts]
        """
    settings = {"rewards": [function(source).as_written()], "steps": 2, "allocation": allocation}
    models = {"actor": {"path": str(tiny_model(tmp_path / "actor"))}}
    rows = write_lines("a.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    spec = spec_for(rows, data={"shuffle": False}, models=models, **settings).as_written()
    result = run_job(spec | {"algorithm": {"name": "grpo", "maxStaleness": 0}}, tmp_path)
    assert [line["reward/f/error"] for line in result.metrics] == [0, 0.5]
    assert any("(f) failed on a.jsonl, line 2: ZeroDivisionError" in text for text in result.status.warnings)


def test_reward_processes_die_with_their_parent():
    program = f"from tests.rewards.helpers import *; score(function({MOODY.format('')!r}), ['hang'])"
    root = str(Path(__file__).parents[2])
    with subprocess.Popen([sys.executable, "-c", f"import sys; sys.path.append({root!r}); {program}"]) as parent:
        try:
            wait_for(lambda: Path("pids").exists() and Path("pids").read_text(), "the function to hang", 120)
            assert not hung_processes_have_ended()
        finally:
            parent.kill()
    wait_for(hung_processes_have_ended, "the orphans to end", 60)
