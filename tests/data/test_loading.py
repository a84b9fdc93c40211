"""Limits, counts, fingerprints and the order of batches."""

import pickle
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from rljob_api.errors import UserError
from rljob_worker.core.records import Example, Row, Tokens
from rljob_worker.data.dataset import Dataset, write_dataset
from rljob_worker.data.loading import load_data
from rljob_worker.data.notes import Notes
from rljob_worker.data.schedule import Schedule, shuffled
from tests.data.helpers import spec_for, write_lines
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_tokenizer


def load(prompts, context=512, algorithm="grpo", data=None, **settings):
    spec = spec_for(write_lines("a.jsonl", [{"prompt": p} for p in prompts]), algorithm, data, **settings)
    return load_data(spec, tiny_tokenizer(chat=False), context), spec


def schedule_of(rows, **settings):
    data, spec = load(map(str, range(rows)), **settings)
    return Schedule(data.train, spec), data.counts


def ids(schedule, batches):
    return [[example.row.id for example in schedule.batch(number)] for number in range(batches)]


def test_a_prompt_leaves_room_for_what_is_sampled():
    prompts = ["abcd", "abc", "a"]  # with BOS and 8 new tokens, the second just fits
    data, _ = load(prompts, context=12)
    assert [(example.row.id, example.row.prompt) for example in data.train] == [(0, "abc"), (1, "a")]
    assert (data.counts["rows"], data.counts["dropped"], data.counts["truncated"]) == (2, 1, 0)
    data, _ = load(prompts, context=12, data={"overlong": "truncate"})
    assert (data.counts["rows"], data.counts["dropped"], data.counts["truncated"]) == (3, 0, 1)
    with pytest.raises(UserError, match=r"a.jsonl, line 1: has 5 tokens, over the limit of 4 tokens that sampling"):
        load(prompts, context=12, data={"overlong": "fail"})
    with pytest.raises(UserError, match="no row is left: 1 are longer"):
        load(prompts[:1], context=12)
    with pytest.raises(UserError, match="maxNewTokens: 8 leaves no room"):
        load(prompts, context=8)


def test_an_eval_job_takes_the_held_out_rows_or_else_the_training_rows():
    data, spec = load(["a"], algorithm="eval")
    assert (len(data.train), list(data.eval), Schedule(data.train, spec).total_steps) == (0, ["a"], 0)
    data, _ = load(["a"], algorithm="eval", data={"eval": [{"path": write_lines("b.jsonl", [{"prompt": "b"}])}]})
    assert (list(data.eval), data.first_rows[0].prompt, data.counts["eval_rows"]) == (["b"], "b", 1)


def test_a_math_reward_needs_its_ground_truths_before_any_model_loads():
    write_lines("a.jsonl", [{"prompt": "a", "answer": 0}, {"prompt": "b", "tests": "x"}])
    with pytest.raises(UserError, match=r"a.jsonl, line 2: has no ground truth"):
        load_data(spec_for("a.jsonl", rewards=[{"type": "math"}]), tiny_tokenizer(), 512)
    mixed = spec_for("a.jsonl", rewards=[{"type": "math"}, {"type": "python", "function": "m:f"}])
    assert load_data(mixed, tiny_tokenizer(), 512).first_rows[0].columns == {"prompt": "a", "answer": 0, "tests": None}


def test_a_code_reward_needs_every_rows_tests_before_any_model_loads():
    def loaded(*rows, others=(), **data):
        write_lines("a.jsonl", [{"prompt": "a"} | row for row in rows])
        return load_data(spec_for("a.jsonl", data=data, rewards=[{"type": "code"}, *others]), tiny_tokenizer(), 512)

    good, bad, math = {"tests": "assert f()"}, {"tests": "f() == 1"}, [{"type": "math"}]
    with pytest.raises(UserError, match=r"a.jsonl, line 2: line 1 of `tests` is a comparison"):
        loaded(good, bad)
    with pytest.raises(UserError, match=r"a.jsonl, line 2: has no tests .*1 of 2 rows"):
        loaded(good, {})
    with pytest.raises(UserError, match=r"a.jsonl, line 1: has no tests .*columns: {tests: NAME}"):
        loaded({"answer": 1, "test_list": ["assert f()"]}, others=math)
    assert len(loaded(good, {"answer": 1}, others=math).train) == 2
    assert loaded(good, bad, badRows="drop").counts["bad"] == 1


