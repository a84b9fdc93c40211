"""Jobs on three nodes, which are drained, run short of disk, are cut off and vanish."""

from tests.e2e.marks import SLOW
from tests.e2e.several_nodes import apart, assert_same_training, drained, nodes_of, until_usable
from tests.e2e.team import step_of
from tests.e2e.tiny_jobs import LINGER, tiny_job
from tests.support.cluster.node import Node
from tests.support.cluster.waiting import wait_for

pytestmark = SLOW
STEPS = 120
SETTINGS = {"steps": STEPS, "checkpoint": {"everySteps": 3}, "unresponsiveSeconds": 20, "backoffLimit": 4}


def drawn_to(node):
    name = {"key": "metadata.name", "operator": "In", "values": [node.name]}
    there = {"weight": 30, "preference": {"matchFields": [name]}}
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [there]}}
    return {"template": {"spec": {"affinity": affinity, "shareProcessNamespace": True}}}


def test_of_several_nodes_one_that_failed_first_twice_running_is_avoided_and_named(nodes, tiny_team):
    node = nodes["node-1"]
    job = tiny_team.submit(tiny_job("wary", "grpo", hooks=LINGER, trainer=drawn_to(node), **SETTINGS))
    for attempt in (1, 2):
        job.trains_on()
        assert nodes_of(job, "trainer") == {node.name}
        tiny_team.run_script(*job.ready_pods("trainer"), "signal_worker.py", "kill", check=False)
        job.until("a new attempt", lambda status, attempt=attempt: status["attempt"] == attempt)
    job.trains_on()
    assert node.name not in nodes_of(job, "trainer")
    (event,) = tiny_team.get("events", "--field-selector=reason=NodeAvoided")["items"]
    assert node.name in event["message"]


def test_a_trainer_that_trains_on_where_it_is_cut_off_never_writes_into_its_successors_output(
    nodes, tiny_team, tmp_path
):
    """Its volume stays in its reach all the while."""
    node = nodes["node-1"]
    job = tiny_team.submit(tiny_job("zombie", "grpo", hooks=LINGER, trainer=drawn_to(node), **SETTINGS))
    undisturbed = tiny_team.submit(tiny_job("undisturbed", "grpo", **SETTINGS))
    last_seen = step_of(job.trains_on())
    assert nodes_of(job, "trainer") == {node.name}

    with node.cut_off():
        job.until("a second attempt", lambda status: status["attempt"] == 1 and status["phase"] == "Running")
        assert job.status["progress"]["step"] > last_seen + 6, "it goes on from what the first trained meanwhile"
        job.trains_on()
        logs = f"{node.folder}/root/var/log/pods"
        wait_for(lambda: not node.run("grep", "-rq", "has taken over", logs, check=False).returncode, "it to stop", 300)
    until_usable(node)
    job.hurry()
    assert job.succeeds()["restarts"] == 1
    undisturbed.succeeds()
    assert_same_training(job.download(tmp_path), undisturbed.download(tmp_path), STEPS)


def test_a_job_on_several_nodes_survives_whatever_befalls_one(nodes, bucket, tiny_team, tmp_path):
    spread = {"trainer": apart("trainer") | {"devicesPerPod": 1}, "generation": apart("generation")}
    settings = SETTINGS | bucket.settings | {"allocation": "hf.d2+d2"}
    undisturbed = tiny_team.submit(tiny_job("undisturbed", "grpo", **settings))
    undisturbed.succeeds()
    expected = bucket.download(undisturbed, tmp_path)
    tiny_team.kubectl("delete", "rljob", undisturbed.name, "--cascade=foreground")

    job = tiny_team.submit(tiny_job("spread", "grpo", hooks=LINGER, **settings, **spread))
    for fault, counts in ((drained, 0), (Node.short_of_disk, 0), (Node.cut_off, 1), (Node.vanished, 1)):
        job.until("both servers", lambda status: status["readyReplicas"] == 2)
        before = job.trains_on()
        assert len(nodes_of(job, "trainer")) == len(nodes_of(job, "generation")) == 2
        node = nodes[max(nodes_of(job, "trainer"))]
        with fault(node):
            job.until("a restart", lambda status, before=before: status["restarts"] > before["restarts"])
            assert job.trains_on()["failures"] == before["failures"] + counts, fault
            assert node.name not in nodes_of(job, "trainer")
        until_usable(node)

    job.hurry()
    job.succeeds()
    assert_same_training(bucket.download(job, tmp_path), expected, STEPS)
