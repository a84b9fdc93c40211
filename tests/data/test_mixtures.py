"""Weights and rewards for each source, and rows that retire."""

import itertools
import json
import random
from collections import Counter
from fractions import Fraction

import pytest
import torch

from rljob_api.errors import ManifestError, UserError
from rljob_api.validation import parse_spec
from rljob_worker.data.loading import load_data
from rljob_worker.data.retirement import create_schedule
from rljob_worker.data.schedule import interleaved
from rljob_worker.rewards.rules import check_rewards
from rljob_worker.runtime.ranks import Ranks
from tests.algorithms.toy import toy_spec, weights_in, without_costs
from tests.support.jobs import read_rows, run_job, write_manifest, write_rows
from tests.support.manifests import rljob
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_tokenizer
from tests.training.test_resume import run_attempts

MATH, MINE = {"type": "math"}, {"type": "python", "function": "toy:low"}


def source(name, rows, **fields):
    return {"path": write_rows(f"{name}.jsonl", [{"prompt": f"{name}{n}"} for n in range(rows)]), **fields}


def spec_of(train, data=(), **fields):
    sections = {"algorithm": {"name": "grpo"}, "models": {"actor": {"path": "model"}}, "rewards": [MINE]}
    return parse_spec(sections | {"data": {"train": train, **dict(data)}, "batchSize": 4} | fields)


def schedule_of(spec):
    return create_schedule(load_data(spec, tiny_tokenizer(), 512).train, spec)


def test_without_weights_the_order_is_that_of_the_first_release():
    schedule = schedule_of(spec_of([source("a", 4), source("b", 6)], seed=3))
    released = [[8, 7, 6, 0], [3, 4, 5, 9], [1, 2], [9, 6, 0, 7], [4, 8, 3, 5], [1, 2]]
    assert [[draw.row for draw in schedule.draws(number)] for number in range(6)] == released


def test_any_stretch_of_turns_has_its_shares_and_can_be_found_without_those_before():
    chance = random.Random(0)
    for _ in range(20):
        weights = [Fraction(chance.randint(1, 50), 10) for _ in range(chance.randint(1, 5))]
        whole, start = list(itertools.islice(interleaved(weights, 0), 300)), chance.randrange(200)
        assert list(itertools.islice(interleaved(weights, start), 100)) == whole[start : start + 100]
        for index, weight in enumerate(weights):
            turns = [turn for owner, turn in whole if owner == index]
            assert turns == list(range(len(turns)))
            assert abs(len(turns) - 300 * weight / sum(weights)) < 2


def test_each_source_gets_its_share_and_goes_through_its_own_epochs():
    schedule = schedule_of(spec_of([source("a", 3, weight=0.75), source("b", 20, weight=0.25)]))
    batches = [schedule.batch(number) for number in range(20)]
    assert all(Counter(each.row.source for each in batch) == {"a": 3, "b": 1} for batch in batches)
    drawn = [(each.epoch, each.row.prompt) for batch in batches for each in batch]
    assert sorted(drawn) == sorted(
        [*((n, f"a{k}") for n in range(20) for k in range(3)), *((0, f"b{k}") for k in range(20))]
    )
    assert schedule.total_steps == 6


@pytest.mark.parametrize("weight", [None, 1])
@pytest.mark.parametrize("last_batch", ["keep", "drop"])
def test_until_a_row_retires_the_order_is_the_same(weight, last_batch):
    train, data = [source("a", 10, weight=weight)], {} if weight else {"lastBatch": last_batch}
    plain, retiring = schedule_of(spec_of(train, data)), schedule_of(spec_of(train, data | {"retireSolved": {}}))
    for number in range(9):
        assert retiring.draws(number) == plain.draws(number)
        retiring.note([False] * len(plain.draws(number)))


