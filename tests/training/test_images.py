"""Whole jobs on rows with images, against transformers' own forward on what the processor makes of them."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from rljob_worker.modeling.loading import load_tokenizer
from rljob_worker.modeling.processor import load_processor
from tests.algorithms.toy import without_costs
from tests.support.jobs import read_rows, run_job, write_rows
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_model
from tests.support.vision import as_url, picture, plain_inputs, plain_vision_model, tiny_vision_model
from tests.training.test_resume import run_attempts

# The same question about different images of the same size, so that a shared prefix would show.
SHOWN = [[picture()], [picture(seed=1)], [picture(seed=2), picture(10, 40)], []]
REWARD = """
import json

def f(prompts, completion_ids, images, **_):
    with open("seen.jsonl", "a") as file:
        for ids, own in zip(completion_ids, images):
            print(json.dumps({"ids": ids, "sizes": [image.size for image in own], "row": _["number"][0]}), file=file)
    return [sum(ids) % 7 for ids in completion_ids]
"""


def spec_in(folder, algorithm, architecture="idefics3", **more):
    rows = [
        {"prompt": "What?", "images": list(map(as_url, images)), "number": number}
        | ({"chosen": f"Yes {number}", "rejected": "No"} if algorithm["name"] in ("sft", "dpo") else {})
        for number, images in enumerate(SHOWN)
    ]
    source = [{"path": write_rows(folder / "rows.jsonl", rows)}]
    actor = {"path": str(tiny_vision_model(folder / "model", architecture)), "optimizer": {"learningRate": 1e-2}}
    spec = {"algorithm": algorithm, "models": {"actor": actor}, "data": {"train": source}, "batchSize": 4, "steps": 1}
    if algorithm["name"] not in ("sft", "dpo"):
        (folder / "mine.py").write_text(REWARD)
        rewards = [{"type": "python", "function": "mine:f", "concurrency": 1}]
        spec |= {"rewards": rewards, "sampling": {"maxNewTokens": 5}}
    return spec | more


@torch.no_grad()
def plain_logprobs(folder, images, ids):
    """Of these tokens, as the reply to the rows' question."""
    inputs, reply = dict(plain_inputs(folder, images, "What?")), torch.tensor([ids])
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        more = reply if name == "input_ids" else torch.full_like(reply, name == "attention_mask")
        inputs[name] = torch.cat([inputs[name], more], 1)
    logits = plain_vision_model(folder)(**inputs).logits[0, -len(ids) - 1 : -1]
    return logits.log_softmax(-1).gather(1, reply.T)[:, 0]


def reply_logprobs(folder, reply):
    ids = [load_tokenizer(folder).encode(f"{reply.format(n)}</s>", add_special_tokens=False) for n in range(len(SHOWN))]
    return [plain_logprobs(folder, images, own) for images, own in zip(SHOWN, ids, strict=True)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "allocation"),
    [("idefics3", "d1m1p1"), slow("qwen3_5", "d2m1p1"), slow("gemma3", "d1m1p1"), slow("llava", "d2m1p1")],
)
def test_sft_has_transformers_loss_and_its_result_is_the_model_that_was_evaluated(tmp_path, architecture, allocation):
    spec = spec_in(tmp_path, {"name": "sft"}, architecture, allocation=allocation)
    spec["data"]["eval"] = spec["data"]["train"]
    result = run_job(spec, tmp_path)
    before, after = (
        -torch.cat(reply_logprobs(f, "Yes {}")).mean() for f in (tmp_path / "model", result.folder / "model")
    )
    assert result.metrics[-1]["loss"] == pytest.approx(float(before), abs=1e-4)
    assert result.metrics[-1]["eval/loss"] == pytest.approx(float(after), abs=1e-4)
    assert after < before
    assert result.metrics[-1]["data/images"] == 4


@pytest.mark.slow
def test_dpo_has_transformers_loss_and_a_frozen_tower_stays_as_it_was(tmp_path):
    spec = spec_in(tmp_path, {"name": "dpo", "beta": 0.1}, "qwen2_5_vl", allocation="d2m1p1")
    spec["data"]["eval"], spec["models"]["actor"]["freezeVision"] = spec["data"]["train"], True
    result = run_job(spec, tmp_path)
    first, last = tmp_path / "model", result.folder / "model"

    def preferences(folder):
        pairs = zip(reply_logprobs(folder, "Yes {}"), reply_logprobs(folder, "No"), strict=True)
        return torch.stack([chosen.sum() - rejected.sum() for chosen, rejected in pairs])

    loss = -torch.nn.functional.logsigmoid(0.1 * (preferences(last) - preferences(first))).mean()
    assert result.metrics[-1]["eval/loss"] == pytest.approx(float(loss), abs=1e-4)
    assert loss < math.log(2)
    before, after = (load_file(next(folder.glob("*.safetensors"))) for folder in (first, last))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "visual" in name} != set()


