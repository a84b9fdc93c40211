"""What a job owns is put back, by the real operator with the chart's rights."""

import pytest

from rljob_operator.kube.kinds import CONFIG_MAPS, EVENTS, JOBS, PODS, SECRETS, SERVICES
from tests.operator.controller.test_jobs import POLICIES, config_map
from tests.operator.team import DECOUPLED, TWO_PODS, Team
from tests.support.cluster.waiting import wait_for

pytestmark = pytest.mark.usefixtures("operator")
SERVERS = ("generation-0-0", "generation-0-1")


def start(team, name, *pods, **spec):
    team.start(name, *pods, **spec)
    wait_for(lambda: team.objects(SERVICES, name), "the Services")


def owned(team, job):
    """The content of each object."""
    return {
        (kind, name): (body.get("spec"), body.get("data"), body["metadata"]["ownerReferences"])
        for kind in (SERVICES, POLICIES, SECRETS, CONFIG_MAPS)
        for name, body in team.objects(kind, job).items()
    }


def repairs(team, job):
    query = f"fieldSelector=involvedObject.name={job},reason=Restored"
    return [event["message"] for event in team.request("GET", EVENTS, query=query)["items"]]


def test_deleted_and_changed_objects_come_back_as_they_were_with_no_event_to_prompt_it(api_server, operator, team):
    team.create(config_map("recipe", **{"reward.py": "first"}))
    pods = ("trainer-0-0", "trainer-0-1", "generation-0-0")
    for job in ("deleted", "changed", "untouched"):
        start(team, job, *pods, files=["recipe"], **TWO_PODS | {"allocation": "hf.d1+d2"})
    wait_for(lambda: all(len(owned(team, job)) == 5 for job in ("deleted", "changed")), "both Services")
    deleted, changed = owned(team, "deleted"), owned(team, "changed")
    system, account = Team(api_server, operator.release.namespace), operator.release.account
    key = system.request("GET", SECRETS, account)["data"]

    system.request("DELETE", SECRETS, account)
    for kind, name in deleted:
        team.request("DELETE", kind, name)
    edits = {SERVICES: {"selector": {"app": "other"}}, POLICIES: {"ingress": [{}]}}
    for kind, name in changed:
        if kind in edits:
            team.request("PATCH", kind, name, {"spec": edits[kind]})

    wait_for(lambda: (len(repairs(team, "deleted")), len(repairs(team, "changed"))) == (5, 3), "the repairs", 60)
    assert (owned(team, "deleted"), owned(team, "changed")) == (deleted, changed)
    assert wait_for(lambda: system.request("GET", SECRETS, account), "the operator's key")["data"] == key
    assert not repairs(team, "untouched")
    assert not any("deletionTimestamp" in pod["metadata"] for pod in team.until_pods("deleted", *pods).values())


def test_a_servers_replacement_finds_its_secret_and_service_with_the_token_that_the_trainer_has(team):
    start(team, "replaced", "trainer-0-0", *SERVERS, **DECOUPLED)
    before = owned(team, "replaced")
    for kind, name in before:
        team.request("DELETE", kind, name)
    team.end("replaced-generation-0-0", "preempted")
    team.until_pods("replaced", "trainer-0-0", "generation-1-0", "generation-0-1")
    assert owned(team, "replaced") == before


def test_pods_whose_token_cannot_be_made_again_are_replaced_at_no_cost(team):
    start(team, "older", "trainer-0-0", *SERVERS, backoffLimit=0, **DECOUPLED)
    team.request("PATCH", JOBS, "older/status", {"status": {"pinned": {"keyId": None}}})  # as 0.1.0 left it
    team.request("DELETE", SECRETS, *team.objects(SECRETS, "older"))
    team.change("older", generation={"replicas": 3})
    for pod in ("trainer-0-0", *SERVERS):
        team.finish_stopping(f"older-{pod}")
    team.until_pods("older", "trainer-1-0", "generation-1-0", "generation-1-1", "generation-0-2")
    assert (team.status("older").failures, len(team.objects(SECRETS, "older"))) == (0, 1)


def test_a_lost_copy_of_the_files_is_never_replaced_by_other_content(team):
    team.create(config_map("edited", **{"reward.py": "first"}))
    team.submit("uncopied", files=["edited"])
    team.until_pods("uncopied", "trainer-0-0")
    team.request("PATCH", CONFIG_MAPS, "edited", {"data": {"reward.py": "second"}})
    (copy,) = team.objects(CONFIG_MAPS, "uncopied")
    team.request("DELETE", CONFIG_MAPS, copy)
    team.end("uncopied-trainer-0-0", "preempted")
    assert "edited has changed" in team.until("uncopied", phase="Pending", reason="FilesLost").message
    assert not team.objects(CONFIG_MAPS, "uncopied") and not team.objects(PODS, "uncopied")
    team.request("PATCH", CONFIG_MAPS, "edited", {"data": {"reward.py": "first"}})
    team.until_pods("uncopied", "trainer-1-0")
    assert team.request("GET", CONFIG_MAPS, copy)["data"] == {"reward.py": "first"}
