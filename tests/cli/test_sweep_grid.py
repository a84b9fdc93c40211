"""Which jobs `--set PATH=A,B` makes, and what tells them apart."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob.sweeps.grid import make_sweep, split_values
from rljob.sweeps.table import Row, comparison
from rljob_api.errors import ManifestError
from rljob_api.manifest import load_manifest
from rljob_api.overrides import read_value
from rljob_api.spec.job import MAX_NAME_LENGTH, NAME_PATTERN
from rljob_operator.jobs.differences import differences
from tests.support.manifests import grpo_with

RATE = "models.actor.optimizer.learningRate"
TEXT = st.text(" ,:'\"\\[]{}a", max_size=5)
CHAIN = [
    grpo_with("metadata.name=last", "models.actor={fromJob: first}"),
    grpo_with("metadata.name=first"),
]


@pytest.fixture
def written(tmp_path):
    def written(*documents):
        (tmp_path / "job.yaml").write_text("\n---\n".join(map(json.dumps, documents or [grpo_with()])))
        return tmp_path / "job.yaml"

    return written


def told_apart(jobs):
    return differences([job.as_written() for job in jobs])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-5, 3e-5", [1e-5, 3e-5]),
        ("[a,b],[c]", [["a", "b"], ["c"]]),
        ("{rank: 8, alpha: 16},null", [{"rank": 8, "alpha": 16}, None]),
        ("'actor_gen:d2,*:d1',d2", ["actor_gen:d2,*:d1", "d2"]),
        ("don't think,it's fine", ["don't think", "it's fine"]),
        ("'it''s [, fine',b", ["it's [, fine", "b"]),
    ],
)
def test_values_are_split_at_the_commas_between_them(text, values):
    assert list(map(read_value, split_values(text))) == values


@given(st.lists(TEXT | st.lists(TEXT, max_size=2), min_size=1, max_size=3))
def test_any_json_values_come_out_as_they_went_in(values):
    assert list(map(json.loads, split_values(",".join(map(json.dumps, values))))) == values


def test_every_combination_is_a_labelled_job_that_keeps_its_name_when_values_are_added(written):
    sweep = make_sweep(written(), [f"{RATE}=1e-5,3e-5", "seed=0,1", "steps=7"])
    found = [(job.spec.models.actor.optimizer.learning_rate, job.spec.seed, job.spec.steps) for job in sweep.jobs]
    assert found == [(1e-5, 0, 7), (1e-5, 1, 7), (3e-5, 0, 7), (3e-5, 1, 7)]
    assert {job.metadata.labels["rljob.dev/sweep"] for job in sweep.jobs} == {sweep.name} == {"job-sweep"}
    assert told_apart(sweep.jobs)[1] == {"learningRate": "1e-05", "seed": "1"}
    wider = make_sweep(written(), ["seed=2,1,0", f"{RATE}=0.00003,0.00001"])
    assert {job.name for job in sweep.jobs} < {job.name for job in wider.jobs}


@pytest.mark.parametrize("name", [None, "n" * 40])
def test_names_fit_and_differ_however_long_and_alike_the_values_are(written, name):
    paths = [f"org/{'Very_Long.' * 9}{end}" for end in ("a", "A", "é")]
    file = written(grpo_with(f"metadata.name={'j' * 33}-{'k' * 6}"))
    sweep = make_sweep(file, [f"models.actor.path={','.join(paths)}"], name)
    names = {job.name for job in sweep.jobs}
    assert len(names) == 3
    assert all(re.fullmatch(NAME_PATTERN, each) and len(each) <= MAX_NAME_LENGTH for each in (*names, sweep.name))
    assert told_apart(sweep.jobs) == [{"actor.path": path} for path in paths]


def test_a_chain_runs_what_the_values_do_not_reach_only_once(written):
    shared = make_sweep(written(*CHAIN), ["last:seed=1,2"])
    assert [job.spec.models.actor.from_job for job in shared.jobs] == [None, "first", "first"]
    assert (shared.jobs[0].name, shared.compared) == ("first", list(shared.jobs[1:]))

    both = make_sweep(written(*CHAIN), ["first:seed=1,2", "last:batchSize=4,16"])
    seeds = {job.name: job.spec.seed for job in both.jobs[:2]}
    found = [(seeds[job.spec.models.actor.from_job], job.spec.seed, job.spec.batch_size) for job in both.jobs[2:]]
    assert found == [(1, 0, 4), (1, 0, 16), (2, 0, 4), (2, 0, 16)]
    assert told_apart(both.jobs[2:])[1] == {"first:seed": "1", "batchSize": "16"}
    assert len(make_sweep(written(*CHAIN), ["seed=1,2"], only="last").jobs) == 2


def test_set_names_one_job_of_a_chain(written):
    jobs = load_manifest(written(*CHAIN), ["seed=1", "first:seed=2", "last:allocation=*:d2"]).jobs
    assert [(job.spec.seed, job.spec.allocation) for job in jobs] == [(1, "*:d2"), (2, "d1m1p1")]
    with pytest.raises(ManifestError, match=r"no RLJob named `frist`. Did you mean `first`"):
        load_manifest(written(*CHAIN), ["frist:seed=2"])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["seed=1"], "needs a field with several values"),
        (["seed=1,"], "is empty"),
        (["seed=1,1.0"], "are the same"),
        (["seed=1,2", "spec.seed=3"], "seed is swept already"),
        (["models.actor.lora={rank: 4},null", "models.actor.lora.rank=8,16"], "lora is swept already"),
        (["metadata.name=a,b"], "only fields of the spec"),
        (["seed=1,2", "export.push.repository=me/model"], "2 runs would replace each other's model in me/model"),
        (["batchSize=1,0"], "with batchSize=0: spec.batchSize"),
        ([f"{field}={','.join(map(str, range(1, 18)))}" for field in ("seed", "steps")], "289 runs"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(written, overrides, words):
    with pytest.raises(ManifestError, match=words):
        make_sweep(written(), overrides)


def test_runs_may_push_to_branches_of_their_own(written):
    assert len(make_sweep(written(), ["export.push.repository=me/model", "export.push.branch=a,b"]).jobs) == 2


def test_a_default_is_no_difference_a_missing_section_is_one_and_variables_are_never_shown():
    secret = "env=[{name: KEY, value: secret}]"
    jobs = [
        grpo_with("seed=0", secret),
        grpo_with("models.actor.lora={rank: 4}"),
        grpo_with("models.actor.lora.rank=2"),
    ]
    assert differences(jobs) == [
        {"lora": "unset", "lora.rank": "unset"},
        {"lora": "set", "lora.rank": "4"},
        {"lora": "set", "lora.rank": "2"},
    ]


def test_the_table_has_the_best_first_and_a_failure_cannot_steer_the_terminal():
    def row(seed, metrics, **status):
        job = grpo_with(f"seed={seed}", "metadata.namespace=team") | {"status": {"phase": "Succeeded", **status}}
        return Row(f"run-{seed}", job, metrics)

    rows = [
        row(1, {"reward": 9, "loss": 0}, phase="Failed", reason="Broken", message="\x1b[2J"),
        row(2, {"reward": 0.25, "loss": 1}),
        row(3, {"reward": 0.5, "loss": 2}),
    ]
    assert [line.split() for line in comparison(rows, None).splitlines()] == [
        ["NAME", "seed", "PHASE", "STEP", "reward", "loss"],
        ["run-3", "3", "Succeeded", "0/?", "0.5", "2"],
        ["run-2", "2", "Succeeded", "0/?", "0.25", "1"],
        ["run-1", "1", "Failed", "0/?", "9", "0"],
        [],
        ["run-1:", "Broken:", "\\x1b[2J"],
    ]
    assert comparison(rows, "loss").splitlines()[1].startswith("run-2")
    assert "Did you mean `reward`" in comparison(rows, "rewards")
