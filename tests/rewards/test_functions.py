"""Functions written for TRL and for verl work unchanged."""

import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from rljob_api.errors import ManifestError, UserError
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.data.rows import Rows
from rljob_worker.data.sources import sources_of
from rljob_worker.rewards.rules import check_rewards
from rljob_worker.rewards.total import total_reward
from tests.data.helpers import spec_for, user, write_lines
from tests.rewards.helpers import ROW, function, score, values

CHAT = replace(ROW, prompt=[user("Q")])


def test_a_trl_function_gets_what_trl_gives():
    spec = function(
        """
        def f(prompts, completions, completion_ids, level, answer, trainer_state, log_metric, scale, **columns):
            assert (prompts, completion_ids) == (["Q", "Q"], [[7], [7, 7]])
            assert (level, columns["Level"], answer, trainer_state.global_step) == ([2, 2], [2, 2], [4, 4], 3)
            log_metric("seen", len(completions))
            columns["log_extra"]("length", [len(text) for text in completions])
            return [scale if text == "a" else None for text in completions]
        """,
        args={"scale": 0.5},
    )
    ((first, second),) = score(spec, ["a", "bc"])
    assert first == {"f": 0.5, "f/seen": 2, "f/length": 1, "f/error": 0}
    assert second == {"f": None, "f/seen": 2, "f/length": 2, "f/error": 0}


def test_a_conversation_gets_its_completions_as_messages():
    spec = function("def f(completions): return (c == [{'role': 'assistant', 'content': 'a'}] for c in completions)")
    assert values(score(spec, ["a", "b"], row=CHAT)) == [[1, 0]]


@pytest.mark.slow
def test_trls_own_rewards_work_unchanged():
    spec = RewardSpec(type="python", name="f", function="trl.rewards:think_format_reward")
    assert values(score(spec, ["<think>a</think>b", "b"], row=CHAT)) == [[1, 0]]
    spec = RewardSpec(type="python", name="f", function="trl.rewards:accuracy_reward")
    row = replace(CHAT, columns={"solution": r"$\frac{1}{2}$"})
    assert values(score(spec, [r"\boxed{0.5}", r"\boxed{2}"], row=row)) == [[1, 0]]


def test_the_calls_of_an_async_function_overlap():
    source = """
        import asyncio
        everyone = asyncio.Barrier(6)
        async def f(completions, **columns):
            await everyone.wait()
            return [1.0]
        """
    assert values(score(function(source, concurrency=6), *[["a"]] * 6, at_once=True)) == [[1]] * 6


def test_a_plain_function_may_use_alarms_event_loops_and_arrays():
    source = """
        import array, asyncio, signal
        def f(completions):
            signal.signal(signal.SIGALRM, print)
            return array.array("d", [asyncio.run(asyncio.sleep(0, 2))])
        """
    assert values(score(function(source), ["a"], ["b"])) == [[2], [2]]


def test_an_async_function_behind_a_plain_decorator():
    source = """
        async def hidden(completions): return [3]
        def f(completions): return hidden(completions)
        """
    assert values(score(function(source), ["a"], ["b"])) == [[3], [3]]


def test_a_verl_function_gets_what_verl_gives():
    columns = {"data_source": "gsm8k", "reward_model": {"ground_truth": 4}, "extra_info": {"index": 9}}
    source = """
        def f(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
            if data_source == "quiz":
                return extra_info["level"] * (solution_str == ground_truth)
            assert (data_source, ground_truth, extra_info) == ("gsm8k", 4, {"index": 9})
            return {"score": bonus, "acc": solution_str == "4", "pred": solution_str}
        """
    theirs, ours = score(function(source, args={"bonus": 5}), (replace(CHAT, columns=columns), ["4"]), ["4", "5"])
    assert theirs == [{"f": 5, "f/acc": 1, "f/error": 0}]
    assert values([ours]) == [[2, 0]]


@pytest.mark.parametrize(
    ("signature", "source"),
    [
        ("verl", "def f(origin, text, truth, more=None): return text == truth and more['level'] == 2"),
        ("trl", "def f(asked, said, **columns): return [text == '4' for text in said]"),
        ("trl", "def f(**given): return [text == '4' for text in given['completions']]"),
    ],
)
def test_signature_settles_a_doubtful_case(signature, source):
    with pytest.raises(UserError, match="Set `signature: trl`"):
        check_rewards([function(source)])
    assert values(score(function(source, signature=signature), ["4", "5"])) == [[1, 0]]