def test_the_fingerprint_follows_the_rows_and_not_the_file():
    first = load(["a", "bcd"])[0].train.fingerprint
    Path("moved.csv").write_text("Prompt\r\na\r\nbcd\r\n")
    assert load_data(spec_for("moved.csv"), tiny_tokenizer(chat=False), 512).train.fingerprint == first
    changed = [load(["bcd", "a"]), load(["a", "bce"]), load(["a", "bcd"], data={"maxTokens": 3})]
    assert len({first, *(data.train.fingerprint for data, _ in changed)}) == 4


def test_the_cache_never_serves_another_tokenizers_ids():
    data, spec = load(["a"])
    assert len(data.train[0].sequences[0].ids) < len(load_data(spec, tiny_tokenizer(), 512).train[0].sequences[0].ids)


def load_on_a_rank(ranks):
    said = []
    data = load_data(spec_for("a.jsonl"), tiny_tokenizer(), 512, said.append)
    return list(data.train), "tokenizing a.jsonl, line 1" in said


def test_one_rank_tokenizes_for_all():
    write_lines("a.jsonl", [{"prompt": str(number)} for number in range(50)])
    (first, first_worked), (second, second_worked) = run_ranks(2, load_on_a_rank)
    assert first == second
    assert first_worked != second_worked


def test_each_epoch_visits_each_row_once_in_an_order_of_its_own():
    schedule, _ = schedule_of(10, batchSize=4, epochs=2)
    batches = ids(schedule, schedule.total_steps)
    assert list(map(len, batches)) == [4, 4, 2, 4, 4, 2]
    first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert schedule.batch(4) == [schedule.example(1, row) for row in batches[4]]
    assert ids(pickle.loads(pickle.dumps(schedule)), 6) == batches != ids(schedule_of(10, batchSize=4, seed=1)[0], 6)


def test_the_last_short_batch_can_be_dropped_and_is_counted():
    schedule, counts = schedule_of(5, batchSize=2, data={"shuffle": False, "lastBatch": "drop"})
    assert (ids(schedule, 3), schedule.total_steps, counts["last_batch_dropped"]) == ([[0, 1], [2, 3], [0, 1]], 2, 1)


@pytest.mark.parametrize("policy", ["keep", "drop"])
def test_a_dataset_smaller_than_a_batch_is_one_batch(policy):
    schedule, _ = schedule_of(3, batchSize=8, steps=5, data={"shuffle": False, "lastBatch": policy})
    assert (ids(schedule, 2), schedule.total_steps) == ([[0, 1, 2]] * 2, 5)


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 1000])
def test_the_shuffle_is_a_permutation(length):
    assert sorted(shuffled(place, length, 7) for place in range(length)) == list(range(length))


def test_the_shuffle_favours_no_order():
    orders = Counter(tuple(shuffled(place, 3, key) for place in range(3)) for key in range(600))
    assert len(orders) == 6
    assert all(65 < count < 135 for count in orders.values())


def test_memory_does_not_grow_with_the_rows():
    row = {"prompt": "x", "notes": "y" * 1000}  # so that the smaller file fills the read buffers too

    def peak(rows):
        spec, tokenizer = spec_for(write_lines("a.jsonl", [row] * rows)), tiny_tokenizer(chat=False)
        tracemalloc.start()
        try:
            Schedule(load_data(spec, tokenizer, 512).train, spec).batch(0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(400)
    assert peak(1000) - small < 600 * 100


def test_a_row_and_its_arrays_are_read_back_as_written(tmp_path):
    pair = (Tokens([7, 200_000, 9], [False, True, True]), Tokens([7, 3], [False, True]))
    examples = [Example(Row(0, "a", "é", answer={"n": 1}), pair), Example(Row(1, "a", "x"), (Tokens([5], [False]),))]
    write_dataset(tmp_path, examples, {}, Notes())
    dataset = Dataset(tmp_path)
    assert list(dataset) == examples
    assert dataset.row(1) == examples[1].row
    for (ids, mask), written in zip(dataset.arrays(0), pair, strict=True):
        assert (ids.dtype, mask.dtype, ids.flags.writeable) == (np.int32, np.bool_, True)
        assert Tokens(ids.tolist(), mask.tolist()) == written
    with pytest.raises(IndexError, match="no row 2 among 2"):
        dataset.arrays(2)
