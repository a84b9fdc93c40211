"""Episodes on a real OpenEnv server."""

import time
import urllib.request

import pytest

from rljob_api.errors import UserError
from rljob_api.spec.agent import EnvironmentSpec
from rljob_worker.tools.base import Broken
from rljob_worker.tools.openenv_session import OpenEnvSession
from tests.rollouts.agents.libraries.serving import nobody_listening, openenv_python, serve
from tests.rollouts.agents.scripted import Script, hermes, results
from tests.support.agents import agent_spec, assert_trained_in_context
from tests.support.jobs import run_job

pytestmark = pytest.mark.usefixtures("own")
DONE = "Done.<|im_end|>"


@pytest.fixture(scope="module")
def url():
    with serve("openenv_games.py", openenv_python()) as (_, url):
        urllib.request.urlopen(f"{url}/walk/health").close()
        yield url


def agent(url, **fields):
    return {"environments": [{"type": "openenv", "url": url, **fields}]}


def session(url, **fields):
    return OpenEnvSession(EnvironmentSpec(type="openenv", url=url, **fields))


def step(n):
    return hermes("step", f'{{"n": {n}}}')


@pytest.mark.slow
def test_a_job_trains_on_it(url, own):
    result = run_job(agent_spec(own, agent(f"{url}/walk"), steps=1), own)
    assert_trained_in_context(result)
    assert result.metrics[0]["tool/step/errors"] == 0 < result.metrics[0]["reward"]


@pytest.mark.slow
def test_an_action_is_a_tool_and_episodes_take_turns_on_a_server_with_one_session(url, own):
    (own / "seen.py").write_text(
        "def steps(completions, environments): return [len(e.observations) for e in environments]"
    )
    script = Script([step(2), step('"far"'), step(-1), step(3), DONE])
    samples = script.play(agent(f"{url}/narrow/"), 3, [{"type": "python", "function": "seen:steps"}], distance=5)
    for sample in samples:
        first, invalid, refused, last = results(sample)
        assert (first, refused, last) == ('{"left": 3}', "{'error': 'not backwards'}", '{"left": 0}')
        assert "n: Input should be a valid integer" in invalid
        assert (sample.episode.ending, sample.rewards["agent"], sample.rewards["steps"]) == ("tool", 5, 3)
    shown = script.tokenizer.decode(script.contexts[0])
    assert 'Go.\n\n{"left": 5}' in shown and '"name": "step", "description": "Takes a step."' in shown
    assert "metadata" not in shown and "secret" not in shown


@pytest.mark.slow
def test_its_mcp_tools_are_the_models(url):
    script = Script([hermes("buy", f'{{"item": "{item}"}}') for item in ("tea", "moon", "milk")])
    for sample in script.play(agent(f"{url}/shop"), samples=2, prompt=""):
        first, refused, last = results(sample)
        assert (first, last) == ("tea", "tea and milk") and "not for sale" in refused
        assert (sample.episode.ending, sample.rewards) == ("tool", {"agent": 1})
        assert sample.episode.prompt == [{"role": "user", "content": "Buy two things."}]


@pytest.mark.slow
def test_a_late_step_counts_and_is_not_taken_for_the_next(url, own):
    def turns():
        yield step(99)
        (own / "gate").touch()
        yield from (step(1), DONE)

    said = turns()
    (sample,) = Script(lambda _: next(said)).play(agent(f"{url}/walk", timeoutSeconds=3), gate=str(own / "gate"))
    assert "timed out" in results(sample)[0] and results(sample)[1] == '{"left": 900}'
    assert sample.rewards == {"agent": 100}


@pytest.mark.slow
def test_a_session_outlasts_a_long_turn_but_not_its_server():
    with serve("openenv_games.py", openenv_python()) as (process, url):
        walk = session(f"{url}/walk")
        (tool,) = walk.tools()
        walk.reset({})
        time.sleep(3)  # the server drops a client that leaves a ping unanswered for 2 s
        assert tool.function(n=1) == '{"left": 999}'
        process.kill()
        process.wait()
        with pytest.raises(Broken, match="is gone"):
            tool.function(n=1)
        walk.close()


@pytest.mark.slow
def test_a_full_server_and_a_failed_reset_name_their_cause(url):
    first, second = session(f"{url}/narrow"), session(f"{url}/narrow", timeoutSeconds=0.2)
    with pytest.raises(Broken, match=r"could not reset.*str"):
        first.reset({"goal": "far"})
    with pytest.raises(Broken, match="max_concurrent_envs"):
        second.reset({})
    first.close()


def test_a_server_that_cannot_be_reached_is_refused_at_the_start():
    with nobody_listening() as url, pytest.raises(UserError, match=r"environments\[0\]: the OpenEnv server .*/schema"):
        Script([]).play(agent(url))
