"""A job's page says what kubectl says, in Chromium, on a real API server and with the real operator."""

import re
import time

import pytest
from playwright.sync_api import expect

from rljob_operator.kube.kinds import JOBS
from tests.operator import kubelet
from tests.operator.controller.test_jobs import reporting
from tests.operator.dashboard.browser.pages import job_row, sign_in
from tests.operator.team import DECOUPLED, TWO_PODS, Team, stand_in

PODS = ("trainer-0-0", "generation-0-0", "generation-0-1")


@pytest.fixture
def visit(page, dashboard, team, accounts):
    """Opens a job's page as an editor, or loads it again so as not to wait for its next poll."""

    def visit(name):
        if page.url == "about:blank":
            sign_in(page, dashboard, accounts["editor"], f"jobs/{team.namespace}/{name}")
        else:
            page.reload()

    return visit


def expect_standing(page, state, devices):
    expect(page.locator(".title .badge")).to_have_text(state)
    expect(page.locator(".stat", has_text="Devices in use").locator("b")).to_have_text(str(devices))


def test_devices_are_in_use_until_their_pods_have_stopped(page, dashboard, team, accounts, visit):
    team.start("stopping", *PODS, **DECOUPLED)
    team.change("stopping", suspend=True)
    team.until("stopping", reason="Suspending")
    visit("stopping")
    expect_standing(page, "Suspending", 3)
    for pod in PODS[1:]:
        team.finish_stopping(f"stopping-{pod}")
    visit("stopping")
    expect_standing(page, "Suspending", 1)
    (listed,) = (job for job in dashboard.get("/api/jobs", accounts["viewer"])["jobs"] if job["name"] == "stopping")
    assert (listed["state"], listed["devices"]) == ("Suspending", {"total": 3, "inUse": 1, "waitedFor": 0})
    team.finish_stopping("stopping-trainer-0-0")
    team.until("stopping", reason="Suspended")
    visit("stopping")
    expect_standing(page, "Suspended", 0)


def test_a_job_that_is_being_deleted(page, team, visit):
    team.start("leaving", "trainer-0-0")
    team.request("DELETE", JOBS, "leaving", {"propagationPolicy": "Foreground"})
    with page.expect_response("**/rights"):
        visit("leaving")
    expect_standing(page, "Deleting", 1)
    expect(page.locator(".actions")).to_have_text("Compare")
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(job_row(page, "leaving").locator(".badge")).to_have_text("Deleting")
    team.request("PATCH", JOBS, "leaving", {"metadata": {"finalizers": None}})


def test_with_no_operator_the_page_says_so_and_ages_go_on(page, api_server, dashboard, namespace):
    unserved = Team(api_server, namespace)
    unserved.submit("unseen")
    page.clock.install()
    sign_in(page, dashboard, api_server.token, f"jobs/{namespace}/unseen")
    expect(page.locator(".notices")).to_contain_text("The operator has not seen this job yet")
    page.clock.fast_forward("02:00:30")
    expect(page.locator(".title")).to_contain_text("created 2h ago")

    running = {"phase": "Running", "reason": "Training", "observedGeneration": 1}
    unserved.request("PATCH", JOBS, "unseen/status", {"status": running})
    page.get_by_role("button", name="Suspend").click()
    expect(page.locator(".notices")).to_contain_text("The operator has not seen the last change yet")
    page.get_by_role("link", name=namespace).click()
    expect(job_row(page, "unseen")).to_contain_text("WaitingForOperator")
    page.clock.fast_forward("03:00:00")
    expect(job_row(page, "unseen").locator("tr").first.locator("td").last).to_have_text("5h")


def test_a_server_with_no_node_is_told_of_and_the_servers_field_follows_the_job(page, team, visit):
    team.submit("short-handed", **DECOUPLED)
    team.until_pods("short-handed", *PODS)
    team.run("short-handed-generation-0-0")
    team.set_status("short-handed-generation-0-1", kubelet.unschedulable(time.time(), "0/3 nodes have a free GPU."))
    with stand_in(reporting(step=1, total_steps=9)) as address:
        team.run("short-handed-trainer-0-0", address=address)
        team.until("short-handed", phase="Running", reason="Training")
    visit("short-handed")
    expect_standing(page, "Running", 2)
    expect(page.locator(".notices")).to_contain_text("1 of 2 generation servers are ready. 0/3 nodes have a free GPU.")

    page.get_by_label("Servers").fill("1")
    page.keyboard.press("Enter")
    team.until("short-handed", replicas=1)
    team.change("short-handed", generation={"replicas": 4})
    expect(page.get_by_label("Servers")).to_have_value("4")
    expect(page.get_by_role("button", name="Scale")).to_be_disabled()


def test_a_second_click_or_key_press_does_not_undo_resume(page, team, visit):
    team.submit("twice", suspend=True)
    team.until("twice", reason="Suspended")
    visit("twice")
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("button", name="Suspend")).to_be_visible()
    box = page.get_by_role("button", name="Suspend").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.get_by_role("button", name="Suspend")).to_be_enabled()
    assert sent == [{"suspend": False}]
    page.clock.install()
    page.clock.pause_at(time.time() + 60)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.keyboard.press("Enter")
    page.clock.resume()
    expect(page.get_by_role("button", name="Resume")).to_be_enabled()
    assert sent == [{"suspend": False}, {"suspend": True}]


@pytest.mark.parametrize(
    ("name", "spec", "pods", "failing"),
    [
        ("second-fails", TWO_PODS, ("trainer-0-0", "trainer-0-1"), "trainer-0-1"),
        ("server-fails", {"allocation": "hf.d1+d1"}, PODS[:2], "generation-0-0"),
    ],
)
def test_see_the_log_opens_the_pod_that_failed(page, team, visit, name, spec, pods, failing):
    team.start(name, *pods, **spec)
    team.set_status(f"{name}-{failing}", kubelet.ended(time.time() - 20, "failed", "InvalidModel", "it is broken."))
    team.until(name, phase="Failed")
    visit(name)
    page.get_by_role("link", name="See the log").click()
    expect(page.get_by_label("Pod")).to_have_value(f"{name}-{failing}")
    page.goto(re.sub("worker=.*", "worker=an-earlier-pod", page.url))
    expect(page.locator("main")).to_contain_text("The job has no pod named an-earlier-pod")


def test_a_link_to_a_second_namespace(page, api_server, dashboard, operator, team, other_team, namespace):
    account = {"kind": "ServiceAccount", "name": "two-teams", "namespace": team.namespace}
    team.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "two-teams"}})
    role = {"kind": "ClusterRole", "name": f"{operator.release.name}-viewer"}
    binding = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": "two-teams"}}
    second = Team(api_server, namespace)
    for each in (team, second):
        each.create(binding | {"roleRef": role, "subjects": [account]})
    second.submit("next-door")
    sign_in(page, dashboard, api_server.token_for(team.namespace, "two-teams"), f"?namespace={namespace}")
    expect(job_row(page, "next-door")).to_be_visible()
    page.goto(f"{dashboard.url}#/?namespace={other_team.namespace}")
    expect(page.get_by_role("alert")).to_contain_text(f"You may not list the RLJobs in {other_team.namespace}")
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Search").fill("next-door")
    expect(job_row(page, "next-door")).to_be_visible()
