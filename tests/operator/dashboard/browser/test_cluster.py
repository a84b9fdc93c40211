"""Chromium, the dashboard as the chart runs it, a real API server, the real operator and a job that really trains."""

import signal
import time

import pytest
from playwright.sync_api import expect

from rljob import Client
from rljob_operator.kube.kinds import JOBS, PODS
from tests.operator import kubelet
from tests.operator.dashboard.browser.pages import chart, expect_drawn, expect_no_markup_ran, job_row, open_tab, sign_in
from tests.operator.team import DECOUPLED
from tests.operator.training import MARKUP
from tests.support.jobs import read_rows


@pytest.fixture(scope="module")
def stuck(operator, team, other_team):
    """A job that cannot be scheduled, and in another namespace one that has failed."""
    team.submit("stuck", **DECOUPLED)
    other_team.submit("secret-plan")
    team.until_pods("stuck", "trainer-0-0", "generation-0-0", "generation-0-1")
    team.set_status("stuck-trainer-0-0", kubelet.unschedulable(time.time(), "0/3 nodes have a free GPU."))
    other_team.until_pods("secret-plan", "trainer-0-0")
    other_team.run("secret-plan-trainer-0-0")
    other_team.end("secret-plan-trainer-0-0", "failed", "InvalidData", f"rows.jsonl, line 3: {MARKUP[0]}")
    team.until("stuck", reason="Unschedulable")
    other_team.until("secret-plan", phase="Failed")


def test_a_running_job_from_its_first_step_until_its_pods_and_the_operator_are_gone(
    page, api_server, dashboard, operator, team, pods, project, accounts
):
    settings = ["steps=1000000", "checkpoint.everySteps=5"]
    job = Client(team.namespace, kubeconfig=str(api_server.kubeconfig)).submit(project / "job.yaml", "live", settings)
    route = f"/api/jobs/{team.namespace}/live"

    def history():
        return dashboard.get(route, accounts["viewer"])["history"]

    sign_in(page, dashboard, accounts["editor"], f"jobs/{team.namespace}/live")
    expect(page.get_by_text("No curves yet")).to_be_visible()
    pods.until(lambda: any(mark["kind"] == "checkpoint" for mark in history()["marks"]), "a checkpoint")
    expect(page.locator(".title")).to_contain_text("Running")
    expect_drawn(chart(page, "Reward"))
    expect(chart(page, "Reward").locator(".legend")).to_contain_text("markup")
    expect(page.get_by_role("region", name="Where a step's time goes")).to_contain_text("Generation servers")
    points = chart(page, "Reward").locator(".plot").get_attribute("aria-label")
    expect(chart(page, "Reward").locator(".plot")).not_to_have_attribute("aria-label", points)

    open_tab(page, "Samples")
    expect(page.locator(".completion", has_text='<img src=x onerror="window.ran=').first).to_be_visible()
    expect(page.locator(".prompt").first).to_contain_text("<i>prompt")
    expect_no_markup_ran(page)
    open_tab(page, "Allocation")
    expect(page.locator(".pod")).to_contain_text("rank 0")
    expect(page.locator(".pod")).to_contain_text("Running")

    pods.running["live-trainer-0-0"].process.send_signal(signal.SIGKILL)
    pods.until(lambda: any(mark["text"] == "Restarted after Killed" for mark in history()["marks"]), "the restart")
    open_tab(page, "Events")
    expect(page.locator(".events")).to_contain_text("Killed")
    open_tab(page, "Curves")
    expect(page.locator(".toolbar .legend")).to_contain_text("restart")

    page.get_by_role("button", name="Suspend").click()
    pods.until(lambda: team.status("live").reason == "Suspended", "the job to stop")
    for name in team.objects(PODS, "live"):
        team.request("DELETE", PODS, name, {"gracePeriodSeconds": 0})
    operator.kill(signal.SIGTERM)
    page.reload()
    expect_drawn(chart(page, "Reward"))
    open_tab(page, "Samples")
    expect(page.locator(".completion").first).to_be_visible()

    operator.start()
    stopped_at = job.refresh().progress.step
    page.get_by_role("button", name="Resume").click()
    pods.until(lambda: dashboard.get(f"{route}/samples", accounts["viewer"])["step"] > stopped_at + 2, "more steps")
    job.suspend()
    pods.until(lambda: team.status("live").reason == "Suspended", "the job to stop again")
    curves = history()["curves"]
    (metrics,) = pods.storage.glob("live-*/metrics.jsonl")
    logged = [line["reward"] for line in read_rows(metrics)]
    # Through a crash, a suspension and a new operator, no step is missing, doubled or left from an abandoned attempt.
    expected = [logged[after:step] for after, step in zip([0, *curves["steps"]], curves["steps"], strict=False)]
    kept = sum(step <= stopped_at + 2 for step in curves["steps"])
    means = [sum(rewards) / len(rewards) for rewards in expected[:kept]]
    assert curves["series"]["reward"]["mean"][:kept] == pytest.approx(means, rel=1e-3)
    assert curves["series"]["reward"]["count"][:kept] == [curves["width"]] * kept

    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(job_row(page, "live").locator("polyline")).to_be_attached()


