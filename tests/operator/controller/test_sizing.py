"""What a trainer's last words change about the next attempt's pods."""

import time

import pytest

from rljob_api.auto.choice import Choice
from rljob_api.protocol import ASSIGNMENT_VARIABLE, Assignment, Outcome
from rljob_operator.kube.kinds import SERVICES
from tests.operator import kubelet
from tests.support.cluster.waiting import wait_for

pytestmark = pytest.mark.usefixtures("operator")
AUTO = {"allocation": "auto", "devices": 6, "trainer": {"devicesPerPod": 2}}
CHOICE = Choice(allocation="hf.d1m2+d4", activation_checkpointing=True, max_tokens_per_micro_batch=2048)


def end(team, pod, ending, **last_words):
    status = kubelet.ended(time.time(), ending)
    outcome = Outcome(ending=ending, time=time.time(), **last_words)
    status["containerStatuses"][0]["state"]["terminated"]["message"] = outcome.model_dump_json()
    team.set_status(pod, status)


def assignment_of(pod):
    (variable,) = (each for each in pod["spec"]["containers"][0]["env"] if each["name"] == ASSIGNMENT_VARIABLE)
    return Assignment.model_validate_json(variable["value"])


def test_one_pod_chooses_and_the_next_attempt_runs_its_choice(team):
    team.start("auto", "trainer-0-0", storage={"uri": "s3://bucket/runs"}, **AUTO)
    end(team, "auto-trainer-0-0", "done", choice=CHOICE)
    pods = team.until_pods("auto", "trainer-1-0", "trainer-1-1", "generation-0-0")
    for name, pod in pods.items():
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
        assert assignment_of(pod).choice == CHOICE
        team.run(f"auto-{name}")
    status = team.until("auto", phase="Starting")
    assert (status.choice.allocation, status.restarts) == (CHOICE.allocation, 0) and status.pinned.generation_image
    assert "Chose hf.d1m2+d4" in team.until_event("auto", "AllocationChosen")["message"]
    wait_for(lambda: len(team.objects(SERVICES, "auto")) == 2, "the Services of the trainers and the servers")


def test_the_chosen_pods_need_shared_storage_like_any_others(team):
    team.start("chosen-unshared", "trainer-0-0", **AUTO)
    end(team, "chosen-unshared-trainer-0-0", "done", choice=CHOICE)
    team.until("chosen-unshared", phase="Failed", reason="SharedStorageNeeded")


def test_a_restart_with_a_smaller_micro_batch_is_no_failure_but_one_with_the_same_is(team):
    team.start("tight", "trainer-0-0", backoffLimit=0)
    end(team, "tight-trainer-0-0", "retry", reason="OutOfMemory", micro_batch_tokens=512)
    assert assignment_of(team.until_pods("tight", "trainer-1-0")["trainer-1-0"]).micro_batch_tokens == 512
    team.run("tight-trainer-1-0")
    end(team, "tight-trainer-1-0", "retry", reason="OutOfMemory", micro_batch_tokens=512)
    team.until("tight", phase="Failed", reason="BackoffLimitExceeded", restarts=1)
