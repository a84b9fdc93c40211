"""Jobs from `kubectl apply` to their end, with a real API server and the real operator."""

import base64
import json
import threading
import time

import pytest

from rljob_api.protocol import MAX_REPLY_BYTES, Report
from rljob_operator.kube.kinds import CLAIMS, CONFIG_MAPS, JOBS, PODS, SECRETS, SERVICES, Kind
from tests.operator import kubelet
from tests.operator.team import DECOUPLED, TWO_PODS, stand_in
from tests.support.cluster.waiting import wait_for

pytestmark = pytest.mark.usefixtures("operator")
POLICIES = Kind("networking.k8s.io/v1", "networkpolicies")


def reporting(**fields):
    def answer(request):
        replies = {"/report": Report(**fields).model_dump_json(), "/metrics": "rljob_step 3\n"}
        return replies.get(request.path, "[]").encode()

    return answer


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def test_a_decoupled_job_runs_reports_and_frees_its_servers(api_server, team, operator):
    team.submit("whole", {"name": "whole", "labels": {"team": "a"}}, **DECOUPLED)
    pods = team.until_pods("whole", "trainer-0-0", "generation-0-0", "generation-0-1")
    assert all(pod["metadata"]["labels"]["team"] == "a" for pod in pods.values())
    assert pods["generation-0-1"]["metadata"]["labels"]["rljob.dev/role"] == "generation"
    (secret,) = team.objects(SECRETS, "whole").values()
    token, read_token = (base64.b64decode(secret["data"][key]).decode() for key in ("token", "read-token"))
    shown = set()

    def answer(request):
        shown.add(request.headers["Authorization"])
        return reporting(step=3, total_steps=10, metrics={"reward": 0.625})(request)

    with stand_in(answer) as address:
        team.run("whole-generation-0-0")
        team.run("whole-generation-0-1")
        team.run("whole-trainer-0-0", address=address)
        team.until("whole", phase="Running", ready_replicas=2)
        table = api_server.kubectl("get", "rlj", "whole", "-n", team.namespace, "--no-headers").stdout
        assert table.split()[:7] == ["whole", "Running", "3", "10", "0.625", "0", "Training"]
        assert operator.get(f"/metrics/{team.namespace}/whole/whole-trainer-0-0") == "rljob_step 3\n"
        assert f'rljob_jobs{{namespace="{team.namespace}",phase="Running"}}' in operator.get("/metrics")
        team.end("whole-trainer-0-0", "done", step=10)
        api_server.kubectl("wait", "--for=condition=Complete", "rljob/whole", "-n", team.namespace, "--timeout=2m")
    assert shown == {f"Bearer {read_token}"} != {f"Bearer {token}"}
    team.finish_stopping("whole-generation-0-0")
    team.finish_stopping("whole-generation-0-1")
    team.until_pods("whole", "trainer-0-0")
    status = team.until("whole", phase="Succeeded", replicas=0)
    (claim,) = team.objects(CLAIMS, "whole")
    assert (status.progress.step, status.output_uri) == (10, f"pvc://{claim}/{claim}")
    assert {condition.observed_generation for condition in status.conditions} == {1}
    told = operator.log + json.dumps([team.request("GET", JOBS, "whole"), pods])
    assert token not in told and read_token not in told


def test_the_status_is_written_only_when_it_changes(team):
    polls = []
    team.submit("quiet")
    team.until_pods("quiet", "trainer-0-0")
    with stand_in(lambda request: polls.append(request.path) or reporting(total_steps=5)(request)) as address:
        team.run("quiet-trainer-0-0", address=address)
        team.until("quiet", phase="Running")
        version, before = team.request("GET", JOBS, "quiet")["metadata"]["resourceVersion"], polls.count("/report")
        team.request("PATCH", PODS, "quiet-trainer-0-0", {"metadata": {"annotations": {"poke": "1"}}})
        wait_for(lambda: polls.count("/report") >= before + 2, "two more polls")
        assert team.request("GET", JOBS, "quiet")["metadata"]["resourceVersion"] == version


