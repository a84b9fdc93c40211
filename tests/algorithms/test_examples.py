"""Every example is a valid manifest, and those that hold their own data run."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from rljob.local.order import place_jobs
from rljob_api.manifest import load_manifest
from rljob_api.spec.algorithm import SETTINGS
from tests.support.jobs import ForkedWorker, Job, read_rows
from tests.support.manifests import rljob
from tests.support.tiny import plain_model, tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"
SELF_CONTAINED = ["sft", "dpo", "reward-model", "grpo", "ppo", "online-dpo", "eval", "replay-and-hooks", "distill"]


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.yaml")), ids=lambda path: path.stem)
def test_it_is_valid_and_brings_its_files(path):
    manifest = load_manifest(path)
    for job in manifest.jobs:
        assert set(job.spec.files) <= manifest.objects("ConfigMap").keys()


def test_every_algorithm_has_one():
    names = {job.spec.algorithm.name for path in EXAMPLES.glob("*.yaml") for job in load_manifest(path).jobs}
    assert names > SETTINGS.keys()


def run_with_tiny_models(name, folder):
    """Each job's result, by name. The example runs as written, but for its models and for stopping early."""
    language = str(tiny_model(folder / "language"))
    classifier = str(tiny_model(folder / "classifier", head="score", num_labels=2, id2label={0: "NO", 1: "POSITIVE"}))
    text = (EXAMPLES / f"{name}.yaml").read_text()
    text = text.replace("distilbert/distilbert-base-uncased-finetuned-sst-2-english", classifier)
    for model in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        text = text.replace(model, language)
    (folder / "job.yaml").write_text(text)
    manifest = load_manifest(folder / "job.yaml", ["accelerator=cpu", "backoffLimit=0", "epochs=null", "steps=3"])
    results = {}
    for placed in place_jobs(manifest, str(folder / "output")):
        with Job(manifest, placed, starter=ForkedWorker) as job:
            results[placed.job.name] = job.finish()
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_it_runs(name, tmp_path):
    assert run_with_tiny_models(name, tmp_path)[name].metrics[-1]["step"] == (0 if name == "eval" else 3)


def test_the_custom_algorithm_runs(tmp_path):
    (result,) = run_with_tiny_models("custom-algorithm", tmp_path).values()
    assert all(line["imitated_reward"] > line["reward"] and line["grad_norm"] > 0 for line in result.metrics)


def test_in_the_chain_each_job_reads_the_last_ones_output(tmp_path):
    results = run_with_tiny_models("chain", tmp_path)
    assert list(results) == ["chain-sft", "chain-reward", "chain-ppo", "chain-eval"]
    before, *_, after = results["chain-ppo"].metrics
    (evaluated,) = results["chain-eval"].metrics
    assert evaluated["eval/reward"] == pytest.approx(after["eval/reward"], abs=1e-5)
    assert evaluated["eval/reward"] != pytest.approx(before["eval/reward"], abs=1e-5)


def run_as_written(name, folder):
    """With its real models. None of its jobs may warn of anything."""
    finished = rljob("run", EXAMPLES / f"{name}.yaml", "--output", folder)
    assert finished.returncode == 0, finished.stderr
    statuses = [json.loads(file.read_bytes())["status"] for file in folder.rglob("rljob.json")]
    assert [status["warnings"] for status in statuses] == [[]] * len(load_manifest(EXAMPLES / f"{name}.yaml").jobs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentiment", "grpo", "ppo", "online-dpo", "replay-and-hooks", "custom-algorithm"])
def test_it_raises_no_warning(name, tmp_path):
    run_as_written(name, tmp_path)


def exact_kl(student, teacher, prompts, tokens=6):
    """Over the whole vocabulary, at each position of transformers' own samples."""
    tokenizer, models = transformers.AutoTokenizer.from_pretrained(teacher), list(map(plain_model, (student, teacher)))
    torch.manual_seed(0)
    divergences = []
    for prompt in prompts:
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "num_return_sequences": 8}
        given = tokenizer(prompt, return_tensors="pt")
        ids, start = models[0].generate(**given, **settings), given.input_ids.shape[1]
        with torch.no_grad():
            own, theirs = (model(ids).logits[:, start - 1 : -1].log_softmax(-1) for model in models)
        is_end = ids[:, start:] == tokenizer.eos_token_id
        divergences.append((own.exp() * (own - theirs)).sum(-1)[is_end.cumsum(1) == is_end])
    return torch.cat(divergences).mean().item()


@pytest.mark.slow
def test_distillation_halves_the_held_out_kl(tmp_path):
    run_as_written("distill", tmp_path)
    first, *_, last = read_rows(tmp_path / "distill/metrics.jsonl")
    assert last["eval/teacher_kl"] < first["eval/teacher_kl"] / 2
    prompts = sorted({line["prompt"] for line in read_rows(tmp_path / "distill/evaluation/step-0.jsonl")})
    students, teacher = ("distilbert/distilgpt2", tmp_path / "distill/model"), tmp_path / "distill-teacher/model"
    before, after = (exact_kl(student, teacher, prompts) for student in students)
    print(
        f"logged: {first['eval/teacher_kl']:.2f} to {last['eval/teacher_kl']:.2f}; exact: {before:.2f} to {after:.2f}"
    )
    assert after < before / 2
    assert first["eval/teacher_kl"] == pytest.approx(before, rel=0.25)


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_the_chain_makes_a_real_model_kind(tmp_path):
    run_as_written("chain", tmp_path)
    assert read_rows(tmp_path / "chain-reward/metrics.jsonl")[-1]["eval/held-out/accuracy"] == 1

    def kind_share(path):
        replies = [sample["completion"] for sample in read_rows(tmp_path / path)]
        return sum("I will" in reply for reply in replies) / len(replies)

    assert kind_share("chain-ppo/evaluation/step-0.jsonl") < 0.7
    assert kind_share("chain-eval/samples.jsonl") > 0.85


@pytest.mark.slow
def test_the_agent_learns_to_use_its_tool(tmp_path):
    run_as_written("agent", tmp_path)
    first, *_, last = read_rows(tmp_path / "agent/metrics.jsonl")
    assert first["eval/reward"] < 0.3 < 0.8 < last["eval/reward"]


@pytest.mark.slow
def test_the_vision_model_learns_what_only_its_images_tell(tmp_path):
    run_as_written("images", tmp_path)
    first, *_, last = read_rows(tmp_path / "metrics.jsonl")
    assert first["eval/reward"] < 0.5 < 0.8 < last["eval/reward"]
