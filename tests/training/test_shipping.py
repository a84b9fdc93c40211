"""The forms of a model: from a job, from `rljob export`, and as an eval job takes it from a checkpoint."""

import json
import os
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from rljob.exporting.command import export_model
from rljob.exporting.trained import find_trained
from rljob_api.errors import UserError
from rljob_api.status import Edit
from rljob_api.validation import parse_job, parse_spec
from rljob_worker.output.card import model_card
from rljob_worker.output.origin import Origin, public_spec
from tests.support.jobs import manifest_of, read_rows, run_job, write_manifest, write_rows
from tests.support.manifests import rljob
from tests.support.runs.specs import GRPO, SFT, TWO_PODS, weights_of
from tests.support.tiny import plain_model, tiny_model
from tests.support.writable_hub import client_variables, writable_hub
from tests.training.test_steering import RELEASED, at_rate

slow = pytest.mark.slow
EXPORTING = {"steps": 3, "checkpoint": {"everySteps": 2, "exportEverySteps": 2}}
LORA = {"lora": {"rank": 2, "alpha": 6}}


def exported(source, target, step=None, best=False, base=None, manifest=None, **settings):
    export_model(find_trained(str(source), step, best, manifest), target, settings, base)
    return target


def files_of(folder, but=()):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in but}


def test_a_job_rounds_its_model_and_a_checkpoint_gives_the_same_files_or_the_exact_weights(folder):
    secret = {"env": [{"name": "KEY", "value": "hunter22"}], "export": {"dtype": "bfloat16"}}
    rewards = [GRPO["rewards"][0] | {"args": {"key": "hunter22", "n": 3}}]
    output = run_job(GRPO | EXPORTING | secret | {"rewards": rewards}, folder).folder

    assert files_of(exported(output, folder / "same", step=2)) == files_of(output / "exports/step-2")
    exact = weights_of(exported(output, folder / "exact", dtype="float32"), "")
    assert any((weight != weight.bfloat16()).any() for weight in exact.values())
    torch.testing.assert_close(weights_of(output), {name: w.bfloat16() for name, w in exact.items()}, rtol=0, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(output / "model").dtype == torch.bfloat16

    card = (output / "model/README.md").read_text()
    manifest = parse_job(yaml.safe_load(card.split("````")[1].removeprefix("yaml")))
    assert (manifest.spec.steps, manifest.spec.rewards[0].args) == (3, {"key": "...", "n": 3})
    assert f" {read_rows(output / 'metrics.jsonl')[-1]['reward']:.4g} |" in card and "hunter22" not in card
    with pytest.raises(UserError, match=r"no whole checkpoint of step 1\. Give one of these as --step: 2, 3"):
        exported(output, folder / "none", step=1)
    with pytest.raises(UserError, match="is not empty"):
        exported(output, folder / "same")

    found = find_trained(str(output), 2, False, None)
    shutil.rmtree(output / "checkpoints")
    with pytest.raises(UserError, match="was removed while it was read"):
        export_model(found, folder / "late", {})
    assert not (folder / "late").exists()


def test_a_spec_whose_url_is_a_secret_can_be_read_again(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", url := "https://private-host/v1")
    judge = {"type": "judge", "url": url, "model": "m", "rubric": "Is it kind?"}
    spec = parse_spec(GRPO | {"rewards": [judge], "envFrom": [{"secretRef": {"name": "keys"}}]})
    assert parse_spec(public_spec(spec)).rewards[0].url == "https://..."


def test_a_card_sets_apart_the_edits_that_its_weights_never_saw():
    origin = Origin(job_name="test", spec=SFT, base="tiny", end_tokens=[])
    edits = [Edit(step=step, field="spec.steps", was=step, now=step + 1) for step in (4, 5)]
    seen, later = model_card(origin, 4, [], edits, False).split("only after this model's step")
    assert "From step 4" in seen and "From step 5" not in seen and "From step 5" in later


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["finished", "-o", "s3://bucket/model"], "is a URI"),
        pytest.param(["finished/checkpoints/step-000002-attempt-0", "--step=3"], "is one checkpoint", marks=slow),
    ],
)
def test_arguments_that_the_command_cannot_follow_are_refused(tmp_path, arguments, words):
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    before = set(folder.iterdir())
    refused = rljob("export", *arguments, cwd=folder)
    assert refused.returncode and words in refused.stderr and set(folder.iterdir()) == before


