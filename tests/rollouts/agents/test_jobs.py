"""Whole jobs on a real model, for each way in and each generator."""

import json

import pytest

from rljob.checks.episodes import as_text
from tests.support.agents import agent_spec, assert_trained_in_context
from tests.support.jobs import run_job, start_job, write_manifest, write_rows
from tests.support.manifests import rljob
from tests.support.servers.environments import generation_for

CODE = '''
import json, pathlib, time

def step(n: int):
    """Takes a step.

    Args:
        n: Its length.
    """
    return f"Took {n}."

def total(completions, **_):
    calls = ([c["function"]["arguments"] for m in each for c in m.get("tool_calls", ())] for each in completions)
    return [sum(call["n"] for call in each if isinstance(call, dict)) for each in calls]

class Walk:
    def reset(self, goal, **_):
        self.left = goal
        return " Walk."

    def step(self, n: int):
        """Takes a step.

        Args:
            n: Its length.
        """
        self.left -= n
        return self.left

    def get_reward(self):
        return self.left

class Shaky(Walk):
    def get_reward(self):
        from rljob_worker.tools import current_episode
        return 1 / current_episode().sample + self.left

class Stuck(Walk):
    def get_reward(self):
        while pathlib.Path("wait").exists():
            pathlib.Path("stuck").touch()
            time.sleep(0.1)
        return self.left

    def close(self):
        if pathlib.Path("stuck").exists():
            pathlib.Path("closed").touch()

def gate(step):
    pathlib.Path(f"began-{step}").touch()
    while step == 2 and pathlib.Path("wait").exists():
        time.sleep(0.02)
'''
PROGRAM = """
import json, openai

TOOLS = [{"type": "function", "function": {"name": "step", "strict": True, "parameters": {"type": "object"}}}]

async def run(row, base_url, api_key):
    client, total = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), 0
    messages = [{"role": "user", "content": [{"type": "text", "text": row["prompt"]}]}]
    for turn in range(5):
        if turn == 4:
            messages = [{"role": "user", "content": f"So far {total}."}]
        if turn % 2:
            async with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
                reply = (await stream.get_final_completion()).choices[0].message
        else:
            asked = client.chat.completions.create(model="any", messages=messages, tools=TOOLS, temperature=0, stop="!")
            reply = (await asked).choices[0].message
        messages.append(reply.model_dump(exclude={"reasoning_content"}))
        for call in reply.tool_calls:
            total += json.loads(call.function.arguments)["n"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Taken."})
    refused = ("other", {}, openai.AuthenticationError), (api_key, {"n": 2}, openai.BadRequestError)
    for key, fields, refusal in refused:
        try:
            await client.with_options(api_key=key).chat.completions.create(model="any", messages=messages, **fields)
        except refusal:
            continue
        raise AssertionError(fields)
    return total
"""
WAYS = {
    "tools": {"tools": [{"type": "python", "function": "own:step"}]},
    "environment": {"environments": [{"type": "python", "factory": "own:Walk"}]},
    "program": {"program": "program:run", "maxTurns": 5},
}
slow = pytest.mark.slow


def spec_for(folder, way, agent=(), **fields):
    (folder / "own.py").write_text(CODE)
    (folder / "program.py").write_text(PROGRAM)
    rewards = {"rewards": [{"type": "python", "function": "own:total"}]} if way == "tools" else {}
    return agent_spec(folder, WAYS[way] | dict(agent), **rewards | fields)


@pytest.mark.parametrize(
    ("way", "allocation"),
    [
        ("tools", "d1"),
        pytest.param("environment", "hf.d1+d2", marks=slow),
        pytest.param("environment", "d1m2", marks=slow),
        pytest.param("program", "hf.d1+d1", marks=slow),
    ],
)
def test_tokens_are_trained_in_the_context_that_they_were_sampled_in(tmp_path, way, allocation):
    result = run_job(spec_for(tmp_path, way, allocation=allocation), tmp_path)
    assert_trained_in_context(result)
    line, sample = result.metrics[0], result.samples[0]
    assert line["tool/step/calls"] == 6 * line["agent/calls"] >= 18 and line["tool/step/errors"] == 0
    roles = [(message["role"], "trained" in message) for message in sample["messages"]]
    assert roles[:4] == [("user", False), ("assistant", True), ("tool", False), ("assistant", True)]


