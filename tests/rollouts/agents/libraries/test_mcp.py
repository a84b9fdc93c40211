"""Tools from a real MCP server, on standard input and over HTTP."""

import json
import sys

import psutil
import pytest

from rljob_api.errors import UserError
from tests.rollouts.agents.libraries.serving import SERVED, nobody_listening, serve
from tests.rollouts.agents.scripted import Script, hermes, results
from tests.support.agents import agent_spec, assert_trained_in_context
from tests.support.jobs import run_job

pytestmark = pytest.mark.usefixtures("own")
COMMAND = {"type": "mcp", "command": [sys.executable, str(SERVED / "mcp_tools.py")]}
DONE = "Done.<|im_end|>"
DIGITS = """
def total(completions, **_):
    said = ("".join(message["content"] for message in each if message["role"] == "tool") for each in completions)
    return [sum(map(int, filter(str.isdigit, text))) for text in said]
"""


@pytest.fixture(params=["command", "url"])
def tool(request, own):
    if request.param == "command":
        yield COMMAND
    else:
        with serve("mcp_tools.py") as (_, url):
            yield {"type": "mcp", "url": f"{url}/mcp"}


def act(what):
    return hermes("act", json.dumps({"what": what}))


def assert_ended(*pids):
    for process in (psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)):
        assert not psutil.wait_procs([process], 2)[1] or process.status() == "zombie"


def servers(folder):
    return [int(file.name.removeprefix("server-")) for file in folder.glob("server-*")]


@pytest.mark.slow
def test_a_job_trains_on_its_tools(tool, own):
    (own / "digits.py").write_text(DIGITS)
    rewards = [{"type": "python", "function": "digits:total"}]
    result = run_job(agent_spec(own, {"tools": [tool]}, rewards=rewards, steps=1), own)
    assert_trained_in_context(result)
    assert result.metrics[0]["tool/step/calls"] >= 18 and result.metrics[0]["tool/step/errors"] == 0


def test_the_model_sees_a_tools_errors_and_a_server_that_is_gone_breaks_the_episode(tool):
    seen = {
        hermes("step", '{"n": 2}'): "Took [2].",
        hermes("step", '{"n": "far"}'): "valid integer",
        act("refuse()"): "{'error': 'not today'}",
        act("['é', Image(data=b'', format='png')]"): "é\n[image left out]",
    }
    turns = iter([*seen, DONE, act("os._exit(1)")])
    script = Script(lambda _: next(turns))
    whole, lost = script.play({"tools": [tool], "concurrency": 1}, groups=2)
    assert all(text in result for text, result in zip(seen.values(), results(whole), strict=True)), results(whole)
    assert [call.failed for call in whole.episode.calls] == [False, True, True, False]
    assert "MCP server" in lost.broken and "is gone" in lost.broken
    shown = script.tokenizer.decode(script.contexts[0])
    assert '"name": "step", "description": "Takes a step."' in shown and '"required": ["n"]' in shown


@pytest.mark.slow
def test_each_episode_has_its_own_server_which_ends_with_its_children(own):
    turns = [hermes("step", '{"n": 1}'), act("subprocess.Popen(['sleep', '1000']).pid"), DONE]
    samples = Script(turns).play({"tools": [COMMAND]}, samples=2)
    assert [results(sample)[0] for sample in samples] == ["Took [1]."] * 2
    assert len(servers(own)) == 3  # the first told which tools there are
    assert_ended(*servers(own), *(int(results(sample)[1]) for sample in samples))


@pytest.mark.slow
def test_a_hung_server_ends_with_its_killed_episode(own):
    (sample,) = Script([act("os.kill(os.getppid(), 9) or time.sleep(1000)"), DONE]).play({"tools": [COMMAND]})
    assert "crashed" in results(sample)[0]
    assert_ended(*servers(own))


@pytest.mark.slow
def test_the_session_goes_on_after_a_late_call():
    with serve("mcp_tools.py") as (_, url):
        tool = {"type": "mcp", "url": f"{url}/mcp"}
        Script([DONE]).play({"tools": [tool]})  # waits until it is up
        script = Script([act("anyio.sleep(1000)"), act("'next'"), DONE])
        (sample,) = script.play({"tools": [tool | {"timeoutSeconds": 5}]})
    late, following = results(sample)
    assert "timed out" in late and following == "next"


@pytest.mark.parametrize(
    ("command", "problem"),
    [(["no-such-server"], "`no-such-server` does not answer.*No such file"), (["true"], "talks MCP"), (None, "/mcp")],
)
def test_a_server_that_cannot_be_reached_is_refused_at_the_start(command, problem):
    with nobody_listening() as url, pytest.raises(UserError, match=rf"tools\[0\]: the MCP server .*{problem}"):
        Script([]).play({"tools": [{"type": "mcp"} | ({"command": command} if command else {"url": url})]})