@pytest.mark.parametrize(
    ("parameters", "said", "wanted"),
    [
        ("predict_str, ground_truth", "predict_str", "ground_truth"),
        ("predict_str, ground_truth, use_boxed=True, format_score=None", "predict_str", "ground_truth"),
        ("ground_truth, model_output, **more", "model_output", "ground_truth"),
        ("response, answer, extra_info", "response", "answer"),
        ("data_source, solution_str, gt=None, extra_info=None", "solution_str", "gt"),
        ("solution_str, answer=None", "solution_str", "answer"),
        ("data_source, response='', ground_truth='', **more", "response", "ground_truth"),
        ("solution_str, gt, label=None", "solution_str", "label is None and gt"),
        ("completion, test_cases", "completion", "test_cases"),
        ("source, text, truth, format_score=0.1", "text", "truth"),
    ],
)
def test_verls_other_names_get_the_completion_and_the_ground_truth(parameters, said, wanted, caplog):
    source = f"""
        def compute_score({parameters}):
            return ({said}, {wanted}) == ("said", "4") and not isinstance(locals().get("format_score"), dict)
        """
    assert values(score(function(source, name="f", function="mine:compute_score"), ["said", "4"])) == [[1, 0]]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("parameters", "signature", "message"),
    [
        ("said, ground_truth", None, "its parameter `said` does not say what it takes. Name it one of data_source"),
        ("said, wanted", "verl", "its parameter `said`"),
        ("said, wanted, extra_info", "verl", "its parameter `said`"),
        ("answer, solution", None, "its parameter `answer`"),
        ("said, **columns", "trl", "If it takes the completions, name it `completions`"),
        ("completion_ids, levl", None, "needs `levl`"),
    ],
)
def test_no_value_is_guessed_into_a_parameter(parameters, signature, message):
    spec = function(f"def compute_score({parameters}): ...", function="mine:compute_score", signature=signature)
    with pytest.raises(UserError, match=message):
        check_rewards([spec], ROW)


@pytest.mark.parametrize(
    ("source", "row", "warning"),
    [
        ("def compute_score(a, b, c): return b == c", ROW, "gets data_source as `a`, solution_str as `b`, ground_t"),
        ("def compute_score(data_source, said='', **more): return 1", ROW, "never sees the completions, unless"),
        ("def compute_score(solution_str, target=9): return target == 9", ROW, "keeps the default of `target`"),
        ("def compute_score(prompts, level): return [1]", ROW, "never sees the completions"),
        ("def compute_score(solution_str, ground_truth): return 1", replace(ROW, answer=None), "gets None as the"),
    ],
)
def test_a_doubtful_call_is_made_with_one_warning(source, row, warning, caplog):
    assert values(score(function(source, name="f", function="mine:compute_score"), ["4"], ["4"], row=row)) == [[1]] * 2
    (message,) = caplog.messages
    assert message.startswith(f"spec.rewards[0] (f) {warning}")


@pytest.mark.parametrize(
    "source",
    [
        """
        def f(data_sources, solution_strs, ground_truths, extra_infos):
            assert (data_sources, [info["level"] for info in extra_infos]) == (["quiz"] * 2, [2] * 2)
            return [{"score": said == wanted} for said, wanted in zip(solution_strs, ground_truths)]
        """,
        "def f(predicts, ground_truths): return [a == b for a, b in zip(predicts, ground_truths)]",
    ],
)
def test_a_batched_verl_function_gets_a_whole_group(source):
    assert values(score(function(source), ["4", "5"], row=CHAT)) == [[1, 0]]


@pytest.mark.parametrize(
    ("record", "columns", "truth"),
    [
        ({"reward_model": '{"ground_truth": 7}', "extra_info": '{"index": 1}'}, {}, 7),
        ({"reward_model": {"ground_truth": 7}, "extra_info": {"index": 1}, "answer": "long"}, {}, 7),
        ({"reward_model": {"ground_truth": 7}, "extra_info": {"index": 1}, "fixed": "8"}, {"answer": "fixed"}, "8"),
    ],
)
def test_verls_columns_may_be_json_text_or_be_overruled(record, columns, truth):
    spec = spec_for({"path": write_lines("a.jsonl", [{"prompt": "Q", **record}]), "columns": columns})
    with closing(Rows(spec, sources_of(spec.data, "train"))) as rows:
        (row,) = rows
    source = f"def f(solution_str, ground_truth, extra_info): return extra_info['index'] * (ground_truth == {truth!r})"
    assert values(score(function(source), ["a"], row=row)) == [[1]]


@pytest.mark.parametrize(
    "source",
    [
        "def f(limit, unused=0): return lambda completions, **_: [len(text) / limit for text in completions]",
        """
        class f:
            def __init__(self, limit): self.limit = limit
            def __call__(self, solution_str): return len(solution_str) / self.limit
        """,
    ],
)
def test_a_factory_is_called_with_args(source):
    assert values(score(function(source, args={"limit": 4}), ["a", "bc"])) == [[0.25, 0.5]]


