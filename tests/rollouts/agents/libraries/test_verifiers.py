"""Environments on the real verifiers library. Every program of theirs runs on this machine."""

import os
import shutil
import sys

import psutil
import pytest
from pydantic import ValidationError

from rljob_api.errors import UserError
from rljob_api.spec.agent import AgentSpec
from rljob_worker.tools.base import Broken
from rljob_worker.tools.equipment import Equipment
from tests.rollouts.agents.libraries.serving import SERVED
from tests.rollouts.agents.scripted import Script, hermes, results
from tests.support.agents import agent_spec, assert_trained_in_context
from tests.support.jobs import run_job, write_rows

WALK = {"type": "verifiers", "id": "walk-tasks", "args": {"select": {"limit": 6}}}
YES = "Yes.<|im_end|>"
IN_THE_RUNTIME = {"task": {"rewards": {"more": {"fn": "quiz_tasks:in_the_runtime"}}}}


@pytest.fixture(autouse=True)
def tasksets(own, monkeypatch):
    for name in ("walk_tasks.py", "quiz_tasks.py"):
        shutil.copy(SERVED / name, own)
    # Loading one changes these, which is meant for a process of its own.
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))


def quiz(**args):
    return {"type": "verifiers", "id": "quiz-tasks", "args": args}


def load(environment):
    return Equipment(AgentSpec.model_validate({"environments": [environment]})).environments[0].make()


def step(n):
    return hermes("step", f'{{"n": {n}}}')


@pytest.mark.slow
def test_a_job_trains_on_it(own):
    spec = agent_spec(own, {"environments": [WALK]}, steps=1, batchSize=1)
    write_rows(own / "rows.jsonl", [{"task": number} for number in range(6)])
    result = run_job(spec, own)
    assert_trained_in_context(result)
    assert result.metrics[0]["agent/sequences"] == 1 and result.metrics[0]["reward"] > 0


@pytest.mark.slow
def test_a_row_chooses_the_task_and_an_episode_that_is_out_of_turns_is_scored(own):
    (own / "seen.py").write_text("def turns(completions, environments, **_): return [environments[0].num_turns]")
    agent = {"environments": [{"type": "python", "factory": "own:Counter", "name": "a"}, WALK | {"name": "b"}]}
    script, rewards = Script([step(2), step(5), step(9)]), [{"type": "python", "function": "seen:turns"}]
    (sample,) = script.play(agent | {"maxTurns": 2}, 1, rewards, prompt="", task="4", environment="b")
    assert sample.episode.prompt == [{"role": "user", "content": "Walk 4."}], sample.broken
    assert (results(sample), sample.episode.ending) == (["At 2."], "maxTurns")
    assert (sample.rewards["agent"], sample.rewards["turns"]) == (3.5, 2), script.warnings
    assert not [each for each in psutil.process_iter(["cmdline"]) if "walk_tasks" in (each.info["cmdline"] or ())]


@pytest.mark.slow
def test_an_episode_that_outgrows_its_length_is_scored():
    script = Script(lambda _: step(1))
    (sample,) = script.play({"environments": [WALK], "maxTokens": 1000}, prompt="", task=0)
    assert sample.episode.ending == "maxTokens" and sample.rewards["agent"] >= 0.5, sample.broken


def test_a_users_turns_join_one_sequence_and_a_failed_reward_breaks_the_episode():
    turns = iter([YES, YES, YES, "Crash.<|im_end|>"])
    environment = quiz(taskset={"topic": "dogs", **IN_THE_RUNTIME}, agent={"runtime": {"type": "subprocess"}})
    agent = {"environments": [environment], "concurrency": 1}
    whole, failed = Script(lambda _: next(turns)).play(agent, prompt="", groups=2, task=2)
    assert [message["content"] for message in whole.episode.messages] == ["Yes.", "Sure?", "Yes."]
    assert (whole.episode.prompt[0]["content"], whole.rewards, len(whole.traces)) == ("dogs 2?", {"agent": 7}, 1)
    assert "no marks" in failed.broken


@pytest.mark.slow
def test_an_agent_that_is_not_to_be_trained_is_not():
    (sample,) = Script([YES, YES]).play({"environments": [quiz(taskset={"topic": "judging"})]}, prompt="", task=0)
    assert "not to be trained" in sample.broken


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({}, "`task` column is missing.*from 0 to 2"),
        ({"task": 3}, "is 3"),
        ({"task": -1}, "is -1"),
        ({"task": 1, "prompt": "Mine."}, "brings its own prompt"),
    ],
)
@pytest.mark.slow
def test_a_row_must_name_a_task_and_nothing_that_would_be_ignored(row, problem):
    with pytest.raises(Broken, match=problem):
        load(quiz()).play(row, "", "").send(None)


def test_by_default_nothing_leaves_this_machine_and_the_model_gets_no_shell():
    agent = load(quiz()).environment.config.agent
    assert (agent.runtime.type, agent.harness.id) == ("subprocess", "null")


@pytest.mark.parametrize(
    ("environment", "problem"),
    [
        (quiz() | {"id": "absent-tasks"}, r"\.id: `absent_tasks` is not installed"),
        (quiz() | {"id": "old-function"}, "written for `load_environment`"),
        (quiz() | {"id": "old-class"}, "written for `load_environment`"),
        (quiz() | {"id": "old-import"}, "written for `load_environment`"),
        (quiz(topic="dogs"), r"args\.topic: Extra inputs.*`taskset`"),
        (quiz(taskset={"topik": "dogs"}), r"args\.taskset\.topik"),
        (quiz(taskset={"id": "walk-tasks"}), "names the taskset already"),
        (quiz(select={"limit": 0}), r"args\.select\.limit"),
        (quiz(select={"skip": 3}), "has no tasks"),
        (WALK | {"args": {}}, r"args\.select\.limit: .*without end"),
        (quiz(agent={"sampling": {"temperature": 0}}), "Use spec.sampling"),
        (quiz(retries={"max_retries": 1}), r"args\.retries"),
        (quiz(id="user-sim"), "exactly one of assistant, user"),
        (quiz(agent={"harness": {"id": "bash"}}), r"args\.agent\.runtime: .*Say where"),
        (quiz(taskset=IN_THE_RUNTIME), r"args\.agent\.runtime: .*Say where"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_trained_on_or_would_run_bare_is_refused_at_the_start(own, environment, problem):
    (own / "old_function.py").write_text("def load_environment(): ...")
    (own / "old_class.py").write_text("import verifiers as vf\nclass Old(vf.MultiTurnEnv): ...")
    (own / "old_import.py").write_text("from verifiers.types import State")
    with pytest.raises(UserError, match=problem):
        load(environment)


@pytest.mark.parametrize(
    ("agent", "problem"),
    [
        ({"environments": [WALK], "tools": [{"type": "sandbox"}]}, "offers only its own"),
        ({"environments": [WALK | {"timeoutSeconds": 5}]}, "Use agent.timeoutSeconds"),
    ],
)
def test_fields_that_it_would_ignore_are_refused(agent, problem):
    with pytest.raises(ValidationError, match=problem):
        AgentSpec.model_validate(agent)
