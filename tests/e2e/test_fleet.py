"""Generation servers come, go, die and hang while the trainer goes on."""

from collections import Counter

from tests.e2e.marks import SLOW
from tests.e2e.team import PATIENCE_SECONDS, read_lines
from tests.e2e.tiny_jobs import LINGER, ROWS, metric, tiny_job

pytestmark = SLOW
BATCH_SIZE = 4
STEPS = ROWS // BATCH_SIZE


def scale(job, replicas):
    job.team.kubectl("scale", "rljob", job.name, f"--replicas={replicas}")

    def scaled(status):
        # The pods of servers that failed stay, for their logs.
        alive = [pod for pod in job.pods("generation") if pod["status"]["phase"] != "Failed"]
        return status["readyReplicas"] == len(alive) == replicas

    job.until(f"{replicas} servers", scaled)
    job.trains_on()


def test_a_fleet_that_is_scaled_and_broken_loses_no_row(tiny_team, tmp_path):
    manifest = tiny_job(
        "fleet",
        "grpo",
        allocation="hf.d1m1p1+d1m1p1",
        batchSize=BATCH_SIZE,
        steps=STEPS,
        hooks=LINGER,
        unresponsiveSeconds=40,
        # A container's first process could not be signalled from within.
        generation={"template": {"spec": {"shareProcessNamespace": True, "terminationGracePeriodSeconds": 10}}},
    )
    manifest["spec"]["algorithm"]["maxStaleness"] = 1
    job = tiny_team.submit(manifest)
    job.trains_on()
    trainer = job.ready_pods("trainer")
    scale(job, 3)

    broken = job.ready_pods("generation")
    for pod, action in zip(broken, ("kill-in-transfer", "kill", "freeze"), strict=True):
        # The script may go down with the container, so its exit code says nothing.
        result = tiny_team.run_script(pod, "signal_worker.py", action, check=False, timeout=PATIENCE_SECONDS)
        assert result.stdout == f"{action}\n", result.stderr
        job.trains_on(1)
    job.until("three new servers", lambda _: len(set(job.ready_pods("generation")) - set(broken)) == 3)
    job.trains_on(1)

    scale(job, 1)
    assert job.ready_pods("trainer") == trainer
    job.hurry()
    assert job.succeeds()["restarts"] == 0

    output = job.download(tmp_path)
    assert metric(output, "step") == list(range(1, STEPS + 1))
    assert max(metric(output, "staleness")) <= 1
    samples_of_each_row = Counter(sample["row"] for sample in read_lines(output / "samples.jsonl"))
    assert len(samples_of_each_row) == ROWS
    assert set(samples_of_each_row.values()) == {manifest["spec"]["algorithm"]["samplesPerPrompt"]}
