"""Finding out what is wrong with a reward, as a user would."""

import gzip
import json
import os
import statistics
import threading
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest

from rljob.checks.logged import Logged
from rljob_api.manifest import load_manifest
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.data.loading import load_data
from tests.algorithms.toy import toy_spec
from tests.data.test_commands import write_job
from tests.rewards.helpers import score
from tests.support.jobs import run_job, write_manifest
from tests.support.manifests import rljob
from tests.support.tiny import CHAT_TEMPLATE, tiny_tokenizer

MINE = [{"type": "python", "function": "mine:f", "timeoutSeconds": 0.5}]
STOPPING = """
def f(completions, **columns):
    size = len(completions[0])
    breakpoint()
    return [size]
"""
RAISING = """
def helper(text):
    return 1 / len(text.strip())

def f(completions, **columns):
    return [helper(text) for text in completions]
"""
LINGER = "!import time; time.sleep(1)\n"  # for longer than any deadline here


def job_with(code, *completions):
    file = write_job([{"prompt": "Q", "completion": text} for text in completions], MINE)
    Path("job/mine.py").write_text(code)
    return file


def printed(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_breakpoints_take_turns_at_the_terminal_and_outlast_the_timeout():
    result = rljob("score", job_with(STOPPING, "a", "bb"), input=f"{LINGER}p completions\n!size *= 10\nc\n" * 2)
    assert (result.returncode, [line["reward"] for line in printed(result)]) == (0, [10, 20]), result.stderr
    assert all(text in result.stderr for text in ("['a']", "['bb']", "mine.py(5)f()"))


def test_quitting_the_debugger_ends_the_command():
    result = rljob("score", job_with(STOPPING, "a", "bb", "ccc"), input="q\n", timeout=120)
    assert (result.returncode != 0, result.stdout, result.stderr.count("(Pdb)")) == (True, "", 1)


def test_interact_reads_the_terminal_too():
    result = rljob("score", job_with(STOPPING, "abc"), input="interact\nfor n in [14]: print(size * n)\n\n")
    assert "42" in result.stderr.partition("*interactive*")[2].partition("exiting")[0]


def test_a_breakpoint_that_was_left_in_a_job_says_where_it_works(tmp_path, caplog):
    (tmp_path / "left.py").write_text(STOPPING)
    score(RewardSpec(type="python", function=f"{tmp_path}/left.py:f"), ["a"])
    assert "it reached a breakpoint (left.py, line 5), which only `rljob score`" in caplog.text


def test_an_exception_comes_with_its_traceback_and_its_completion():
    result = rljob("score", job_with(RAISING, "a", " \t"))
    assert (result.returncode, [line["reward"] for line in printed(result)]) == (1, [1, None])
    for text in ("rows.jsonl, line 2", "line 6, in f", "return 1 / len(text.strip())", "The completion: ' \\t'"):
        assert text in result.stderr
    assert "rljob_worker" not in result.stderr


@pytest.fixture(scope="module")
def run(tmp_path_factory, actor):
    """Its first row is dropped, so that rows' numbers are not their places in the file."""
    folder = tmp_path_factory.mktemp("run")
    code = """
    def flawed(completions, **columns):
        return [1 / (sum(map(ord, text)) % 5) for text in completions]

    def mended(prompts, completions, level, trainer_state, **columns):
        return [len(completions) + level[0] + trainer_state.global_step / 10] * len(completions)
    """
    spec = toy_spec(folder, actor, "grpo", code, steps=2, rewards=[{"type": "python", "function": "toy:flawed"}])
    spec["data"]["chatTemplate"] = CHAT_TEMPLATE
    rows = [{"prompt": "long" * 200, "level": 0}, *({"prompt": "same", "level": 100 * n} for n in range(1, 5))]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "held.jsonl").write_text('{"prompt": "other", "level": 900}\n')
    return run_job(spec, folder)


