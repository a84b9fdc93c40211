"""What an edit of the training settings does to a job, in each phase of its life."""

import pytest

from rljob_api.errors import ManifestError
from rljob_api.lifecycle import Cause
from rljob_api.protocol import Outcome, Report
from rljob_api.status import Edit, Pinned
from rljob_api.steering import extends, steered_values, what_extends, with_values
from rljob_api.validation import parse_spec
from tests.api.test_lifecycle import Life, end, server, trainer
from tests.operator.team import DECOUPLED, manifest

HELD_OUT = {"data": {"eval": [{"path": "held.jsonl"}]}, "evaluation": {"everySteps": 1}}


def edit(life, **spec):
    life.spec |= spec
    life.status.observed_generation = (life.status.observed_generation or 1) + 1


def finished(**spec):
    life = Life(**spec)
    done = Outcome(ending="done", report=Report(step=10, total_steps=10))
    life.at(1, worker := trainer(ended_at=1, outcome=done))
    return life, worker


def test_edits_in_a_row_restart_the_trainer_once_and_neither_count_nor_touch_the_servers():
    life, servers = Life(steps=10, **DECOUPLED), (server(0), server(1))
    life.at(1, trainer(report=Report(step=3, total_steps=10)), *servers)
    edit(life, steps=20)
    life.at(2, trainer(), *servers)
    assert (life.state, life.wanted) == (("Restarting", "Edited"), ["g0.0", "g0.1"])
    edit(life, checkpoint={"everySteps": 2})
    life.at(30, trainer(kill_at=100), *servers)
    life.at(40, trainer(kill_at=100), *servers)
    assert life.wanted == ["g0.0", "g0.1"]
    life.at(41, *servers)
    assert (life.wanted[2:], life.status.steering.generation) == (["t1.0"], 3)
    made = [Edit(step=4, field="spec.steps", was=10, now=20)]
    life.at(42, trainer(0, 1, report=Report(step=3, total_steps=20, edits=made)), *servers)
    assert (life.status.phase, life.status.restarts, life.status.failures, life.status.edits) == ("Running", 0, 0, made)


def test_other_edits_and_a_default_written_out_restart_nothing():
    life = Life()
    edit(life, backoffLimit=9, algorithm={"klCoefficient": 0})
    life.at(1, trainer())
    assert (life.wanted, life.status.steering.generation) == (["t0.0"], 1)


def test_a_suspended_job_stays_so_and_no_trainer_starts_before_its_settings_are_stored():
    life = Life(suspend=True)
    edit(life, steps=5)
    life.at(1)
    assert (life.status.phase, life.wanted) == ("Suspended", [])
    edit(life, steps=6, suspend=False)
    assert (life.at(2, retry_seconds=0).wake_at, life.wanted) == (3, [])
    life.at(3)
    assert (life.wanted, life.status.steering.values) == (["t0.0"], {"spec.steps": 6})


def test_a_job_of_an_earlier_release_is_not_taken_to_be_edited():
    life = Life(steps=10)
    life.status.steering, life.status.observed_generation = None, 7
    life.status.pinned = Pinned(trainer_image="old")
    life.at(1, trainer())
    assert (life.wanted, life.status.steering.generation) == (["t0.0"], 1)


def test_a_finished_job_runs_again_only_for_more_steps_and_its_deadlines_start_anew():
    life, done = finished(steps=10, ttlSecondsAfterFinished=500, activeDeadlineSeconds=50)
    for spec in ({"algorithm": {"klCoefficient": 0.1}}, {"steps": 5}, {"steps": 10}):
        edit(life, **spec)
        life.at(100, done)
        assert life.status.phase == "Succeeded" and "Raise spec.steps above 10" in life.status.message
    edit(life, steps=11)
    assert not life.at(600, done).expired
    assert (life.state, life.status.condition("Complete").status) == (("Restarting", "Extended"), "False")
    life.at(610)
    assert (life.wanted, life.status.completion_time) == (["t1.0"], None)


def test_an_edit_gives_a_failed_job_another_try():
    life = Life()
    life.at(1, failed := trainer(**end("failed", 1, "NonFiniteGradient")))
    edit(life, models={"actor": {"optimizer": {"learningRate": 1e-7}}})
    life.at(2, failed)
    life.at(10, failed)
    assert (life.wanted, life.status.failures, life.status.finished) == (["t0.0", "t1.0"], 0, False)