@pytest.mark.parametrize(("staleness", "weight"), [(0, None), (2, None), (2, 1)])
def test_retirement_depends_neither_on_how_far_generation_is_ahead_nor_on_resumes(staleness, weight):
    fields = {"algorithm": {"name": "grpo", "maxStaleness": staleness}, "allocation": "hf.d1+d1"}
    spec = spec_of([source("a", 6, weight=weight), source("b", 6, weight=weight)], {"retireSolved": {}}, **fields)
    fresh = schedule_of(spec)

    def run(chance):
        schedule, batches = create_schedule(fresh._dataset, spec), []
        for number in range(30):
            schedule.draws(number + chance.randint(0, staleness))
            if chance.random() < 0.3:
                state, schedule = json.loads(json.dumps(schedule.state())), create_schedule(fresh._dataset, spec)
                schedule.load_state(state, number)
            batches.append(schedule.draws(number))
            schedule.note([row < 4 or (row == 4 and epoch % 2) for epoch, row in batches[-1]])
        return batches

    first, *others = (run(random.Random(seed)) for seed in range(4))
    assert others == [first] * 3
    visits = Counter(row for batch in first for _, row in batch)
    assert all(2 <= visits[row] <= 2 + bool(staleness) for row in range(4))
    assert min(visits[row] for row in range(4, 12)) > 8


def test_when_all_rows_have_retired_all_come_back():
    schedule = schedule_of(spec_of([source("a", 6)], {"retireSolved": {"visits": 1}}))
    for number in range(4):
        schedule.note([True] * len(schedule.draws(number)))
    assert (schedule.is_exhausted, schedule.retired_rows, len(schedule.draws(4))) == (True, 6, 4)


def test_a_source_needs_answers_only_for_its_own_rewards():
    sums = {"path": write_rows("sums.jsonl", [{"prompt": "1 + 1", "answer": "2"}]), "rewards": ["math"]}
    schedule_of(spec_of([sums, source("poems", 2, rewards=["low"])], rewards=[MATH, MINE]))
    with pytest.raises(UserError, match=r"poems\.jsonl, line 1: has no ground truth"):
        schedule_of(spec_of([sums | {"rewards": None}, source("poems", 2, rewards=["math"])], rewards=[MATH, MINE]))


def test_a_reward_is_checked_against_a_row_of_its_own_source(tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, topik): ...")
    rewards = [MATH, {"type": "python", "function": f"{tmp_path}/mine.py:f"}]
    sums = {"path": write_rows("sums.jsonl", [{"prompt": "1 + 1", "answer": "2"}]), "rewards": ["math"]}
    poems = source("poems", 2, rewards=["f"])
    for spec in (spec_of([sums, poems], rewards=rewards), spec_of([sums], {"eval": [poems]}, rewards=rewards)):
        with pytest.raises(UserError, match="topik"):
            check_rewards(spec.rewards, *load_data(spec, tiny_tokenizer(), 512).first_rows)


def test_weights_that_add_up_to_one_solve_a_row(tmp_path, actor):
    rewards = [MINE | {"name": f"part{weight}", "weight": weight} for weight in (0.7, 0.2, 0.1)]
    code = "def low(completions, **_): return [1] * len(completions)"
    spec = toy_spec(tmp_path, str(actor), "grpo", code, steps=1, rewards=rewards)
    spec["data"]["retireSolved"] = {"visits": 1}
    run_attempts(Ranks(), spec, tmp_path, "output", [])
    line = read_rows(tmp_path / "output/metrics.jsonl")[-1]
    assert (line["data/retired_rows"], line["eval/pass@1"]) == (4, 1)


@pytest.mark.slow
def test_rljob_sample_plays_every_source(tmp_path, actor):
    result = rljob("sample", write_manifest(tmp_path, mixed_job(tmp_path, actor)), "--rows", 2, "--json")
    played = [(line["source"], line["row"]) for line in map(json.loads, result.stdout.splitlines())]
    assert played == [("easy", 0), ("easy", 1), ("hard", 3), ("hard", 4)], result.stderr


@pytest.mark.parametrize(
    ("train", "data", "fields", "message"),
    [
        ([{"weight": 1}, {}], {}, {}, r"train\[1\].weight: is required"),
        ([{}], {"eval": [{"path": "b", "weight": 1}]}, {}, r"eval\[0\].weight: every held-out row"),
        ([{"weight": 1}], {"lastBatch": "drop"}, {}, "lastBatch: with weights"),
        ([{"rewards": ["lwo"]}], {}, {}, "there is no reward named `lwo`"),
        ([{"rewards": ["low"]}], {}, {"rewards": [MINE, MATH]}, r"rewards\[1\]: no source lists `math`"),
        ([{}], {"retireSolved": {}}, {"algorithm": {"name": "sft"}, "rewards": []}, "retireSolved: it is for a job"),
    ],
)
def test_what_would_do_nothing_is_refused(train, data, fields, message):
    with pytest.raises(ManifestError, match=message):
        spec_of([{"path": "a"} | each for each in train], data, **fields)


