"""From `helm install` and `kubectl apply` to a pretrained model that has learned."""

import json
from pathlib import Path

import yaml

from tests.e2e.marks import QUICK
from tests.e2e.release import MODEL_CACHE
from tests.e2e.team import is_ready, read_lines, step_of
from tests.support.cluster.images import ROOT
from tests.support.cluster.waiting import wait_for

pytestmark = QUICK
STEPS = 8


def positivity(model_path, classifier_path, prompts):
    """The mean probability of POSITIVE, measured with transformers alone."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path)
    torch.manual_seed(0)
    inputs = tokenizer(prompts * 2, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=16, do_sample=True, top_k=0, pad_token_id=tokenizer.eos_token_id)
    classify = transformers.pipeline("text-classification", classifier_path, top_k=None, device="cpu", batch_size=32)
    verdicts = classify(tokenizer.batch_decode(ids, skip_special_tokens=True))
    return sum(each["score"] for scores in verdicts for each in scores if each["label"] == "POSITIVE") / len(verdicts)


def fill_model_cache(team, names):
    """Pods get no network, so they find the models as a cluster without internet access would."""
    from huggingface_hub.constants import HF_HUB_CACHE

    with team.mounted(MODEL_CACHE) as pod:
        team.kubectl("exec", pod, "--", "mkdir", "/volume/hub")
        for name in names:
            team.kubectl("cp", Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}"), f"{pod}:/volume/hub")


def printed_row(team, name):
    """The job's line of `kubectl get rljobs`, by column."""
    header, row = team.kubectl("get", "rljobs", name).stdout.splitlines()
    starts = [header.index(title) for title in header.split()]
    return {header[a:b].strip(): row[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True)}


def test_a_decoupled_job_teaches_distilgpt2_to_be_positive(release, team, tmp_path):
    manifest, data = yaml.safe_load_all((ROOT / "examples/sentiment.yaml").read_text())
    manifest["spec"] |= {"allocation": "hf.d1m1p1+d1m1p1", "steps": STEPS}
    actor, classifier = manifest["spec"]["models"]["actor"]["path"], manifest["spec"]["rewards"][0]["path"]
    prompts = [json.loads(line)["prompt"] for line in data["data"]["openings.jsonl"].splitlines()]
    before = positivity(actor, classifier, prompts)
    fill_model_cache(team, [actor, classifier])

    team.apply(data)
    job = team.submit(manifest)
    job.until("the first step", step_of)
    first = printed_row(team, job.name)
    assert len(job.ready_pods("generation")) == 1
    job.until("a later step", lambda status: step_of(status) > int(first["STEP"]))
    later = printed_row(team, job.name)
    assert first["PHASE"] == "Running"
    assert int(later["STEP"]) > int(first["STEP"])
    assert float(later["REWARD"]) != float(first["REWARD"])

    job.until("the last step", lambda status: step_of(status) == STEPS)
    team.kubectl("wait", "--for=condition=Complete", f"rljob/{job.name}", "--timeout=9m")
    assert job.status["restarts"] == 0
    wait_for(lambda: not job.pods("generation"), "the generation pods to be freed", interval=1)

    output = job.download(tmp_path)
    assert [line["step"] for line in read_lines(output / "metrics.jsonl")] == list(range(1, STEPS + 1))
    after = positivity(output / "model", classifier, prompts)
    print(f"positivity went from {before:.2f} to {after:.2f}")
    assert after > before + 0.15

    for pod in release.operator_pods():
        assert is_ready(pod)
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
        account = f"system:serviceaccount:{release.namespace}:{pod['spec']['serviceAccountName']}"
        assert team.kubectl("auth", "can-i", "get", "secrets", f"--as={account}", check=False).stdout == "no\n"
    assert "forbidden" not in release.logs().lower()