def test_a_refusal_is_shown_until_it_is_mended():
    life, working = Life(), trainer(report=Report(step=1, total_steps=4))
    for now in (1, 2):
        life.at(now, working, refusal=Cause("InvalidSpec", "spec.x: no."))
    (warning,) = life.status.warnings
    assert warning.endswith("spec.x: no.") and life.status.condition("EditRefused").status == "True"
    life.at(3, working)
    assert (life.status.warnings, life.status.condition("EditRefused").status) == ([], "False")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"steps": 10}, {"steps": 11}, True),
        ({"steps": 5}, {"steps": 10}, False),
        ({}, {"epochs": 2}, True),
        ({}, {"epochs": 1}, False),
        ({"epochs": 3}, {"epochs": 2}, False),
        ({"steps": 10}, {"epochs": 1}, True),
        ({"epochs": 1}, {"steps": 11}, True),
        ({"steps": 50, "checkpoint.patience": 2}, {"steps": 50, "checkpoint.patience": 3}, True),
        ({"steps": 50, "checkpoint.patience": 2}, {"steps": 50}, True),
        ({"steps": 50, "checkpoint.patience": 2}, {"steps": 50, "checkpoint.patience": 1}, False),
        ({"steps": 10, "checkpoint.patience": 2}, {"steps": 10}, False),
        ({"steps": 50, "checkpoint.patience": 2}, {"steps": 60, "checkpoint.patience": 2}, False),
        ({"steps": 10, "checkpoint.patience": 2}, {"steps": 60, "checkpoint.patience": 2}, True),
    ],
)
def test_what_extends_a_run_that_finished_at_step_10(old, new, expected):
    old, new = ({f"spec.{field}": value for field, value in each.items()} for each in (old, new))
    assert extends(old, new, 10) is expected


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"spec.steps": 10, "spec.checkpoint.patience": 2}, "spec.steps above 10"),
        ({"spec.steps": 50, "spec.checkpoint.patience": 2}, "spec.checkpoint.patience above 2"),
        ({}, "spec.epochs above 1"),
    ],
)
def test_the_advice_to_train_on_extends_the_run(values, advice):
    assert what_extends(values, 10) == advice
    field, _, least = advice.split()
    assert extends(values, values | {field: int(least) + 1}, 10)


def test_accepted_values_undo_any_edit():
    before = manifest("a", steps=3, rewards=[{"type": "code", "weight": 2}], checkpoint={"keep": 5})["spec"]
    edits = {"epochs": 2, "algorithm": {"beta": 0.5}, "evaluation": {"everySteps": 2}}
    after = manifest("a", rewards=[{"type": "code"}], **edits)["spec"]
    undone = parse_spec(with_values(after, steered_values(parse_spec(before), with_defaults=False)))
    assert undone.model_dump() == parse_spec(before).model_dump()


@pytest.mark.parametrize(
    ("checkpoint", "higher"),
    [
        ({"keepBest": "eval/reward"}, True),
        ({"keepBest": "eval/gsm8k/pass@4"}, True),
        ({"keepBest": "eval/reward/low_loss"}, True),
        ({"keepBest": "eval/reward/math/error"}, False),
        ({"keepBest": "eval/loss"}, False),
        ({"keepBest": "eval/completion_length", "better": "lower"}, False),
    ],
)
def test_which_way_a_metric_improves(checkpoint, higher):
    assert parse_spec(manifest("a", checkpoint=checkpoint, **HELD_OUT)["spec"]).checkpoint.higher_is_better is higher


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"checkpoint": {"keepBest": "eval/length"}, **HELD_OUT}, "better: is required"),
        ({"checkpoint": {"keepBest": "reward"}, **HELD_OUT}, "must be a metric of the evaluation"),
        ({"checkpoint": {"keepBest": "eval/reward"}}, "it needs evaluations"),
        ({"checkpoint": {"patience": 2}}, "patience: it needs a metric"),
        ({"export": {"mergeLora": False}}, "has no lora"),
        ({"export": {"dtype": "bfloat16"}, "algorithm": {"name": "eval"}}, "eval trains no model"),
        ({"export": {"push": {"repository": "no-owner"}}}, "export.push.repository"),
    ],
)
def test_what_cannot_be_kept_or_exported_is_refused(spec, words):
    with pytest.raises(ManifestError, match=words):
        parse_spec(manifest("a", **spec)["spec"])