@pytest.mark.slow
def test_trls_own_factories_work_unchanged():
    spec = RewardSpec(type="python", name="f", function="trl.rewards:get_soft_overlong_punishment")
    with pytest.raises(UserError, match=r"needs `max_completion_len`, `soft_punish_cache` for that. Set them"):
        check_rewards([spec])
    spec = spec.model_copy(update={"args": {"max_completion_len": 4, "soft_punish_cache": 2}})
    assert values(score(spec, ["ab", "abc", "abcde"])) == [[0, -0.5, -1]]
    spec = RewardSpec(type="python", name="f", function="trl.rewards:get_repetition_penalty_reward")
    assert values(score(spec, ["abc", "abcd"])) == [[0, -0.5]]


def test_maps_in_args_have_the_order_that_a_cluster_gives_them(caplog):
    spec = function("def f(solution_str, parts): return list(parts) == ['a', 'b']", args={"parts": {"b": 1, "a": 2}})
    assert values(score(spec, ["x"])) == [[1]]
    assert "gets the keys of args.parts sorted" in caplog.text


def test_a_file_may_be_named_by_its_path_and_import_its_neighbours():
    Path("my-rewards").mkdir()
    Path("my-rewards/helper.py").write_text("VALUE = 6")
    Path("my-rewards/math.py").write_text("import helper, math\ndef f(solution_str): return math.floor(helper.VALUE)")
    assert values(score(RewardSpec(type="python", function="my-rewards/math.py:f"), ["a"])) == [[6]]


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        ("", {"function": "other:f"}, "spec.rewards[0].function: there is no other.py"),
        ("def brevity(): ...", {"function": "mine:brevty"}, "Did you mean `brevity`?"),
        ("import no_such_package", {}, "mine imports `no_such_package`, which is not installed"),
        ("\n1 / 0", {}, "importing mine raised ZeroDivisionError: division by zero (mine.py, line 2)"),
        ("def f(:", {}, "SyntaxError: invalid syntax (mine.py, line 1)"),
        ("import os; os._exit(3)", {}, "cannot be loaded: its process ended with exit code 3"),
        ("def f(limit): ...", {}, "If it returns the reward function, give its parameters in args"),
        ("def f(): return 1", {}, "has no parameter for the completions, and returns no function"),
        ("def f(completions): ...", {"args": {"completions": []}}, "would hide the completions"),
        ("f = 1", {}, "mine:f is not a function"),
        ("def f(completions, levl): ...", {}, "needs `levl`, which is neither a column nor in args. Did you mean"),
        ("def f(completions, scale=1): ...", {"args": {"scael": 2}}, "has no parameter `scael`"),
    ],
)
def test_a_function_that_cannot_work_fails_before_training(source, fields, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_rewards([function(source, **fields)], ROW)


@pytest.mark.parametrize(
    ("result", "message"),
    [("[1]", "gave 1 rewards for 2 completions"), ("1.0", "must give a list"), ("['1', '0']", "must be a number")],
)
def test_a_result_of_the_wrong_shape_fails_at_once(result, message):
    with pytest.raises(UserError, match=message):
        score(function(f"def f(completions): return {result}"), ["a", "b"])


def test_the_total_is_the_weighted_sum_of_what_applies():
    specs = [RewardSpec(type="math", name=name, weight=2.0, error_score=-1.0) for name in "abc"]
    assert total_reward(specs, {"a": 0.25, "a/acc": 9, "a/error": 0, "b": None, "c": None, "c/error": 1}) == -1.5


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"type": "math", "function": "a:b"}, "function: math rewards have no such field. Remove it; it is for"),
        ({"type": "python", "function": "a:b", "path": "x"}, "path: python rewards have no such field"),
        ({"type": "model", "path": "x", "timeoutSeconds": 1}, "timeoutSeconds: model rewards have no such field"),
        ({"type": "http", "url": "http://x", "label": "a"}, "label: http rewards have no such field"),
        ({"type": "python"}, "function: is required"),
        ({"type": "model"}, "path: is required"),
        ({"type": "http", "url": "grader/score"}, "url: must start with http://"),
    ],
)
def test_each_type_has_its_own_fields(reward, message):
    with pytest.raises(ManifestError, match=re.escape(f"spec.rewards[0].{message}")):
        spec_for("a.jsonl", rewards=[reward])


def test_a_reward_process_starts_without_numpy():
    spec = function("import sys\ndef f(completions): return [int('numpy' in sys.modules)]")
    assert values(score(spec, ["a"])) == [[0]]
