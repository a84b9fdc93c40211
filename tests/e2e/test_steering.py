"""A job that is edited while it trains, and after its end, equals a local run that is given the same changes."""

import shutil

import numpy as np

from tests.e2e.marks import SLOW
from tests.e2e.team import read_lines, step_of
from tests.e2e.tiny_jobs import LINGER, metric, tiny_job, weights

pytestmark = SLOW
FIRST_STEPS, STEPS, EXTENDED_STEPS = 400, 60, 64
RATE = "spec.models.actor.optimizer.learningRate"


def at_rate(rate):
    return {"models": {"actor": {"path": ".", "optimizer": {"learningRate": rate, "schedule": "cosine"}}}}


def test_an_edited_job_loses_no_step_and_equals_a_local_run(tiny_team, tiny_files, tmp_path):
    from tests.support.jobs import run_job  # Slow to import, and collecting the tests should not be.
    from tests.support.runs import puppet
    from tests.training.test_steering import stop_after

    manifest = tiny_job("steered", "grpo", steps=FIRST_STEPS, hooks=LINGER, backoffLimit=0, **at_rate(1e-3))
    job = tiny_team.submit(manifest)
    job.trains_on(3)
    refused = tiny_team.kubectl("patch", "rljob", job.name, "--type=merge", '-p={"spec":{"seed":1}}', check=False)
    assert "spec.seed: cannot be changed. To fork the run" in refused.stderr

    # There is no periodic checkpoint, so each step that is kept was saved for the edit.
    reached, edit = step_of(job.status), {"steps": STEPS, **at_rate(3e-3)}
    job.patch(**edit)
    status = job.until("the edit", lambda status: status.get("edits") and status["phase"] == "Running")
    first = status["edits"][0]["step"]
    assert status["edits"] == [
        {"step": first, "field": "spec.steps", "was": FIRST_STEPS, "now": STEPS},
        {"step": first, "field": RATE, "was": 1e-3, "now": 3e-3},
    ]
    assert status["progress"]["checkpointStep"] == first - 1 >= reached
    job.hurry()
    job.succeeds()

    job.patch(steps=EXTENDED_STEPS)
    tiny_team.kubectl("wait", "--for=condition=Complete=False", f"rljob/{job.name}", "--timeout=9m")
    status = job.succeeds()
    assert (status["restarts"], status["failures"], status["attempt"]) == (0, 0, 2)
    assert any("the optimizer starts anew" in warning for warning in status["warnings"])
    output = job.download(tmp_path)
    assert metric(output, "step") == list(range(1, EXTENDED_STEPS + 1))

    folder = shutil.copytree(tiny_files, tmp_path / "local")
    shutil.copy(puppet.__file__, folder)
    spec = manifest["spec"] | {"hooks": {"beforeStep": "puppet:before_step"}}
    stop_after(first - 1, spec, folder)
    run_job(spec | edit, folder)
    local = run_job(spec | edit | {"steps": EXTENDED_STEPS}, folder)

    assert local.status.as_json()["edits"] == status["edits"]
    for name in ("learning_rate", "reward", "loss", "grad_norm"):
        assert metric(output, name) == metric(local.folder, name)
    assert read_lines(output / "samples.jsonl") == local.samples
    np.testing.assert_equal(weights(output), weights(local.folder))
