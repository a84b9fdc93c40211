"""Tools and environments in their real processes."""

import json

import psutil
import pytest

from rljob_api.errors import UserError
from rljob_worker.core.records import Row
from rljob_worker.rollouts.agents import tool_use
from rljob_worker.rollouts.agents.breakage import Breakage
from tests.rollouts.agents.scripted import Script, hermes, results

pytestmark = pytest.mark.usefixtures("own")
ACT, ECHO = ({"type": "python", "function": f"own:{name}"} for name in ("act", "echo"))
COUNTER = {"type": "python", "factory": "own:Counter"}
DONE = "Done.<|im_end|>"


def act(what):
    return hermes("act", json.dumps({"what": what}))


def test_the_model_sees_its_mistakes_and_a_late_hung_or_crashed_tool_is_replaced(monkeypatch):
    monkeypatch.setattr(tool_use, "_GRACE_SECONDS", 0.5)
    seen = {
        hermes("echo", "{text: 1}"): "cannot be read",
        hermes("echo", '"hello"'): "cannot be read",
        hermes("ecco"): "Tool ecco not found",
        hermes("echo", '{"txt": "a"}'): "unexpected keyword argument 'txt'",
        act("1 / 0"): "{'error': 'division by zero'}",
        act("time.sleep(1000)"): "timed out after 0.3 s",
        act("asyncio.sleep(1000)"): "timed out after 0.3 s",
        act("freeze()"): "its process was killed",
        act("os._exit(3)"): "its process crashed",
    }
    script = Script([*seen, act("subprocess.Popen(['sleep', '1000']).pid"), DONE])
    (sample,) = script.play({"tools": [ACT | {"timeoutSeconds": 0.3}, ECHO]})
    *errors, left_running = results(sample)
    assert all(expected in error for expected, error in zip(seen.values(), errors, strict=True)), errors
    assert (sample.episode.ending, [call.failed for call in sample.episode.calls]) == ("answer", [True] * 9 + [False])
    assert {call.tool for call in sample.episode.calls} == {"echo", "act", "unknown"}
    assert not psutil.pid_exists(int(left_running)) or psutil.Process(int(left_running)).status() == "zombie"


def test_a_slow_tool_holds_up_only_its_own_episode_and_each_gets_its_own_result():
    second = act("pathlib.Path(f'second-{current_episode().sample}').touch()")
    samples = Script([act("meet(3)"), second, DONE]).play({"tools": [ACT]}, samples=4)
    assert [results(sample)[0] for sample in samples] == ["0", "1", "2", "3"]


def test_how_an_episode_ends(own):
    ran = act("pathlib.Path('ran').touch()")
    cases = {
        "maxTurns": [act("1"), act("[{'type': 'text', 'text': '2'}]"), ran],
        "tool": [act("end('Solved.')").removesuffix("<|im_end|>") + ran],
        "maxTokens": [act("'long ' * 2000")],
        "cut off": [ran.removesuffix("<|im_end|>")],
    }
    script = Script(lambda context: next(turns))
    turns = iter([turn for case in cases.values() for turn in case])
    agent = {"tools": [ACT], "maxTurns": 3, "maxTokens": 4000, "concurrency": 1}
    samples = script.play(agent, groups=4)
    assert [sample.episode.ending for sample in samples] == ["maxTurns", "tool", "maxTokens", "maxTokens"]
    assert [sample.truncated for sample in samples] == [False, False, True, True]
    assert [results(sample) for sample in samples] == [["1", "2"], ["Solved."], [], []]
    assert not (own / "ran").exists()
    for sample, case in zip(samples, cases.values(), strict=True):
        assert sample.token_ids.tolist() == script.ids("".join(case)) and sample.traces[0].loss_mask[-1]


