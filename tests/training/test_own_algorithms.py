"""What a user's algorithm and replay selector are given on several ranks."""

import json

import pytest

from tests.rollouts.jobs import BATCH, SAMPLES, grpo_spec
from tests.support.jobs import run_job

CODE = """
import dataclasses, json, os, torch
from rljob_worker.algorithms import Algorithm, Update
from rljob_worker.algorithms.grpo import Grpo

def note(batch):
    held = {"tokens": len(batch.tokens), "of": int(batch.lengths.sum()), "sequences": len(batch)}
    types = [str(each.dtype) for each in (batch.tokens, batch.per_token["staleness"])]
    with open(f"rank-{os.environ['RANK']}.json", "w") as file:
        json.dump(held | {"types": types}, file)

class Whole(Algorithm):
    def prepare(self, batch, models):
        note(batch)
        sums = batch.sum_per_sequence(models.forward("actor_inf", batch).logprobs)
        self.stats.total("logprobs", sums)
        return batch.with_per_token(weight=batch.spread(batch.per_sequence["reward"] / -sums).float())

    def updates(self, batch):
        for part in self.mini_batches(batch):
            yield Update("actor", part, lambda piece, outputs: -(outputs.logprobs * piece.per_token["weight"]).sum())

    def measure(self, update, outputs):
        self.stats.mean("trained", outputs.logprobs)

class Share(Whole):
    needs_only_share = True

class OfABuiltIn(Grpo):
    def prepare(self, batch, models):
        note(batch)
        return super().prepare(batch, models)

def first_tokens(step, fresh, kept):
    def cut(sample):
        lists = {name: getattr(sample, name) for name in ("token_ids", "logprobs", "versions")}
        assert [type(each) for each in lists.values()] == [list] * 3 and type(sample.token_ids[0]) is int
        return dataclasses.replace(sample, **{name: each[:1] for name, each in lists.items()})

    return [dataclasses.replace(group, samples=tuple(map(cut, group.samples))) for group in fresh + kept]
"""


def run_own(folder, name, allocation):
    (folder / "own.py").write_text(CODE)
    calls = ["actor_gen", "actor_inf", "actor_train"]
    algorithm = {"name": f"own:{name}", "calls": calls, "samplesPerPrompt": SAMPLES, "miniBatches": 2}
    line = run_job(grpo_spec(folder, allocation, algorithm=algorithm, steps=2), folder, name).metrics[-1]
    return line, [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


def test_an_algorithm_gets_the_whole_batch_unless_it_declares_otherwise_and_trains_the_same(tmp_path):
    whole, seen = run_own(tmp_path, "Whole", "d2")
    assert all(rank["tokens"] == rank["of"] and rank["types"] == ["torch.int64"] * 2 for rank in seen)

    share, seen = run_own(tmp_path, "Share", "actor_gen:d2,actor_inf:d1m2,actor_train:d2")
    assert [rank["sequences"] for rank in seen] == [BATCH * SAMPLES] * 2
    assert 0 < seen[0]["tokens"] == seen[0]["of"] - seen[1]["tokens"] < seen[0]["of"]
    for key in ("loss", "grad_norm", "logprobs", "trained", "tokens"):
        assert share[key] == pytest.approx(whole[key], rel=1e-3)


def test_a_subclass_of_a_built_in_algorithm_still_gets_the_whole_batch(tmp_path):
    assert all(rank["tokens"] == rank["of"] for rank in run_own(tmp_path, "OfABuiltIn", "d2")[1])


def test_a_selector_sees_lists_and_what_it_makes_of_them_is_trained(tmp_path):
    (tmp_path / "own.py").write_text(CODE)
    spec = grpo_spec(tmp_path, "d2", steps=2, replay={"keepSteps": 1, "select": "own:first_tokens"})
    result = run_job(spec, tmp_path)
    # The tiny tokenizer has a token for each byte, after its first.
    assert result.metrics[-1]["tokens"] == sum(1 + len(line["prompt"]) + 1 for line in result.samples)
