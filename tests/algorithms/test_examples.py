"""Every example is a valid manifest, and those that hold their own data run."""

from pathlib import Path

import pytest

from rljob.local.order import place_jobs
from rljob_api.manifest import load_manifest
from rljob_api.spec.algorithm import SETTINGS
from tests.support.jobs import ForkedWorker, Job, read_rows
from tests.support.manifests import rljob
from tests.support.tiny import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"
SELF_CONTAINED = ["sft", "dpo", "reward-model", "grpo", "ppo", "online-dpo", "eval", "replay-and-hooks"]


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


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_the_chain_makes_a_real_model_kind(tmp_path):
    finished = rljob("run", EXAMPLES / "chain.yaml", "--output", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert read_rows(tmp_path / "chain-reward/metrics.jsonl")[-1]["eval/held-out/accuracy"] == 1

    def kind_share(path):
        replies = [sample["completion"] for sample in read_rows(tmp_path / path)]
        return sum("I will" in reply for reply in replies) / len(replies)

    assert kind_share("chain-ppo/evaluation/step-0.jsonl") < 0.7
    assert kind_share("chain-eval/samples.jsonl") > 0.85


@pytest.mark.slow
def test_the_agent_learns_to_use_its_tool(tmp_path):
    finished = rljob("run", EXAMPLES / "agent.yaml", "--output", tmp_path)
    assert finished.returncode == 0, finished.stderr
    first, *_, last = read_rows(tmp_path / "agent/metrics.jsonl")
    assert first["eval/reward"] < 0.3 < 0.8 < last["eval/reward"]


@pytest.mark.slow
def test_the_vision_model_learns_what_only_its_images_tell(tmp_path):
    finished = rljob("run", EXAMPLES / "images.yaml", "--output", tmp_path)
    assert finished.returncode == 0, finished.stderr
    first, *_, last = read_rows(tmp_path / "metrics.jsonl")
    assert first["eval/reward"] < 0.5 < 0.8 < last["eval/reward"]
