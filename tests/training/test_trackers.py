import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.algorithms.toy import toy_spec
from tests.output.test_object_storage import bucket, download  # noqa: F401 (the fixture)
from tests.support.jobs import run_job

pytestmark = pytest.mark.slow


def test_weights_and_biases_gets_the_metrics(tmp_path, actor):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(tmp_path)}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    env = [{"name": name, "value": value} for name, value in settings.items()]
    logging = {"wandb": {"project": "our-project", "entity": "our-team"}}
    result = run_job(toy_spec(tmp_path, actor, "sft", steps=2, env=env, logging=logging), tmp_path)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"our-project" in record.read_bytes() and b"our-team" in record.read_bytes()
    assert all(repr(line["loss"]).encode() in record.read_bytes() for line in result.metrics[1:])


def test_tensorboard_gets_the_metrics_in_object_storage(tmp_path, actor):
    run_job(toy_spec(tmp_path, actor, "sft", steps=3, logging={"tensorboard": True}), tmp_path, "s3://runs/board")
    copy = download("s3://runs/board", tmp_path / "copy")
    events = EventAccumulator(str(copy.folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in copy.metrics[1:]])


def test_a_tracker_that_breaks_only_warns(tmp_path, actor):
    code = "def block(step): open('output/tensorboard', 'w').close()"
    spec = toy_spec(tmp_path, actor, "sft", code, steps=2, logging={"tensorboard": True})
    del spec["data"]["eval"]
    result = run_job(spec | {"hooks": {"beforeStep": "toy:block"}}, tmp_path)
    assert len(result.metrics) == 2
    assert any("TensorBoard gets no metrics from step 1" in warning for warning in result.status.warnings)
