"""A fleet grows while the trainer waits for it, and shrinks once the trainer is the slower one."""

from collections import Counter
from itertools import groupby

from tests.e2e.marks import SLOW
from tests.e2e.team import read_lines
from tests.e2e.tiny_jobs import metric, tiny_job

pytestmark = SLOW
BATCH_SIZE = 8


def test_a_fleet_grows_and_shrinks_by_itself(tiny_team, tmp_path):
    manifest = tiny_job(
        "elastic",
        "grpo",
        allocation="hf.d1m1p1+d1m1p1",
        batchSize=BATCH_SIZE,
        steps=100_000,
        sampling={"maxNewTokens": 24},
        hooks={"beforeStep": "recipe:dawdle"},
        # With room for one sample at a time, generating takes far longer than training.
        generation={"autoscale": {"maxReplicas": 2}, "maxCacheTokens": 48},
    )
    manifest["spec"]["algorithm"]["maxStaleness"] = 1
    manifest["spec"]["models"]["actor"]["optimizer"]["learningRate"] = 1e-6
    job = tiny_team.submit(manifest)

    job.until("two servers in service", lambda status: status["progress"]["metrics"].get("fleet/servers") == 2)
    assert len(job.ready_pods("generation")) == 2
    (trainer,) = job.ready_pods("trainer")
    tiny_team.kubectl("exec", trainer, "--", "touch", "/tmp/dawdle")
    job.until("one server", lambda status: status["autoscale"]["replicas"] == len(job.pods("generation")) == 1)
    job.trains_on(3)
    job.patch(suspend=True)
    assert job.until("suspension", lambda status: status["reason"] == "Suspended")["restarts"] == 0

    events = tiny_team.get("events", "--field-selector=involvedObject.kind=RLJob")["items"]
    moves = [event["message"].partition(" generation")[0] for event in events if event["reason"].startswith("Scaled")]
    assert sorted(moves) == ["From 1 to 2", "From 2 to 1"]
    output = job.download(tmp_path)
    steps = metric(output, "step")
    assert steps == list(range(1, len(steps) + 1))
    assert [servers for servers, _ in groupby(metric(output, "fleet/servers"))][:3] == [1, 2, 1]  # then suspended
    assert max(metric(output, "staleness")) <= 1
    samples_of_each_row = Counter((line["epoch"], line["row"]) for line in read_lines(output / "samples.jsonl"))
    assert len(samples_of_each_row) == BATCH_SIZE * len(steps)
    assert set(samples_of_each_row.values()) == {2}
