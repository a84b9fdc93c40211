"""Every page and every cluster command, at sizes at which the API server compresses its replies."""

import json

import pytest
import yaml
from playwright.sync_api import expect

from rljob import Client, UserError
from rljob_operator.jobs.history import history_name
from rljob_operator.kube.kinds import CONFIG_MAPS, EVENTS, JOBS, PODS
from tests.cli.cluster.test_commands import command
from tests.operator.dashboard.browser.pages import chart, expect_drawn, job_row, open_tab, sign_in
from tests.operator.dashboard.crowd import LOG_LINES, Size, crowded
from tests.operator.dashboard.servers import on_this_machine
from tests.operator.team import manifest

COMPRESSED_FROM = 128 << 10


@pytest.fixture(
    scope="module",
    params=[Size(jobs=70, pods=30, steps=1000), pytest.param(Size(1000, 200, 10_000), marks=pytest.mark.slow)],
    ids=lambda size: f"{size.jobs}-jobs",
)
def size(request):
    return request.param


@pytest.fixture(scope="module")
def crowd(api_server, operator, size, tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    (output / "model").mkdir()
    (output / "model" / "config.json").write_text("{}")
    with crowded(api_server, size, output) as team:
        history = team.request("GET", CONFIG_MAPS, history_name(team.request("GET", JOBS, "big")))
        for reply in (history, *(team.request("GET", kind) for kind in (JOBS, PODS, EVENTS))):
            assert len(json.dumps(reply, separators=(",", ":"))) > COMPRESSED_FROM
        yield team


def test_every_page(page, api_server, dashboard, crowd, size):
    sign_in(page, dashboard, api_server.token, f"?namespace={crowd.namespace}")
    expect(page.get_by_text(f"50 of {size.jobs:,}")).to_be_visible()
    expect(page.locator(".stat", has_text="Devices in use").locator("b")).to_have_text(str(size.pods))
    expect(job_row(page, "big").locator("polyline")).to_be_attached()
    page.get_by_label("Compare big").check()
    page.get_by_label("Search").fill(last := f"done-{size.jobs - 2:04}")
    page.get_by_label(f"Compare {last}").check()
    page.get_by_role("link", name="Compare 2").click()
    steps = f"{size.steps:,}"
    highest = "10K" if size.steps == 10_000 else steps
    expect(page.locator("tbody td.figure")).to_have_text(
        [steps, highest, "1", highest, "Remove", "2", "0.5", "0.25", "0.5", "Remove"]
    )

    page.get_by_role("link", name="big").click()
    expect_drawn(chart(page, "Reward"))
    open_tab(page, "Samples")
    expect(page.locator(".completion")).to_have_count(16)
    open_tab(page, "Events")
    expect(page.locator(".events tbody tr")).to_have_count(120)
    expect(page.locator(".events tbody tr").first).to_contain_text("event 119")
    open_tab(page, "Allocation")
    expect(page.locator(".pod .badge", has_text="Running")).to_have_count(size.pods)
    page.get_by_role("link", name=f"generation {size.pods - 2}").click()
    expect(page.get_by_label("Pod").locator("option")).to_have_count(size.pods)
    expect(page.get_by_role("region", name="Log")).to_contain_text(
        f"line {LOG_LINES - 1} of big-generation-0-{size.pods - 2}"
    )
    open_tab(page, "Manifest")
    expect(page.get_by_role("region", name="Manifest")).to_contain_text(f"hf.d{size.pods - 1}+d1")


def test_every_command(api_server, crowd, size, tmp_path):
    where = ("-n", crowd.namespace, "--kubeconfig", api_server.kubeconfig)

    def rljob(*arguments):
        return command(*arguments, *where)

    rows = [line.split() for line in rljob("list").splitlines()[1:]]
    assert len(rows) == size.jobs
    assert ["big", "Running", f"{size.steps}/{2 * size.steps}"] in [row[:3] for row in rows]
    assert len(json.loads(rljob("list", "-o", "json"))["items"]) == size.jobs
    assert rljob("list", "-A", "-o", "wide").count(crowd.namespace) == size.jobs
    assert "Succeeded" in rljob("watch", "done-0000")
    with pytest.raises(UserError, match="still Running"):
        rljob("watch", "big", "--timeout=0")
    lines = rljob("logs", "big", "--role=generation", f"--index={size.pods - 2}").splitlines()
    assert lines == [f"line {number} of big-generation-0-{size.pods - 2}" for number in range(LOG_LINES)]
    assert rljob("logs", "big", "--tail=1", "--follow") == f"line {LOG_LINES - 1} of big-trainer-0-0\n"
    rljob("download", "done-0000", tmp_path / "model")
    assert (tmp_path / "model" / "config.json").read_text() == "{}"
    job = Client(crowd.namespace, kubeconfig=str(api_server.kubeconfig)).get("big")
    assert job.curves()["reward"][-1][0] == size.steps
    with on_this_machine(*where) as dashboard:
        assert len(dashboard.get("/api/jobs")["jobs"]) == size.jobs
    for word, suspended in (("suspend", True), ("resume", False)):
        rljob(word, "big")
        assert crowd.request("GET", JOBS, "big")["spec"]["suspend"] is suspended

    # The reply to an apply holds the object, here with its large file.
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "p" * 2 * COMPRESSED_FROM, "answer": "1"}) + "\n")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(manifest("one-more")))
    assert rljob("submit", tmp_path / "job.yaml") == f"{crowd.namespace}/one-more submitted\n"
    crowd.request("DELETE", JOBS, "one-more")
