"""An output folder knows what it was made from, and no reuse takes other models, data or code for the same."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from rljob_api.errors import ManifestError, UserError
from rljob_api.status import Phase
from tests.support.jobs import manifest_of, read_rows, run_job, write_rows
from tests.support.runs.specs import GRPO, SFT, TWO_PODS, checkpoints_of, kubernetes_object, weights_of
from tests.support.tiny import CHAT_TEMPLATE, tiny_model

slow = pytest.mark.slow
SHORT = {"steps": 2, "checkpoint": {"everySteps": 1}}
LORA = {"path": "./base", "lora": {"rank": 2}}
REWARD = "def score(completions, **_):\n    return [{} for _ in completions]\n"


def break_off(spec, folder, others=()):
    """Leaves a run that has failed after its checkpoint of step 1."""
    (folder / "once-at-2").write_text("1 / 0")
    result = run_job(spec, folder, others=others, check=False)
    assert checkpoints_of(result.folder) == ["step-000001-attempt-0"], result.status.message
    return result


def record_of(output):
    return json.loads((output / "job.json").read_text())


def forget_inputs(output):
    """As release 0.1.0 left it."""
    (output / "job.json").write_text(json.dumps({k: v for k, v in record_of(output).items() if k != "madeFrom"}))


def refusal(run, *documents, **options):
    with pytest.raises(ManifestError) as error:
        run(*documents, **options)
    return str(error.value)


def remove_as_told(message):
    folders = shlex.split(message.rpartition("or remove: ")[2])
    for each in folders:
        shutil.rmtree(each)
    return [Path(each).name for each in folders]


@pytest.mark.parametrize("layout", [{}, pytest.param(TWO_PODS, marks=slow)])
def test_adapters_resume_only_on_the_base_that_they_were_trained_on(folder, layout):
    spec = SFT | SHORT | layout | {"models": {"actor": LORA}, "backoffLimit": 2}
    tiny_model(folder / "base")
    before = break_off(spec, folder).metrics

    tiny_model(folder / "base", seed=1)
    refused = run_job(spec, folder, check=False)
    assert (refused.status.phase, refused.status.reason, refused.status.restarts) == (Phase.FAILED, "ModelChanged", 0)
    assert "spec.models.actor: its weights have changed" in refused.status.message
    assert refused.metrics == before

    tiny_model(folder / "base")
    (folder / "base/notes.txt").write_text("no part of the model")
    resumed = run_job(spec, folder)
    assert (resumed.metrics[:1], resumed.status.warnings, record_of(resumed.folder)["changes"]) == (before, [], [])


@slow
@pytest.mark.parametrize("field", ["spec.models.reference", "spec.rewards[0]"])
def test_a_frozen_model_may_be_another_only_in_a_new_job(folder, field):
    head = "score" if "rewards" in field else "language"
    frozen = {"rewards": [{"type": "model", "path": "./base"}]}
    spec = (
        GRPO | SHORT | (frozen if head == "score" else {"models": GRPO["models"] | {"reference": {"path": "./base"}}})
    )
    tiny_model(folder / "base", head=head)
    break_off(spec, folder)
    tiny_model(folder / "base", head=head, seed=1)

    assert f"{field}: its weights have changed" in run_job(spec, folder, check=False).status.message
    changes = record_of(run_job(spec | {"resumeFrom": {"path": "output"}}, folder, "new").folder)["changes"]
    assert [(change["step"], change["input"]) for change in changes] == [(2, field)]


@slow
def test_a_new_job_may_move_the_base_of_its_adapters_but_not_replace_it(folder):
    tiny_model(folder / "base")
    break_off(SFT | SHORT | {"models": {"actor": LORA}}, folder)
    (folder / "base").rename(folder / "moved")
    tiny_model(folder / "base", seed=1)
    spec = SFT | SHORT | {"resumeFrom": {"path": "output"}}

    refused = run_job(spec | {"models": {"actor": LORA}}, folder, "new", check=False).status
    assert (refused.reason, refused.message.endswith("remove spec.resumeFrom.")) == ("ModelChanged", True)
    assert run_job(spec | {"models": {"actor": LORA | {"path": "./moved"}}}, folder, "new").status.warnings == []


@slow
def test_other_held_out_rows_another_order_and_a_changed_config_are_recorded(folder):
    spec = SFT | SHORT | {"models": {"actor": {"path": "./base"}}}
    spec["data"] = spec["data"] | {"eval": [{"path": write_rows(folder / "held.jsonl", [{"text": "a"}])}]}
    config = tiny_model(folder / "base") / "config.json"
    break_off(spec, folder)
    write_rows(folder / "held.jsonl", [{"text": "b"}])
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))

    (warning,) = run_job(spec | {"seed": 1, "resumeFrom": {"path": "output"}}, folder, "new").status.warnings
    assert "step 2" in warning and "spec.models.actor: config.json, spec.data.eval[0], spec.seed." in warning


@pytest.mark.parametrize(
    ("function", "file"),
    [
        ("mine:score", "ConfigMap"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("mine:score", "mine.py"),
                ("far/mine.py:score", "far/mine.py"),
                ("far/front.py:score", "far/mine.py"),
                ("package.front:score", "package/mine.py"),
            ]
        ),
    ],
)
def test_mended_reward_code_goes_on_wherever_it_lies_and_its_step_is_recorded(folder, function, file):
    def with_reward(value):
        if file == "ConfigMap":
            return [kubernetes_object("ConfigMap", "code", data={"mine.py": REWARD.format(value)})]
        (folder / file).write_text(REWARD.format(value))
        return []

    for place, line in (("far", "from mine import score"), ("package", "from .mine import score")):
        (folder / place).mkdir()
        (folder / place / "front.py").write_text(line)
    (folder / "hooks.py").write_text(f"def stop(step):\n    assert step < int(open({str(folder / 'until')!r}).read())")
    spec = GRPO | SHORT | {"steps": 3, "rewards": [{"type": "python", "function": function}], "files": ["code"]}
    spec |= {"hooks": {"beforeStep": "hooks:stop"}}
    for until, value in ((2, "1"), (3, "2.0"), (4, "2.0")):
        (folder / "until").write_text(str(until))
        result = run_job(spec, folder, others=with_reward(value), check=until == 4)

    assert [line["reward"] for line in result.metrics] == [1, 2, 2]
    record, name = record_of(result.folder), "mine.py" if file == "ConfigMap" else file
    (change,) = record["changes"]
    assert (change["step"], change["input"], change["now"]) == (2, name, record["madeFrom"]["code"][name])
    assert f"From step 2 on, these differ from before: {name}. See job.json." in result.status.warnings


def chain(first_rate=1e-2):
    def job(name, **actor):
        return manifest_of(SFT | {"steps": 1, "checkpoint": {"everySteps": 1}, "models": {"actor": actor}}, name)

    first = job("first", path="./tiny", optimizer={"learningRate": first_rate})
    return first, job("second", fromJob="first", optimizer={"learningRate": 0.0}), job("third", fromJob="second")


@pytest.mark.parametrize("of_0_1_0", [False, pytest.param(True, marks=slow)])
def test_after_a_chains_first_job_is_retrained_the_later_ones_are_not_finished(folder, run, capsys, of_0_1_0):
    run(*chain())
    for output in folder.glob("outputs/*") if of_0_1_0 else ():
        forget_inputs(output)
    again = run(*chain())
    assert (again.count("has already finished"), again.count("warning")) == (3, 3 * of_0_1_0)
    shutil.rmtree(folder / "outputs/first")

    message = refusal(run, *chain(0.1))
    assert "the model of first" in message
    assert "already finished" not in capsys.readouterr().out
    assert remove_as_told(message) == ["second", "third"]

    assert run(*chain(0.1)).count("has already finished") == 1
    torch.testing.assert_close(weights_of(folder / "outputs/second"), weights_of(folder / "outputs/first"))


@pytest.mark.parametrize("template", [None, pytest.param("own.jinja", marks=slow)])
def test_a_finished_run_answers_only_for_the_same_weights_and_rows_and_names_edited_code(folder, run, template):
    spec = SFT | {"steps": 1, "models": {"actor": {"path": "./base"}}}
    spec["data"] = spec["data"] | {"eval": [{"path": "held/*.jsonl"}], "chatTemplate": template}
    (folder / "own.jinja").write_text(CHAT_TEMPLATE)
    tiny_model(folder / "base")
    (folder / "held").mkdir()
    write_rows(folder / "held/a.jsonl", [{"text": "a"}])
    run(spec)

    rows = read_rows(folder / "rows.jsonl")
    write_rows(folder / "rows.jsonl", rows[::-1])
    write_rows(folder / "held/b.jsonl", [{"text": "b"}])
    tiny_model(folder / "base", seed=1)
    assert "since: spec.models.actor (./base), spec.data.train, spec.data.eval[0]." in refusal(run, spec)

    write_rows(folder / "rows.jsonl", rows)
    (folder / "held/b.jsonl").unlink()
    tiny_model(folder / "base")
    assert "warning" not in run(spec)

    (folder / "puppet.py").write_text("mended = True")
    (folder / "base/chat_template.jinja").write_text("{{ messages }}")
    assert "earlier versions of: spec.models.actor: chat_template.jinja, puppet.py." in run(spec)
    (folder / "held/a.jsonl").write_text("{")
    assert "spec.data.eval[0] may have changed, and could not be checked" in run(spec)


def test_going_on_is_not_advised_after_the_rows_have_changed(folder, run):
    run(SFT | SHORT)
    assert "resumeFrom" in refusal(run, SFT | SHORT, overrides=["steps=3", "seed=1", "data.shuffle=false"])
    write_rows(folder / "rows.jsonl", read_rows(folder / "rows.jsonl") * 2)
    assert "have changed since: spec.data.train." in refusal(run, SFT | SHORT, overrides=["steps=3"])
    message = refusal(run, SFT | SHORT, overrides=["steps=3", "seed=1"])
    assert "cannot go on from a checkpoint: spec.data.train." in message
    assert "resumeFrom" not in message


def test_the_advice_to_fork_works_when_it_is_followed(folder, run):
    def follow(*overrides, output):
        flags = shlex.split(re.search("add: (.*)", refusal(run, SFT | SHORT, overrides=overrides, output=output))[1])
        assert flags[::2] == ["--output", "--set"]
        run(SFT | SHORT, overrides=[*overrides, flags[3]], output=flags[1])
        return flags[1], flags[3]

    output = "it's #1: a run"
    run(SFT | SHORT, output=output)
    for setting in ("steps=1", "batchSize=2", "models.actor.lora={}"):
        assert "resumeFrom" not in refusal(run, SFT | SHORT, overrides=[setting], output=output)
    second, resume_from = follow("steps=3", "seed=1", output=output)
    third, _ = follow(resume_from, "steps=4", "seed=2", output=second)

    lines = read_rows(Path(third, "metrics.jsonl"))
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert lines[:3] == read_rows(Path(second, "metrics.jsonl"))

    shutil.rmtree(output)
    run(SFT | {"steps": 1}, output=output)
    same = ["steps=3", "seed=1", resume_from]
    assert "since: spec.resumeFrom." in refusal(run, SFT | SHORT, overrides=same, output=second)


@slow
def test_the_advice_to_fork_works_in_a_chain(folder, run):
    first, second, _ = chain()
    run(first, second)
    second["spec"] |= {"steps": 2, "seed": 1}
    place, field = re.search(
        "move it to (.*), and give second this in the manifest: (.*)", refusal(run, first, second)
    ).groups()
    (folder / "outputs/second").rename(place)
    second["spec"] |= yaml.safe_load(field)
    run(first, second)
    assert read_rows(folder / "outputs/second/metrics.jsonl")[:-1] == read_rows(Path(place, "metrics.jsonl"))


@slow
def test_a_new_job_cannot_end_before_the_checkpoint_that_it_goes_on_from(folder, run):
    run(SFT | {"steps": 4})
    with pytest.raises(UserError, match=r"spec\.epochs: they end at step 3, and the checkpoint is of step 4"):
        run(SFT | {"steps": None, "resumeFrom": {"path": "outputs/test"}}, output="new")


@slow
def test_an_evaluation_with_more_samples_is_another_job_even_if_that_is_the_fields_default(run):
    spec = {key: GRPO[key] for key in ("models", "data", "rewards", "sampling")} | {"algorithm": {"name": "eval"}}
    run(spec)
    assert "warning" not in run(spec)
    assert "samplesPerPrompt in evaluation (was 1)" in refusal(run, spec, overrides=["algorithm.samplesPerPrompt=8"])