def test_a_program_on_the_openai_client_trains_and_a_rewritten_history_is_one_episode(tmp_path):
    result = run_job(spec_for(tmp_path, "program"), tmp_path)
    assert_trained_in_context(result, turns=5)
    assert [line["agent/sequences"] for line in result.metrics] == [2, 2]
    assert result.metrics[0]["reward"] == pytest.approx(sum(line["reward"] for line in result.samples[:6]) / 6)
    assert any("spec.sampling.stop" in warning for warning in result.status.warnings)


@slow
def test_broken_episodes_are_left_out_with_ppo_asynchrony_replay_evaluation_and_a_resume(tmp_path):
    agent = {"environments": [{"type": "python", "factory": "own:Shaky"}]}
    held_out = write_rows(tmp_path / "held.jsonl", [{"goal": 1}])
    spec = spec_for(
        tmp_path,
        "environment",
        agent,
        algorithm={"name": "ppo", "samplesPerPrompt": 3, "maxStaleness": 1},
        allocation="hf.d1+d1",
        data={"train": [{"path": "rows.jsonl"}], "eval": [{"path": held_out}]},
        evaluation={"samplesPerPrompt": 2},
        replay={"keepSteps": 2},
        hooks={"beforeStep": "own:gate"},
        steps=3,
    )
    (tmp_path / "wait").touch()
    with start_job(spec, tmp_path) as job:
        job.until((tmp_path / "began-2").exists)
        job.suspend()
        (tmp_path / "wait").unlink()
        job.finish(check=False)
    result = run_job(spec, tmp_path)
    last, samples = result.metrics[-1], result.samples[-6:]
    assert last["agent/ended_by/broken"] == pytest.approx(1 / 3) and last["eval/agent/ended_by/broken"] == 0.5
    assert last["reward"] == pytest.approx(sum(line["reward"] for line in samples if "problem" not in line) / 4)
    assert last["replay/kept_groups"] == 4 and last["updates"] == 2
    assert "ZeroDivisionError" in samples[0]["problem"] and samples[0]["reward"] is None


@slow
def test_a_stop_does_not_wait_for_a_tool_and_its_rows_are_played_again(tmp_path):
    spec = spec_for(tmp_path, "environment", {"environments": [{"type": "python", "factory": "own:Stuck"}]})
    (tmp_path / "wait").touch()
    with start_job(spec, tmp_path) as job:
        job.until((tmp_path / "stuck").exists)
        job.suspend()
        assert job.finish(check=False).status.phase == "Suspended" and (tmp_path / "closed").exists()
    (tmp_path / "wait").unlink()
    assert len({line["row"] for line in run_job(spec, tmp_path).samples}) == 4


@slow
def test_a_job_whose_every_episode_breaks_fails_with_the_cause(tmp_path):
    spec = spec_for(tmp_path, "environment", steps=3)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "No goal."}] * 6)
    status = run_job(spec, tmp_path, check=False).status
    assert status.reason == "AgentFailed" and "goal" in status.message


@slow
def test_the_sample_command_plays_episodes_without_training(tmp_path):
    manifest = write_manifest(tmp_path, spec_for(tmp_path, "environment", allocation="hf.d2+d2"))
    lines = list(map(json.loads, rljob("sample", manifest, "--rows", "2", "--json").stdout.splitlines()))
    for goal, line in zip(range(2), lines, strict=True):
        steps = [call["function"]["arguments"]["n"] for m in line["messages"][:-1] for call in m.get("tool_calls", ())]
        assert line["messages"][0]["content"] == f"Row {goal}. Walk." and line["reward"] == goal - sum(steps)
    assert "* assistant: (reasoning)" in as_text(lines[0]) and '-> step {"n": ' in as_text(lines[0])
    assert not (tmp_path / "outputs").exists()


@slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_on_a_makers_server(tmp_path, backend, way):
    spec = spec_for(tmp_path, way, allocation=f"{backend}.d1+d1", generation=generation_for(backend))
    assert_trained_in_context(run_job(spec, tmp_path))
