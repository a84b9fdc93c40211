"""`rljob dashboard FOLDER` in Chromium."""

import json
import math
import shutil

import pytest
from playwright.sync_api import expect

from tests.operator.dashboard.browser.pages import chart, expect_drawn, expect_no_markup_ran, job_row, open_tab
from tests.operator.dashboard.servers import on_this_machine, write_folder
from tests.operator.training import MARKUP
from tests.support.jobs import run_job


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "outputs"


@pytest.fixture(scope="module")
def served(outputs):
    outputs.mkdir()
    with on_this_machine(outputs) as dashboard:
        yield dashboard


def test_a_local_run_appears_and_can_be_read_from_the_keyboard(page, served, outputs, project):
    page.goto(served.url)
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    spec = json.loads((project / "job.yaml").read_text())["spec"]
    shutil.copytree(project, outputs.parent, dirs_exist_ok=True)
    result = run_job(spec | {"checkpoint": {"everySteps": 2}}, outputs.parent, "outputs/first")
    with (result.folder / "logs" / "trainer-0.log").open("a") as log:
        print(MARKUP[0], file=log)
    expect(job_row(page, "first")).to_contain_text("Succeeded")

    page.keyboard.press("/")
    page.keyboard.type("first")
    tab_to(page, page.get_by_role("link", name="first"))
    page.keyboard.press("Enter")
    reward = chart(page, "Reward")
    expect_drawn(reward)
    tab_to(page, reward.locator(".plot"))
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(reward).to_contain_text("step 2")
    assert float(reward.locator(".legend b").first.inner_text()) == pytest.approx(result.metrics[1]["reward"], rel=1e-2)
    page.keyboard.press("+")
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()

    open_tab(page, "Samples")
    expect(page.get_by_role("heading", name="Step 6")).to_be_visible()
    page.get_by_role("slider", name="Step").press("Home")
    expect(page.get_by_role("heading", name="Step 1")).to_be_visible()
    expect(page.locator(".group")).to_have_count(4)
    expect(page.locator(".completion")).to_have_count(16)
    open_tab(page, "Logs")
    expect(page.get_by_role("region", name="Log")).to_contain_text(MARKUP[0])
    expect_no_markup_ran(page)


def test_comparing_jobs_with_odd_names_in_the_dark(page, served, outputs):
    names = ["<img src=x onerror=window.ran=1>", "lr=1e-3 & 50% #2?"]
    for slope, name in enumerate(names, 1):
        write_folder(outputs / name, [{"step": step, "reward": slope * step / 100} for step in range(1, 20 * slope)])
    page.goto(served.url)
    for name in names:
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("link", name="Compare 2").click()
    expect(chart(page, "reward").locator(".legend li")).to_have_text([f"{names[0]} 0.19", f"{names[1]} 0.78"])
    expect_no_markup_ran(page)
    page.get_by_role("button", name="Use the dark theme").click()
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    expect(chart(page, "reward").locator(".legend li")).to_have_count(2)
    expect_drawn(chart(page, "reward"), "--line-0")
    expect_drawn(chart(page, "reward"), "--line-1")


def test_a_thousand_jobs_and_a_hundred_thousand_steps_keep_the_page_small(page, served, outputs):
    for number in range(1000):
        write_folder(outputs / "sweep" / f"run-{number:03}", [{"step": step, "reward": step} for step in (1, 2)])
    lines = ({"step": n, "reward": math.log(n), "loss": 1000 if n == 54_321 else 1 / n} for n in range(1, 100_001))
    write_folder(outputs / "sweep" / "long", lines)
    page.goto(f"{served.url}#/?namespace=sweep")
    expect(page.get_by_text("50 of 1,001")).to_be_visible()
    assert page.locator("main *").count() < 2000
    page.get_by_label("Search").fill("run-999")
    expect(page.locator("table.jobs tbody")).to_have_count(1)

    with page.expect_response("**/api/jobs/sweep/long") as reply:
        page.goto(f"{served.url}#/jobs/sweep/long")
    curves = reply.value.json()["history"]["curves"]
    assert len(curves["steps"]) <= 2048
    assert (curves["steps"][-1], max(curves["series"]["loss"]["high"])) == (100_000, 1000)
    expect_drawn(chart(page, "Reward"))
    expect(page.get_by_text("A point is the mean of 64 steps")).to_be_visible()


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError("the Tab key does not reach it")