def test_environments_give_a_reward_are_shown_to_rewards_and_are_closed(own):
    script = Script([hermes("add", '{"n": 2}'), DONE])
    rewards = [{"type": "python", "function": "own:of_environments"}]
    agent = {"environments": [COUNTER | {"name": "up"}, {"type": "python", "factory": "own:Other", "name": "other"}]}
    samples = script.play(agent, 3, rewards, start=5, environment="up")
    assert [(s.rewards["agent"], s.rewards["of_environments"]) for s in samples] == [(7, 17)] * 3, script.warnings
    shown = script.tokenizer.decode(script.contexts[0])
    assert '"name": "add"' in shown and not any(f'"{name}"' in shown for name in ("reset", "get_reward", "close"))
    assert not list(own.glob("open-*"))


def test_an_episode_that_breaks_has_no_reward_and_its_environment_is_closed(own):
    turns = iter([DONE, act("time.sleep(1000)"), act("os._exit(1)")])
    script = Script(lambda _: next(turns))
    agent = {"tools": [ACT], "environments": [COUNTER], "timeoutSeconds": 3, "concurrency": 1}
    whole, late, crashed = script.play(agent, rewards=[{"type": "math"}], groups=3)
    assert not whole.broken and "agent.timeoutSeconds" in late.broken and "crashed" in crashed.broken
    assert late.rewards == crashed.rewards == {} and len(script.warnings) == 2
    assert len(list(own.glob("open-*"))) == 1  # the crashed one's


def test_broken_groups_are_a_streak_only_if_they_started_in_a_row():
    scattered, at_the_start = Breakage(print), Breakage(print)
    for number in (*range(1, 200, 2), *range(0, 200, 2)):
        scattered.account(number, Row(number, "rows", ""), ["no such row" if number % 2 else None])
    with pytest.raises(UserError, match=r"row 3 broke: wrong\. So did all of 4"):
        for number in (3, 2, 1, 0):
            at_the_start.account(number, Row(number, "rows", ""), ["wrong"])


def test_a_program_that_runs_out_of_turns_is_no_better_than_the_others():
    script = Script(lambda _: DONE)
    samples = script.play({"program": "own:chat", "maxTurns": 2}, samples=2)
    assert [(s.episode.ending, s.rewards["agent"]) for s in samples] == [("answer", -3), ("maxTurns", -3)]
    assert "HTTP Error 400" in script.warnings[0]


def test_the_verifier_does_not_find_the_answer_in_a_tools_result():
    answers = iter(["I do not know.<|im_end|>", "It is \\boxed{7}.<|im_end|>"])
    script = Script(lambda context: next(answers) if len(script.contexts) % 2 == 0 else act("r'\\boxed{%d}' % (3 + 4)"))
    samples = script.play({"tools": [ACT], "concurrency": 1}, rewards=[{"type": "math"}], groups=2)
    assert [(results(sample), sample.rewards["math"]) for sample in samples] == [(["\\boxed{7}"], n) for n in (0, 1)]


def test_the_sandbox_runs_the_models_code_without_the_jobs_files():
    programs = ["print(6 * 7)", "print(open('own.py').read())", "while True: pass"]
    turns = [*(hermes("python", json.dumps({"code": code})) for code in programs), DONE]
    (sample,) = Script(turns).play({"tools": [{"type": "sandbox", "timeoutSeconds": 2}]})
    product, reading, endless = results(sample)
    assert product == "42" and "Error" in reading and endless == "It was stopped after 2 s."


@pytest.mark.parametrize(
    ("agent", "problem"),
    [
        ({"tools": [{"type": "python", "function": "own:undocumented"}]}, r"tools\[0\].*Google-style docstring"),
        ({"tools": [{"type": "python", "function": "own:ecko"}]}, "Did you mean `echo`"),
        ({"program": "own:echo"}, r"run\(row, base_url, api_key\)"),
        pytest.param({"tools": [ECHO, ECHO]}, "two tools are called `echo`", marks=pytest.mark.slow),
        ({"environments": [{"type": "python", "factory": "threading:Event"}]}, "has no `reset`"),
    ],
)
def test_what_can_never_work_is_refused_at_the_start(agent, problem):
    with pytest.raises(UserError, match=problem):
        Script([]).play(agent)