SOLVING = """
def easy(prompts, **columns):
    assert all(prompt.startswith("easy") for prompt in prompts)
    return [1 if prompt < "easy2" else index % 2 for index, prompt in enumerate(prompts)]
"""


def mixed_job(folder, actor, **fields):
    rewards = [MINE | {"weight": 0.5}, {"type": "python", "function": "toy:easy"}]
    spec = toy_spec(folder, str(actor), {"name": "grpo", "samplesPerPrompt": 4}, SOLVING, steps=6, rewards=rewards)
    train = [source("easy", 3, weight=3, rewards=["easy"]), source("hard", 5, weight=1, rewards=["low"])]
    train = [each | {"path": str(folder.cwd() / each["path"])} for each in train]
    return spec | {"data": {"train": train, "eval": spec["data"]["eval"], "retireSolved": {}}} | fields


def assert_retired_after(visits, samples):
    seen = Counter(line["prompt"] for line in samples if "rendered_prompt" in line)
    assert seen["easy0"] == seen["easy1"] == visits < seen["easy2"]


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_mixed_job_logs_each_source_and_resumes_exactly(tmp_path, actor, size):
    spec = mixed_job(tmp_path, actor, allocation=f"d{size}")
    spec["data"]["eval"][0]["rewards"] = ["low"]
    run_ranks(size, run_attempts, spec, tmp_path, "whole", [])
    run_ranks(size, run_attempts, spec, tmp_path, "broken", [("training the actor", 1), ("training the actor", 2)])
    whole, broken = (tmp_path / name for name in ("whole", "broken"))
    metrics, samples = without_costs(read_rows(whole / "metrics.jsonl")), read_rows(whole / "samples.jsonl")
    assert (metrics, samples) == (
        without_costs(read_rows(broken / "metrics.jsonl")),
        read_rows(broken / "samples.jsonl"),
    )
    torch.testing.assert_close(weights_in(whole / "model"), weights_in(broken / "model"), rtol=0, atol=0)
    assert_retired_after(2, samples)
    assert [line["data/retired_rows"] for line in metrics[1:]] == [0, 2, 2, 2, 2, 2]
    assert {(line["source"], *line["rewards"]) for line in samples} == {
        ("easy", "easy", "easy/error"),
        ("hard", "low", "low/error"),
    }
    first, hard = metrics[1], [line["reward"] for line in samples if (line["step"], line["source"]) == (1, "hard")]
    assert (first["source/easy/rows"], first["source/hard/rows"]) == (3, 1)
    assert (first["source/easy/reward"], first["source/hard/reward"]) == pytest.approx((2.5 / 3, sum(hard) / 4))


@pytest.mark.slow
def test_with_generation_ahead_a_fork_draws_the_rows_that_the_run_did(tmp_path, actor):
    fields = {"allocation": "hf.d1+d2", "steps": 8, "checkpoint": {"everySteps": 3, "keep": 9}}
    spec = mixed_job(tmp_path, actor, **fields)
    spec["algorithm"]["maxStaleness"], spec["data"]["eval"] = 1, []
    whole = run_job(spec, tmp_path)
    fork = run_job(spec | {"resumeFrom": {"path": str(whole.folder), "step": 3}}, tmp_path, "fork")
    rows = [[(line["step"], line["epoch"], line["row"]) for line in each.samples] for each in (whole, fork)]
    assert rows[0] == rows[1]
    assert_retired_after(3, whole.samples)


@pytest.mark.slow
def test_a_reward_model_scores_only_its_own_source(tmp_path, actor, scorer):
    rewards = [MINE, {"type": "model", "path": str(scorer)}]
    spec = toy_spec(tmp_path, actor, "grpo", steps=2, batchSize=1, rewards=rewards)
    train = [{"path": "train.jsonl", "rewards": ["low"]}, {"path": "held.jsonl", "rewards": ["model"]}]
    samples = run_job(spec | {"data": {"train": [each | {"weight": 1} for each in train]}}, tmp_path).samples
    assert {(line["source"], *line["rewards"]) for line in samples} == {
        ("train", "low", "low/error"),
        ("held", "model"),
    }