def test_workers_that_hang_or_talk_nonsense_hold_up_no_other(team, operator):
    release = threading.Event()
    with (
        stand_in(lambda _: release.wait(300) and None) as hangs,
        stand_in(lambda _: b" " * (MAX_REPLY_BYTES + 1)) as floods,
        stand_in(lambda _: b'{"step": "many"}') as babbles,
        stand_in(reporting(step=1, total_steps=2)) as works,
    ):
        for name, address in {"hangs": hangs, "floods": floods, "babbles": babbles, "works": works}.items():
            team.submit(name)
            team.until_pods(name, "trainer-0-0")
            team.run(f"{name}-trainer-0-0", address=address)
        team.until("works", phase="Running")
        for complaint in ("sent more than", "cannot be read", "hangs-trainer-0-0 did not answer: timed out"):
            wait_for(lambda: complaint in operator.log, complaint)  # noqa: B023
        release.set()
    assert {team.status(name).phase for name in ("hangs", "floods", "babbles")} == {"Starting"}


def test_a_restart_waits_for_the_old_pods_and_the_limit_holds(team, operator):
    team.submit("flaky", backoffLimit=1, **TWO_PODS)
    team.until_pods("flaky", "trainer-0-0", "trainer-0-1")
    team.run("flaky-trainer-0-0")
    team.run("flaky-trainer-0-1")
    team.set_status("flaky-trainer-0-1", kubelet.ended(time.time() - 20, container_reason="OOMKilled"))
    status = team.until("flaky", phase="Restarting", reason="OOMKilled", restarts=1, failures=1)
    assert "trainer 1" in team.until_event("flaky", "OOMKilled")["message"]
    wait_for(lambda: time.time() > status.retry_time + 1, "the delay to pass")
    team.until_pods("flaky", "trainer-0-0", "trainer-0-1")
    team.finish_stopping("flaky-trainer-0-0")
    team.until_pods("flaky", "trainer-0-1", "trainer-1-0", "trainer-1-1")
    team.end("flaky-trainer-1-0", "retry", "Crashed", "the real cause")
    status = team.until("flaky", phase="Failed", reason="BackoffLimitExceeded")
    assert "trainer 0: the real cause" in status.message
    team.until_pods("flaky", "trainer-1-0")
    assert 'cause="OOMKilled"' in operator.get("/metrics")


def test_eviction_and_suspension_cost_nothing_and_the_job_stays_the_same(team):
    team.create(config_map("code", **{"reward.py": "first"}))
    team.submit("spot", backoffLimit=0, files=["code"], image="registry.example/worker:v1")
    team.until_pods("spot", "trainer-0-0")
    team.run("spot-trainer-0-0", image_id="registry.example/worker@sha256:abc")
    team.until("spot", phase="Starting")
    team.request("PATCH", CONFIG_MAPS, "code", {"data": {"reward.py": "second"}})
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "spot-trainer-0-0"}}
    team.request("POST", PODS, "spot-trainer-0-0/eviction", eviction)
    team.until("spot", phase="Restarting", reason="Evicted")
    team.finish_stopping("spot-trainer-0-0")
    team.until_pods("spot", "trainer-1-0")
    team.change("spot", suspend=True)
    assert team.until("spot", phase="Suspended").condition("Suspended").status == "True"
    team.until_pods("spot")
    team.change("spot", suspend=False)
    pod = team.until_pods("spot", "trainer-2-0")["trainer-2-0"]["spec"]
    team.until("spot", restarts=1, failures=0, observed_generation=3)
    assert pod["containers"][0]["image"] == "registry.example/worker:v1@sha256:abc"
    (source,) = next(volume for volume in pod["volumes"] if volume["name"] == "files")["projected"]["sources"]
    assert team.request("GET", CONFIG_MAPS, source["configMap"]["name"])["data"] == {"reward.py": "first"}


def test_a_sidecar_neither_keeps_the_job_running_nor_holds_its_devices(team):
    team.submit("meshed")
    team.until_pods("meshed", "trainer-0-0")
    team.run("meshed-trainer-0-0")
    team.end("meshed-trainer-0-0", "done", sidecar=True)
    team.until("meshed", phase="Succeeded")
    wait_for(lambda: team.request("GET", PODS, "meshed-trainer-0-0")["spec"].get("activeDeadlineSeconds"), "its end")


