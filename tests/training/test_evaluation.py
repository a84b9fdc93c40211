import itertools
import math

import pytest
import torch

from rljob_worker.training.evaluation import pass_at
from tests.algorithms.toy import toy_spec
from tests.support.jobs import run_job, write_rows
from tests.support.tiny import BOS, EOS, completed, plain_logprobs, plain_model, tiny_tokenizer

GRADED = """
def low(prompts, **columns):
    return [float(index < len(prompt)) for index, prompt in enumerate(prompts)]

def count(samples):
    return {"counted": len(samples)}
"""


@pytest.mark.parametrize("passed", range(6))
def test_pass_at_k_is_the_share_of_draws_with_a_pass(passed):
    for k in range(1, 6):
        draws = list(itertools.combinations(range(5), k))
        assert pass_at(k, 5, passed) == pytest.approx(sum(min(draw) < passed for draw in draws) / len(draws))


def test_an_eval_job_writes_every_sample_and_each_sources_metrics(tmp_path, actor):
    spec = toy_spec(tmp_path, actor, {"name": "eval", "samplesPerPrompt": 3}, GRADED)
    write_rows(tmp_path / "many.jsonl", [{"prompt": "abc"}] * 70)
    spec["models"]["actor"].pop("optimizer")
    spec |= {"data": {"eval": [{"path": "held.jsonl"}, {"path": "many.jsonl"}]}}
    spec["rewards"][0]["weight"] = 0.5
    evaluation = {"postProcess": "toy:count", "temperature": 0, "passThreshold": 0.5}
    result = run_job(spec | {"evaluation": evaluation}, tmp_path)
    (line,) = result.metrics
    # Of three samples, as many pass as the prompt has letters: 2, 1 and 3 in `held`.
    expected = {
        "step": 0,
        "eval/held/reward": 1 / 3,
        "eval/held/reward/low": 2 / 3,
        "eval/held/pass@1": 2 / 3,
        "eval/held/pass@2": 8 / 9,
        "eval/held/pass@3": 1,
        "eval/many/reward": 1 / 2,
        "eval/reward": 36 / 73,
        "eval/counted": 219,
    }
    assert {name: line[name] for name in expected} == pytest.approx(expected)
    assert len(result.samples) == 219
    assert len({sample["completion"] for sample in result.samples if sample["source"] == "many"}) == 1
    assert not (result.folder / "model").exists()


def test_the_held_out_loss_is_the_mean_over_all_tokens(tmp_path, actor):
    spec = toy_spec(tmp_path, actor, "sft", steps=1)
    rows = [{"prompt": "q", "completion": "a" if number < 64 else "longer"} for number in range(66)]
    write_rows(tmp_path / "held.jsonl", rows)
    result, tokenizer = run_job(spec, tmp_path), tiny_tokenizer()

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    sequences = [completed([BOS, *ids(row["prompt"])], [*ids(row["completion"]), EOS]) for row in rows]
    for line, folder in zip(result.metrics, (actor, result.folder / "model"), strict=True):
        model = plain_model(folder)
        loss = -torch.cat([plain_logprobs(model, sequence) for sequence in sequences]).mean().item()
        assert math.isclose(line["eval/loss"], loss, rel_tol=1e-5)
        assert line["eval/held/loss"] == line["eval/loss"]