def test_causes_filters_and_scaling(page, api_server, dashboard, team, other_team, stuck):
    sign_in(page, dashboard, api_server.token)
    expect(job_row(page, "stuck")).to_contain_text("Unschedulable")
    expect(job_row(page, "stuck")).to_contain_text("0/3 nodes have a free GPU.")
    expect(job_row(page, "secret-plan")).to_contain_text(f"line 3: {MARKUP[0]}")
    expect_no_markup_ran(page)

    page.get_by_label("Namespace", exact=True).select_option(other_team.namespace)
    expect(page.locator("table.jobs tbody")).to_have_count(1)
    page.get_by_label("Namespace", exact=True).select_option(team.namespace)
    page.get_by_role("button", name="Pending").click()
    page.get_by_label("Search").fill("stuck")
    expect(page.locator("table.jobs tbody")).to_have_count(1)

    page.get_by_role("link", name="stuck").click()
    page.get_by_label("Servers").fill("3")
    page.keyboard.press("Enter")
    team.until_pods("stuck", "trainer-0-0", *(f"generation-0-{number}" for number in range(3)))
    open_tab(page, "Allocation")
    expect(page.locator(".pod")).to_have_count(4)
    open_tab(page, "Manifest")
    expect(page.get_by_role("region", name="Manifest")).to_contain_text("replicas: 3")


def test_a_viewer_of_one_namespace_sees_only_that_and_changes_nothing(
    page, dashboard, team, other_team, accounts, stuck
):
    sign_in(page, dashboard, "expired")
    expect(page.get_by_role("alert")).to_contain_text("does not accept")
    sign_in(page, dashboard, accounts["viewer"])
    expect(job_row(page, "stuck")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("secret-plan")
    page.get_by_label("Another namespace").fill(other_team.namespace)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text(f"You may not list the RLJobs in {other_team.namespace}")

    with page.expect_response("**/rights"):
        page.get_by_role("link", name="stuck").click()
    expect(page.locator(".actions")).to_have_text("Compare")
    page.goto(f"{dashboard.url}#/jobs/{other_team.namespace}/secret-plan")
    expect(page.get_by_text("You may not see this")).to_be_visible()

    own, foreign = f"/api/jobs/{team.namespace}/stuck", f"/api/jobs/{other_team.namespace}/secret-plan"
    for part in ("", "/samples", "/workers", "/events", "/manifest", "/logs/secret-plan-trainer-0-0"):
        assert dashboard.request(foreign + part, token=accounts["viewer"]).status == 403
        assert dashboard.request(own + part, token=accounts["nobody"]).status == 403
        assert dashboard.request(own + part).status == 401
    assert dashboard.request(f"{own}/suspend", {"suspend": True}, accounts["viewer"]).status == 403
    assert dashboard.request(f"{own}/scale", {"replicas": 0}, accounts["viewer"]).status == 403
    assert not team.request("GET", JOBS, "stuck")["spec"].get("suspend")
    assert dashboard.get("/api/jobs", accounts["nobody"]) == {"jobs": [], "namespaces": []}