@slow
@pytest.mark.parametrize(
    ("architecture", "algorithm", "layout"),
    [("llama", "sft", TWO_PODS), ("gpt2", "sft", {}), ("llama", "rewardModel", {})],
)
def test_adapters_alone_load_with_peft_as_the_merged_model(folder, architecture, algorithm, layout):
    from peft import PeftModel

    head = "score" if algorithm == "rewardModel" else "language"
    tiny_model(folder / "base", architecture, head=head)
    write_rows(folder / "rows.jsonl", [{"prompt": "say", "completion": "a", "chosen": "a", "rejected": "b"}] * 4)
    spec = SFT | EXPORTING | layout | at_rate(0.05, path="./base", **LORA) | {"algorithm": {"name": algorithm}}
    output = run_job(spec | {"export": {"mergeLora": False}}, folder).folder

    ids, base = torch.tensor([[9, 20, 31, 42]]), plain_model(folder / "base", head)
    untrained = base(ids).logits
    merged = plain_model(exported(output, folder / "merged", mergeLora=True), head)(ids).logits
    torch.testing.assert_close(PeftModel.from_pretrained(base, output / "model")(ids).logits, merged)
    assert (merged - untrained).abs().max() > 0.01
    if head == "language":  # which finds the base by itself
        torch.testing.assert_close(plain_model(output / "model")(ids).logits, merged)
    again, file = exported(output, folder / "again"), "adapter_model.safetensors"
    torch.testing.assert_close(load_file(again / file), load_file(output / "model" / file), rtol=0, atol=0)

    (folder / "base").rename(folder / "moved")
    with pytest.raises(UserError, match="give it as --base"):
        exported(output, folder / "lost")
    with pytest.raises(UserError, match="trained on other weights"):
        exported(output, folder / "other", base=str(tiny_model(folder / "base", architecture, head=head, seed=1)))
    assert exported(output, folder / "found", base=str(folder / "moved"))


@slow
@pytest.mark.parametrize(("actor", "allocation"), [({}, "hf.d1+d1"), (LORA, "d2")])
def test_an_eval_job_scores_a_checkpoint_as_its_own_job_did(folder, actor, allocation):
    (folder / "ids.py").write_text("def total(completion_ids, **_):\n    return list(map(sum, completion_ids))\n")
    held_out = {"data": GRPO["data"] | {"eval": GRPO["data"]["train"]}, "evaluation": {"temperature": 0}}
    shared = {"rewards": [{"type": "python", "function": "ids:total"}], "sampling": GRPO["sampling"], **held_out}
    spec = GRPO | EXPORTING | shared | at_rate(0.02, **actor) | {"evaluation": {"temperature": 0, "everySteps": 1}}
    scores = [line["eval/reward"] for line in run_job(spec, folder).metrics]

    evaluation = shared | {"algorithm": {"name": "eval"}, "resumeFrom": {"path": "output", "step": 2}}
    evaluation |= {"models": {"actor": {"path": "./tiny"}}, "allocation": allocation}
    (line,) = run_job(evaluation, folder, "scored").metrics
    assert (line["eval/reward"], line["checkpoint_step"], scores.count(scores[2])) == (scores[2], 2, 1)

    tiny_model(folder / "other", "gpt2")
    failed = run_job(
        evaluation | {"models": {"actor": {"path": "./other"}}, "allocation": "d1"}, folder, "x", check=False
    )
    assert failed.status.reason in ("CheckpointIncompatible", "ModelChanged")