def test_kubectl_scale_resizes_a_fleet_whose_manifest_never_set_replicas(api_server, team):
    team.submit("fleet", unresponsiveSeconds=30, **DECOUPLED)
    team.until_pods("fleet", "trainer-0-0", "generation-0-0", "generation-0-1")
    api_server.kubectl("scale", "rljob", "fleet", "--replicas=3", "-n", team.namespace)
    team.until_pods("fleet", "trainer-0-0", "generation-0-0", "generation-0-1", "generation-0-2")
    team.until("fleet", replicas=3)
    scale = team.request("GET", JOBS, "fleet/scale")
    selected = team.request("GET", PODS, query=f"labelSelector={scale['status']['selector']}")["items"]
    assert (scale["spec"]["replicas"], scale["status"]["replicas"], len(selected)) == (3, 3, 3)
    api_server.kubectl("scale", "rljob", "fleet", "--replicas=1", "-n", team.namespace)
    team.until_pods("fleet", "trainer-0-0", "generation-0-0")
    team.bind("fleet-generation-0-0")
    team.set_status("fleet-generation-0-0", kubelet.frozen(time.time() - 60, since=time.time() - 29))
    team.finish_stopping("fleet-generation-0-0")
    team.until_pods("fleet", "trainer-0-0", "generation-1-0")
    team.until_event("fleet", "Unresponsive")
    with stand_in(reporting(total_steps=9, waiting_for_servers=True)) as address:
        team.run("fleet-trainer-0-0", address=address)
        assert "0 of 1" in team.until("fleet", phase="Running", reason="WaitingForServers", restarts=0).message


def test_deadlines_fire_with_no_event_to_prompt_them(team):
    team.submit("late", activeDeadlineSeconds=2, ttlSecondsAfterFinished=1)
    team.until_event("late", "DeadlineExceeded")
    wait_for(lambda: team.request("GET", JOBS, "late") is None, "the job to be deleted")


def test_deleting_a_job_leaves_only_its_storage(team):
    team.create(config_map("notes", **{"a.txt": "a"}))
    name = team.submit("", {"generateName": "gone-"}, files=["notes"], **DECOUPLED)["metadata"]["name"]
    team.until_pods(name, "trainer-0-0", "generation-0-0", "generation-0-1")
    assert not team.objects(SERVICES, name), "pods that wait for a node need no names"
    team.run(f"{name}-trainer-0-0")
    wait_for(lambda: team.objects(SERVICES, name), "the Service")
    kinds = (PODS, SERVICES, SECRETS, CONFIG_MAPS, POLICIES)
    assert [len(team.objects(kind, name)) for kind in kinds] == [3, 1, 1, 1, 1]
    assert "finalizers" not in team.request("GET", JOBS, name)["metadata"]
    team.request("DELETE", JOBS, name)
    team.finish_stopping(f"{name}-trainer-0-0")
    wait_for(lambda: not any(team.objects(kind, name) for kind in kinds), "the garbage collector", interval=1)
    assert len(team.objects(CLAIMS, name)) == 1


def test_a_pod_with_the_jobs_name_and_labels_but_another_owner_is_not_trusted(team):
    team.submit("donor")
    pod = team.until_pods("donor", "trainer-0-0")["trainer-0-0"]
    labels = pod["metadata"]["labels"] | {"rljob.dev/job": "twin"}
    metadata = {"name": "twin-trainer-0-0", "labels": labels}
    team.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]})
    team.end("twin-trainer-0-0", "done")
    uid = team.submit("twin")["metadata"]["uid"]
    team.until("twin", phase="Pending", reason="NameTaken")
    team.request("DELETE", PODS, "twin-trainer-0-0")
    team.until("twin", phase="Pending", reason="Scheduling")
    assert team.until_pods("twin", "trainer-0-0")["trainer-0-0"]["metadata"]["ownerReferences"][0]["uid"] == uid


def test_a_chain_of_jobs_runs_in_order_and_a_failure_is_passed_on(team):
    team.submit("third", models={"actor": {"path": None, "fromJob": "second"}})
    team.submit("second", rewards=[{"type": "model", "fromJob": "first"}])
    assert "does not exist yet" in team.until("second", reason="WaitingForJob").message
    team.submit("first")
    team.until_pods("first", "trainer-0-0")
    assert not team.objects(PODS, "second")
    team.end("first-trainer-0-0", "done")
    pod = team.until_pods("second", "trainer-0-0")["trainer-0-0"]["spec"]
    (claim,) = team.objects(CLAIMS, "first")
    container = pod["containers"][0]
    assert json.loads(container["env"][-1]["value"])["jobOutputs"] == {"first": f"/claims/{claim}/{claim}"}
    assert {"name": "input-1", "mountPath": f"/claims/{claim}", "readOnly": True} in container["volumeMounts"]
    team.end("second-trainer-0-0", "failed", "BadData", "rows.jsonl line 3 has no prompt.")
    team.until("second", phase="Failed", reason="BadData", restarts=0)
    assert "line 3" in team.until("third", phase="Failed", reason="DependencyFailed").message