def test_a_jobs_log_has_them_too(run):
    assert all(text in run.log for text in ("Traceback", "sum(map(ord, text)) % 5", "The completion: "))


def test_samples_carry_the_rendered_prompt_and_the_advantage(run):
    group = run.samples[8:16]
    assert [line.get("rendered_prompt") for line in group] == ["<s><|turn|>user\nsame</s>\n<|turn|>assistant\n"] + [
        None
    ] * 7
    rewards = [line["reward"] for line in group]
    expected = [(each - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for each in rewards]
    assert [line["advantage"] for line in group] == pytest.approx(expected, abs=1e-5)
    assert {line["split"] for line in run.samples} == {"train"}


@pytest.mark.slow
def test_a_mended_reward_is_tried_on_the_runs_samples_with_their_rows(run):
    command = "score", run.folder.parent / "job.yaml", "--set", "rewards[0].function=toy:mended", "--samples"
    logged = [line for line in run.samples if line["step"] == 2]
    assert [
        (line["completion"], line["was"], line["reward"]) for line in printed(rljob(*command, run.folder, "--step", 2))
    ] == [(line["completion"], line["reward"], pytest.approx(8 + 100 * (line["row"] + 1) + 0.1)) for line in logged]
    assert [line["reward"] for line in printed(rljob(*command, run.folder / "evaluation/step-0.jsonl"))] == [901]
    changed = rljob(*command, run.folder, "--set", "data.promptTemplate=Say {prompt}")
    assert (changed.returncode, "had another prompt in that run" in changed.stderr) == (1, True)


SAVED = {
    "by Windows": lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
    "by jq": lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=2).encode(),
    "by a data frame": lambda text: text.replace('"step": 1,', '"step": 1.0, "messages": null,').encode(),
    "packed": lambda text: gzip.compress(text.encode()),
    "midway": lambda text: (text + text[:30]).encode(),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_samples_are_read_as_they_were_saved_and_from_a_pipe(run, tmp_path, saved):
    spec = load_manifest(run.folder.parent / "job.yaml").jobs[0].spec
    with chdir(run.folder.parent):
        data = load_data(spec, tiny_tokenizer(), 512)
    os.mkfifo(pipe := tmp_path / "pipe")
    content = saved((run.folder / "samples.jsonl").read_text())
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    groups = [group for group, _ in Logged(pipe).groups(SimpleNamespace(tokenized=lambda: (data, None)))]
    assert [(group.example.row.id, sample.text) for group in groups for sample in group.samples] == [
        (line["row"], line["completion"]) for line in run.samples
    ]


def test_a_file_that_holds_no_samples_is_refused():
    file = job_with(RAISING, "a")
    for path, message in (("job/rows.jsonl", "line 1: is no line of a run's"), ("job", "cannot read")):
        assert message in rljob("score", file, "--samples", path).stderr


ENVIRONMENT = """
class Room:
    def reset(self, **row):
        pass

    def get_reward(self):
        reward = 1
        breakpoint()
        return reward
"""


@pytest.mark.slow
def test_rljob_sample_stops_in_an_environment_and_in_a_reward(tmp_path, actor):
    room = {"type": "python", "factory": "toy:Room", "timeoutSeconds": 5}
    agent, rewards = {"environments": [room], "timeoutSeconds": 10}, [MINE[0] | {"function": "toy:f"}]
    spec = toy_spec(tmp_path, actor, "grpo", ENVIRONMENT + STOPPING, agent=agent, rewards=rewards)
    spec["data"]["chatTemplate"] = CHAT_TEMPLATE
    file = write_manifest(tmp_path, spec)
    commands = f"!import time; time.sleep(11)\n!reward = 20\nc\n{LINGER}!size = 3\nc\n"
    result = rljob("sample", file, "--rows", 1, "--json", input=commands)
    assert [line["reward"] for line in printed(result)] == [23], result.stderr
