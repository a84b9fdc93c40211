import json

import pytest
import yaml

from rljob_api.errors import ManifestError
from rljob_api.kubeyaml import load_documents
from rljob_api.manifest import MAX_MANIFEST_BYTES, load_manifest
from rljob_api.validation import parse_job
from tests.support.manifests import GRPO, grpo_with

JOB = yaml.safe_dump(GRPO)
CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: code}\ndata:\n  reward.py: |\n    a = 1\n    b = 2\n"
SCALARS = (
    "1e-6 1E-6 1.0e-6 5e+3 1e3 1. .5 -.5 +1 1_000 0x1F 0o17 017 08 0b11 -0 3.0 1:30 1,000 1e 1.2.3 v1 _1 "
    "yes No on OFF y n true nUll ~ 2026-01-02 '1e-6' \"no\" !!str\t12"
)


def load(tmp_path, content):
    path = tmp_path / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_manifest(path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.klCoeficient=1", "spec.algorithm.klCoeficient: unknown field. Did you mean `klCoefficient`?"),
        ("batch_size=4", "spec.batch_size: unknown field. Did you mean `batchSize`?"),
        ("learningRate=1", "spec.learningRate: unknown field. It belongs at spec.models.actor.optimizer.learningRate."),
        ("data.train[0].splt=a", "spec.data.train[0].splt: unknown field. Did you mean `split`?"),
        ("metadata.lables={}", "metadata.lables: unknown field. Did you mean `labels`?"),
        ("steps=many", 'spec.steps: must be a whole number, but is "many".'),
        ("steps='3'", 'spec.steps: must be a whole number, without quotes, but is "3".'),
        ("steps=2.5", "spec.steps: must be a whole number, but is 2.5."),
        ("steps=true", "spec.steps: must be a whole number, but is true."),
        ("batchSize=0", "spec.batchSize: must be greater than or equal to 1, but is 0."),
        ("data.train={path: a}", "spec.data.train: must be a list (start each item with `- `)"),
        ("models.actor=gpt2", 'spec.models.actor: must be a mapping of fields, but is "gpt2".'),
        ("models.actor.revision=123", "spec.models.actor.revision: must be text (put it in quotes), but is 123."),
        ("models.actor.dtype=bfloat", 'spec.models.actor.dtype: cannot be "bfloat". Did you mean `bfloat16`?'),
        ("models.actor={}", "spec.models.actor.path: is required."),
        ("data=null", "spec.data: is required."),
        ("rewards=[]", "spec.rewards: grpo needs at least one"),
        ("rewards[1].type=math", "spec.rewards[1].name: two rewards would be logged as `math`"),
        ("algorithm.name=GRPO", "spec.algorithm.name: unknown algorithm `GRPO`. Did you mean `grpo`?"),
        ("algorithm.gaeLambda=0.9", "spec.algorithm.gaeLambda: grpo has no such setting"),
        ("models.reference.path=a/b", "spec.models.reference: nothing uses it."),
        ("sampling.temperature=0", "spec.sampling.temperature: at 0 all samples are equal"),
        ("metadata.name=My_Job", "metadata.name: must be lower-case letters, digits and hyphens"),
        ("metadata.name=" + "a" * 64, "metadata.name: must have at most"),
    ],
)
def test_a_mistake_is_named_with_its_fix(override, message):
    with pytest.raises(ManifestError) as refusal:
        parse_job(grpo_with(override))
    assert str(refusal.value).startswith(message)


def test_an_empty_section_is_as_good_as_none():
    assert parse_job(grpo_with("sampling=", "seed=null")) == parse_job(GRPO)


def test_a_job_is_written_back_as_it_was_given():
    assert parse_job(GRPO).as_written() == GRPO


def test_scalars_mean_what_they_mean_to_kubectl(api_server):
    values = "".join(f"  v{index}: {scalar}\n" for index, scalar in enumerate(SCALARS.split(" ")))
    merges = "  base: &base {a: 1, b: 2}\n  merged: {<<: *base, b: 3}\n  on: 1\n  7: 2\n"
    text = f"apiVersion: example.org/v1\nkind: Thing\nmetadata: {{name: x}}\nspec:\n{values}{merges}"
    theirs = api_server.kubectl("label", "--local", "-f", "-", "a=b", "-o", "json", input=text).stdout
    assert json.dumps(load_documents(text)[0]["spec"], sort_keys=True) == json.dumps(
        json.loads(theirs)["spec"], sort_keys=True
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"\ufeff{text}".encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
        lambda text: f"# a comment\n---\n---\n{text}---\n# nothing more\n",
        lambda text: json.dumps({"kind": "List", "items": list(yaml.safe_load_all(text))}, indent="\t"),
    ],
    ids=["crlf", "bom", "bom twice", "utf-16", "big-endian", "empty documents", "json list"],
)
def test_files_as_people_save_them(tmp_path, save):
    manifest = load(tmp_path, save(f"{CONFIG_MAP}---\n{JOB}"))
    assert manifest.only_job() == parse_job(GRPO)
    assert manifest.objects("ConfigMap")["code"]["data"] == {"reward.py": "a = 1\nb = 2\n"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no RLJob"),
        (CONFIG_MAP, "holds no RLJob"),
        ("just text", "document 1 is not a Kubernetes object"),
        (JOB.replace("v1alpha1", "v1"), 'apiVersion: cannot be "rljob.dev/v1"'),
        (JOB.replace("kind: RLJob", "kind: RlJob"), "Did you mean `RLJob`"),
        ("kind: RLJob\n", "apiVersion: is required"),
        ("spec:\n\tsteps: 1\n", "line 2: not valid YAML.* spaces, not tabs"),
        ("spec:\n  steps: 1\n  steps: 2\n", "line 3: `steps` is given twice"),
        ("a: 1\n# caf\xe9\n".encode("latin-1"), "line 2: is not UTF-8"),
        ("a: 1\nb: 2".encode("utf-16")[:-1], "line 2: is not UTF-8"),
        (JOB + "---\nkind: ConfigMap\nmetadata: {name: a}\ndata: {b: 1}", "ConfigMap a: data must map names to text"),
        ("#" * (MAX_MANIFEST_BYTES + 1), "larger than 4 MiB"),
        ("a: &a [*a]", "Use fewer aliases"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "Use fewer aliases"),
        ("[" * 900 + "]" * 900, "levels"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(ManifestError, match=f"job.yaml: .*{message}"):
        load(tmp_path, content)


@pytest.mark.parametrize("override", ["steps", "=3", "rewards[5].weight=1", "rewards.weight=1", "algorithm.name.x=1"])
def test_a_bad_override_is_refused(override):
    with pytest.raises(ManifestError, match=r"^--set "):
        grpo_with(override)
