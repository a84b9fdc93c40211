"""Edits of a job's training settings, with a real API server and the real operator."""

import base64
import json

import pytest

from rljob_operator.kube.kinds import SECRETS
from tests.support.cluster.waiting import wait_for

pytestmark = pytest.mark.usefixtures("operator")


def spec_given_to(team, pod):
    (name,) = (volume["secret"]["secretName"] for volume in pod["spec"]["volumes"] if "secret" in volume)
    return json.loads(base64.b64decode(team.request("GET", SECRETS, name)["data"]["spec.json"]))


def test_the_next_trainer_gets_the_last_valid_edit_and_an_invalid_one_disturbs_nothing(team):
    team.start("steered", "trainer-0-0", steps=10)
    team.change("steered", steps=20)
    team.until_event("steered", "Edited")
    team.change("steered", algorithm={"klCoefficient": 0.5})
    team.finish_stopping("steered-trainer-0-0")
    given = spec_given_to(team, team.until_pods("steered", "trainer-1-0")["trainer-1-0"])
    assert (given["steps"], given["algorithm"]["klCoefficient"]) == (20, 0.5)

    team.run("steered-trainer-1-0")
    team.until("steered", phase="Starting")
    team.change("steered", steps=30, algorithm={"beta": 0.5})
    assert "spec.algorithm.beta" in wait_for(lambda: team.status("steered").condition("EditRefused"), "it").message
    assert team.status("steered").attempt == 1
    # The job is still looked after.
    team.end("steered-trainer-1-0", "preempted")
    assert spec_given_to(team, team.until_pods("steered", "trainer-2-0")["trainer-2-0"]) == given


@pytest.mark.slow
def test_a_finished_job_is_extended_and_a_later_one_waits_for_that(team):
    team.start("longer", "trainer-0-0", steps=10)
    team.end("longer-trainer-0-0", "done", step=10)
    team.until("longer", phase="Succeeded")
    team.change("longer", steps=15)
    team.submit("later", models={"actor": {"path": None, "fromJob": "longer"}})
    assert spec_given_to(team, team.until_pods("longer", "trainer-1-0")["trainer-1-0"])["steps"] == 15
    team.until("later", reason="WaitingForJob")
    team.change("later", steps=4)
    team.run("longer-trainer-1-0")
    team.end("longer-trainer-1-0", "done", step=15)
    assert team.until("longer", phase="Succeeded").restarts == 0
    assert spec_given_to(team, team.until_pods("later", "trainer-0-0")["trainer-0-0"])["steps"] == 4
