"""What `rljob plan` accepts runs, and what it refuses would have failed, over architectures, layouts and backends."""

import json

import pytest

from rljob.commands.plan import plan
from rljob_api.errors import ManifestError
from rljob_api.status import Phase
from tests.engines.cases import require
from tests.support import jobs
from tests.support.megatron_on_cpu import let_megatron_run_on_cpu
from tests.support.runs.specs import GRPO, PPO, SFT
from tests.support.tiny import VOCABULARY, tiny_model, tiny_tokenizer

slow = pytest.mark.slow
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    **{kind: {} for kind in ("llama", "qwen2", "qwen3", "mistral", "smollm3", "olmo2", "gpt2", "gpt_neox")},
    **{kind: {} for kind in ("gemma2", "gemma3_text", "phi3", "granite")},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "qwen3_moe": EXPERTS,
    "mixtral": {"num_local_experts": 4},
    "llama/one key head": {"num_key_value_heads": 1},
    "llama/three layers": {"layers": 3},
    "llama/biases": {"attention_bias": True},
    "llama/dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}
_MEGATRONS = ["llama", "qwen2", "qwen3", "qwen3_moe", "llama/biases", "llama/dynamic"]
JOBS = {
    "fsdp:m2": (GRPO | {"allocation": "actor_gen:d2,*:m2"}, MODELS),
    "fsdp:p2": (GRPO | {"allocation": "p2"}, MODELS),
    "generator:m2": (GRPO | {"allocation": "actor_gen:m2,*:d2"}, MODELS),
    "servers:m2": (GRPO | {"allocation": "hf.m2+d1"}, ["qwen3", "gpt2"]),
    "critic:d1": (PPO, ["gpt2", "opt", "gemma2", "granite", "qwen3_moe"]),
    "deepspeed:m2": (SFT | {"allocation": "deepspeed:m2"}, ["qwen3", "gpt2", "gemma2", "qwen3_moe"]),
    "deepspeed:p2": (SFT | {"allocation": "deepspeed:p2"}, ["gpt2", "opt", "gemma2", "qwen3_moe"]),
    "megatron:m2": (SFT | {"allocation": "megatron:m2"}, [*_MEGATRONS, "llama/one key head"]),
    "megatron:p2": (SFT | {"allocation": "megatron:p2"}, ["qwen3", "mistral", "llama/three layers"]),
}
QUICK = [("qwen3_moe", "fsdp:m2"), ("llama/one key head", "generator:m2")]


def is_accepted(spec, folder):
    try:
        plan(jobs.write_manifest(folder, spec))
    except ManifestError:
        return False
    return True


@pytest.mark.parametrize(
    ("model", "job"),
    [pytest.param(model, job, marks=() if (model, job) in QUICK else slow) for job in JOBS for model in JOBS[job][1]],
    ids=str,
)
def test_a_job_runs_exactly_if_its_plan_is_accepted(folder, monkeypatch, model, job):
    require(backend := job.partition(":")[0])
    if backend == "megatron":
        monkeypatch.setattr(jobs, "main", lambda main=jobs.main: let_megatron_run_on_cpu() or main())
    tiny_model(folder / "model", model.partition("/")[0], **MODELS[model])
    spec = JOBS[job][0] | {"steps": 1, "models": {"actor": {"path": "./model"}}}

    accepted, result = is_accepted(spec, folder), jobs.run_job(spec, folder, check=False)

    assert (result.status.phase is Phase.SUCCEEDED) == accepted, f"{result.status.message}\n{result.log[-3000:]}"
    if accepted:
        assert result.metrics[0]["grad_norm"] > 0
        assert "sampling" not in spec or result.metrics[0]["logprob_mismatch_max"] < 1e-3
    else:
        assert result.status.reason.removeprefix("Generation") in ("InvalidSpec", "InvalidModel"), result.status.message


@slow
@pytest.mark.timeout(3600)
def test_the_plans_list_of_architectures_is_that_of_transformers():
    from rljob_api.model_fit import ARCHITECTURES_FILE
    from rljob_worker.engines.architectures import architectures

    stale = "run: python -m rljob_worker.engines.architectures"
    assert json.loads(ARCHITECTURES_FILE.read_text()) == architectures(), stale


def failure_of(spec, folder):
    status = jobs.run_job(spec | {"backoffLimit": 3}, folder, check=False).status
    assert (status.phase, status.restarts) == (Phase.FAILED, 0), status.message
    return status.message


@pytest.mark.parametrize(
    "field", ["models.actor", *(pytest.param(f, marks=slow) for f in ("models.critic", "rewards[0]"))]
)
def test_embeddings_smaller_than_the_tokenizer_fail_at_once(folder, field):
    small = {"path": str(tiny_model(folder / "small", head="score" if "rew" in field else "language", vocab_size=100))}
    models = (
        {"rewards": [{"type": "model", **small}]} if "rew" in field else {"models": PPO["models"] | {field[7:]: small}}
    )
    message = failure_of(PPO | models, folder)
    assert f"spec.{field}: the tokenizer has {VOCABULARY} tokens, but the model has embeddings for only 100." in message
    assert not is_accepted(PPO | models, folder)


def test_an_added_token_without_an_embedding_matters_only_if_a_row_has_it(folder):
    """As Gemma 3's text models lack their tokenizer's image token."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained(tiny_model(folder / "model"))
    spec = SFT | {"steps": 1, "models": {"actor": {"path": "./model"}}}
    assert is_accepted(spec, folder)
    jobs.run_job(spec, folder, "without")

    jobs.write_rows(folder / "rows.jsonl", [{"text": "plain"}, {"text": "an <image>"}])
    assert "rows.jsonl, line 2 needs `<image>`" in failure_of(spec, folder)


@slow
def test_a_reference_with_another_tokenizer_is_warned_of(folder):
    file = tiny_model(folder / "other") / "tokenizer.json"
    content = json.loads(file.read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(content))
    spec = GRPO | {"steps": 1, "models": GRPO["models"] | {"reference": {"path": "./other"}}}
    assert any("numbers them otherwise" in warning for warning in jobs.run_job(spec, folder).status.warnings)