@pytest.mark.parametrize(
    ("architecture", "allocation"),
    [("idefics3", "d1m1p1"), slow("qwen3_vl", "d2m1p1"), slow("qwen3_5", "hf.d1m1p1+d2m1p1")],
)
def test_grpo_samples_and_trains_with_the_images_and_its_rewards_get_them(tmp_path, architecture, allocation):
    spec = spec_in(tmp_path, {"name": "grpo", "samplesPerPrompt": 3}, architecture, allocation=allocation)
    result = run_job(spec, tmp_path)
    seen, line = read_rows(tmp_path / "seen.jsonl"), result.metrics[-1]
    assert {(each["row"], str(each["sizes"])) for each in seen} == {
        *((0, "[[24, 16]]"), (1, "[[24, 16]]"), (2, "[[24, 16], [10, 40]]"), (3, "[]"))
    }
    plain = torch.cat([plain_logprobs(tmp_path / "model", SHOWN[each["row"]], each["ids"]) for each in seen])
    assert line["completion_logprob"] == pytest.approx(float(plain.mean()), abs=1e-4)
    assert line["logprob_mismatch_max"] < 1e-4 < line["grad_norm"]
    assert sorted(len(each["thumbnails"]) for each in result.samples if "thumbnails" in each) == [1, 1, 2]


@pytest.mark.slow
def test_online_dpo_is_scored_by_a_reward_model_that_reads_only_the_text(tmp_path):
    judge = {"type": "model", "path": str(tiny_model(tmp_path / "judge", head="score"))}
    result = run_job(spec_in(tmp_path, {"name": "onlineDpo"}, rewards=[judge]), tmp_path)
    assert result.metrics[-1]["pairs"] == 4
    assert result.metrics[-1]["loss"] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.slow
def test_a_resumed_job_equals_an_unbroken_one_and_refuses_other_images(tmp_path):
    more = {"steps": 4, "batchSize": 2, "replay": {"keepSteps": 2}, "allocation": "d2m1p1"}
    spec = spec_in(tmp_path, {"name": "grpo", "samplesPerPrompt": 2}, **more)
    run_ranks(2, run_attempts, spec, tmp_path, "unbroken", [])
    assert run_ranks(2, run_attempts, spec, tmp_path, "resumed", [("training the actor", 2)])[0]
    unbroken, resumed = (
        without_costs(read_rows(tmp_path / name / "metrics.jsonl")) for name in ("unbroken", "resumed")
    )
    assert resumed == unbroken

    spec |= {"checkpoint": {"everySteps": 1}, "allocation": "d1m1p1", "steps": 2}
    first = run_job(spec, tmp_path, "first")
    rows = (tmp_path / "rows.jsonl").read_text()
    (tmp_path / "rows.jsonl").write_text(rows.replace(as_url(SHOWN[0][0]), as_url(picture(seed=9))))
    second = run_job(spec | {"resumeFrom": {"path": str(first.folder)}, "steps": 3}, tmp_path, "second", check=False)
    assert "data" in second.status.message and not second.metrics


@pytest.mark.slow
def test_processor_args_reach_the_data_both_models_and_the_result(tmp_path):
    spec = spec_in(
        tmp_path, {"name": "grpo", "samplesPerPrompt": 2, "klCoefficient": 0.1}, allocation="hf.d1m1p1+d1m1p1"
    )
    spec["data"]["processorArgs"] = {
        "do_image_splitting": False,
        "max_image_size": {"longest_edge": 8},
        "image_seq_len": 1,
    }
    result = run_job(spec, tmp_path)
    assert result.metrics[-1]["logprob_mismatch_max"] < 1e-4
    kept = load_processor(result.folder / "model")
    assert (kept.image_seq_len, kept.image_processor.do_image_splitting) == (1, False)
    assert json.loads((tmp_path / "model/processor_config.json").read_text())["image_seq_len"] == 4
    spec["data"]["processorArgs"] = {"do_image_spliting": False}
    assert "Did you mean `do_image_splitting`?" in run_job(spec, tmp_path, "misspelt", check=False).status.message