@slow
def test_an_eval_job_without_a_step_says_which_it_scored_and_is_not_passed_off_for_a_later_one(folder, run):
    run(SFT | {"steps": 3}, output="trained")
    evaluation = {name: GRPO[name] for name in ("rewards", "sampling", "data")} | {"algorithm": {"name": "eval"}}
    evaluation |= {"models": {"actor": {"path": "./tiny"}}, "resumeFrom": {"path": "trained"}}
    printed = run(evaluation)
    assert "those of the checkpoint of step 2." in printed and "model/ is of step 3" in printed
    assert "already finished" in run(evaluation)
    run(SFT | {"steps": 4}, output="trained")
    with pytest.raises(UserError, match="now at step 4, and step 2 was scored"):
        run(evaluation)


@slow
def test_adapters_are_exported_on_their_own_base_after_its_job_is_extended(folder, run):
    first = manifest_of(SFT | {"steps": 1}, "first")
    run(first, manifest_of(SFT | {"models": {"actor": {"fromJob": "first", **LORA}}, "steps": 1}, "second"))
    run(first, overrides=["steps=2"])
    second = folder / "outputs/second"
    torch.testing.assert_close(weights_of(exported(second, folder / "merged"), ""), weights_of(second))
    config = json.loads((exported(second, folder / "alone", mergeLora=False) / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"].endswith("first/exports/result-1")


@slow
def test_the_folders_of_release_0_1_0_are_exported(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    last = exported(folder / "finished", tmp_path / "last")
    torch.testing.assert_close(weights_of(last, ""), weights_of(folder / "finished"), rtol=0, atol=0)

    (folder / "stopped/rljob.json").unlink()
    checkpoint = folder / "stopped/checkpoints/step-000002-attempt-0"
    with pytest.raises(UserError, match="--manifest"):
        exported(checkpoint, tmp_path / "second")
    second = exported(checkpoint, tmp_path / "second", manifest=folder / "job.yaml")
    expected = run_job(json.loads((folder / "job.yaml").read_text())["spec"] | {"steps": 2}, folder, "stopped")
    torch.testing.assert_close(weights_of(second, ""), weights_of(expected.folder), rtol=0, atol=0)


@slow
def test_a_job_and_the_command_push_through_the_real_client(folder):
    """The client reads its address when it is imported, so each push is a process of its own."""
    name = "team/model"
    path = write_manifest(folder, SFT | EXPORTING | {"export": {"push": {"repository": name}}})
    with writable_hub({}) as hub:

        def command(*arguments, **token):
            return rljob(*arguments, cwd=folder, env=os.environ | client_variables(hub, folder, **token))

        refused = command("run", path, token="hf_reads")
        assert "PushRefused" in refused.stderr and "Set HF_TOKEN" in refused.stderr
        assert not read_rows(folder / "outputs/test/metrics.jsonl")

        # An outage begins with the upload, and is waited out.
        hub.is_down = lambda number: (
            "preupload" in hub.requests[number] and "preupload" not in str(hub.requests[:number])
        )
        done = command("run", path)
        assert f"It is at {hub.url}/{name}/commit/" in done.stdout, done.stderr
        assert (hub.repositories[name], hub.private) == (files_of(folder / "outputs/test/model"), {name: True})

        stale = dict.fromkeys(("model.safetensors", "added_tokens.json", "additional_chat_templates/a.jinja"), b"old")
        others = dict.fromkeys(("notes.txt", "model-v1/model.safetensors", "tokenizers/tokenizer.json"), b"stays")
        hub.repositories[name] |= stale | others
        again = command("export", "outputs/test", "--step=2", "--dtype=bfloat16", f"--push={name}")
        assert again.returncode == 0, again.stderr
        assert hub.repositories[name] == files_of(folder / "test-step-2") | others

        command("export", "outputs/test", "--push=team/open", "--public", "--branch=v1")
        assert (hub.repositories["team/open@v1"], hub.private["team/open"]) == (files_of(folder / "test-step-3"), False)
