"""Finding a run, a sample and a cause in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from rljob import Client
from tests.operator.dashboard.browser.pages import (
    chart,
    expect_drawn,
    expect_no_markup_ran,
    job_row,
    open_tab,
    sign_in,
)
from tests.operator.dashboard.servers import on_this_machine, write_folder
from tests.operator.training import MARKUP
from tests.support.jobs import manifest_of, read_rows, write_manifest
from tests.support.manifests import rljob
from tests.support.runs.specs import GRPO

pytestmark = pytest.mark.slow

CAUSE = f"{'the data is odd, ' * 30}and line 77 has no `answer` {MARKUP[0]}"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    outputs = tmp_path_factory.mktemp("runs") / "outputs"
    outputs.mkdir()
    return outputs


@pytest.fixture(scope="module")
def served(outputs):
    with on_this_machine(outputs) as dashboard:
        yield dashboard


def expect_whole(page, locator):
    """All of it is on the screen from side to side, and none of it is cut off."""
    expect(locator).to_be_visible()
    box = locator.bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= page.viewport_size["width"]
    assert locator.evaluate("it => it.scrollHeight <= it.clientHeight + 1 && it.scrollWidth <= it.clientWidth + 1")


def test_a_sweep_of_four_with_one_failure_gives_its_table_and_its_comparison(page, folder):
    (folder / "picky.py").write_text(
        "import json, os\n"
        "def before_step(step):\n"
        "    spec = json.load(open(json.loads(os.environ['RLJOB_ASSIGNMENT'])['specFile']))\n"
        "    if (step, spec['seed'], spec['models']['actor']['optimizer']['learningRate']) == (3, 2, 0.03):\n"
        "        raise ValueError('this run breaks')\n"
    )
    job = {"metadata": {"name": "a-long-name-that-all-runs-start-with"}}
    path = write_manifest(folder, manifest_of(GRPO | {"hooks": {"beforeStep": "picky:before_step"}}) | job)
    swept = "--set=models.actor.optimizer.learningRate=0.001,0.03", "--set=seed=1,2"
    result = rljob("sweep", path, *swept, cwd=folder)
    print(result.stdout)
    assert (result.returncode, result.stderr) == (1, "error: 1 of the 4 runs failed.\n")
    table = result.stdout[result.stdout.index("NAME") :]
    header, *rows = (line.split() for line in table.splitlines()[:5])
    assert header[:6] == ["NAME", "learningRate", "seed", "PHASE", "STEP", "reward"]
    assert [row[3:5] for row in rows] == [["Succeeded", "6/6"]] * 3 + [["Failed", "2/6"]]
    assert rows[3][1:3] == ["0.03", "2"] and "this run breaks" in table
    root, link = re.search(r"`rljob dashboard (\S+)` and open\nhttp://127.0.0.1:8470/(\S+)", table).groups()
    last = {row[0]: read_rows(folder / root / row[0] / "metrics.jsonl")[-1]["reward"] for row in rows}
    assert [float(row[5]) for row in rows] == pytest.approx(list(last.values()), rel=1e-3)
    assert list(last.values())[:3] == sorted(list(last.values())[:3], reverse=True)
    again = rljob("compare", root, cwd=folder).stdout
    assert sorted(again.splitlines()[:7]) == sorted(table.splitlines()[:7])

    with on_this_machine(folder / root) as dashboard:
        page.goto(dashboard.url + link)
        figure = chart(page, "reward")
        for name, rate, seed, phase, *_ in rows:
            entry = figure.locator(".legend li").filter(has_text=f"learningRate={rate} seed={seed}")
            assert float(entry.locator("b").inner_text()) == pytest.approx(last[name], rel=1e-2)
            cells = page.get_by_role("row").filter(has_text=name).get_by_role("cell")
            expect(cells.nth(2)).to_have_text(phase)
            assert cells.all_inner_texts()[:2] == [rate, seed]
        for colour in range(4):
            expect_drawn(figure, f"--line-{colour}")
        expect(page.locator(".cause")).to_contain_text("this run breaks")
        open_tab(page, "Jobs")
        expect(job_row(page, rows[3][0]).locator(".settings code")).to_have_text(["learningRate=0.03", "seed=2"])
        page.get_by_role("link", name="Compare the runs of").first.click()
        page.get_by_role("button", name=f"Remove {rows[3][0]}").click()
        expect(chart(page, "reward").locator(".legend li")).to_have_count(3)


def test_samples_of_a_long_run_are_searched_and_one_prompt_is_followed(page, served, outputs):
    def sample(step, index):
        completion = f"so (a+b)* {MARKUP[1]}" if (step, index) in ((7, 0), (4990, 3)) else "plain " * 150
        first = {"rendered_prompt": f"<|user|>{MARKUP[2]}"} if index % 4 == 0 else {}
        row = (2 * step + index // 4) % 100
        line = {"step": step, "prompt": f"question {row}", "completion": completion, "source": "sums", "row": row}
        return line | {"reward": step / 5000 + index % 4, "advantage": index % 4 - 1.5, "group_size": 4} | first

    samples = (sample(step, index) for step in range(1, 5001) for index in range(8))
    write_folder(outputs / "long", [{"step": 5000, "reward": 1}], samples)
    page.goto(f"{served.url}#/jobs/outputs/long/samples")
    expect(page.locator(".advantage").first).to_have_text("advantage +1.5")
    page.get_by_text("As the model saw it").first.click()
    expect(page.locator("details pre").first).to_have_text(f"<|user|>{MARKUP[2]}")

    page.get_by_label("Text to find").fill("(A+B)* <img")
    page.keyboard.press("Enter")
    expect(page.get_by_text("2 samples from step 1 to the last")).to_be_visible()
    expect(page.locator(".group h3")).to_have_text(["Step 7", "Step 4,990"])
    expect(page.locator("mark")).to_have_text(["(a+b)* <img"] * 2)
    expect_no_markup_ran(page)

    page.get_by_role("link", name="Follow this prompt").first.click()
    expect(page.get_by_role("heading", name="Row 14 of sums")).to_be_visible()
    expect(page.locator(".group h3")).to_have_text([f"Step {step:,}" for step in range(7, 1600, 50)])
    expect_drawn(chart(page, "This prompt's mean reward"))
    page.get_by_role("link", name="Later steps").click()
    page.reload()
    expect(page.locator(".group h3").first).to_have_text("Step 1,607")
    page.get_by_role("link", name="Step 1,607").click()
    expect(page.locator(".completion")).to_have_count(8)


def test_a_cause_is_found_read_at_400_px_and_back_returns_to_its_row(page, served, outputs):
    for number in range(80):
        write_folder(outputs / "many" / f"run-{number:02}")
    failed = write_folder(outputs / "many" / "run-70-odd", phase="Failed", reason="InvalidData", message=CAUSE)
    event = {"time": "2026-01-01T00:00:00Z", "type": "Warning", "reason": "InvalidData", "message": CAUSE}
    (failed / "events.jsonl").write_text(json.dumps(event) + "\n")
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto(f"{served.url}#/?namespace=many")
    page.get_by_label("Search").fill("line 77")
    expect(page.locator("table.jobs tbody")).to_have_count(1)
    expect_whole(page, page.locator(".cause"))
    page.get_by_label("Search").fill("")

    page.get_by_role("button", name="Show more").click()
    link = page.get_by_role("link", name="run-70-odd")
    link.scroll_into_view_if_needed()
    before = link.bounding_box()
    link.click()
    expect_whole(page, page.get_by_role("alert"))
    open_tab(page, "Events")
    expect_whole(page, page.locator(".events td").last)
    expect_no_markup_ran(page)
    page.go_back()
    page.go_back()
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == pytest.approx(before["y"], abs=2)


def test_the_address_holds_zoom_and_smoothing_and_changes_are_marked(browser, page, served, outputs):
    edits = [{"step": 30, "field": "spec.steps", "was": 50, "now": 100}]
    warning = f"Entropy has collapsed. Raise `sampling.temperature`. {MARKUP[0]}"
    lines = [{"step": step, "reward": step % 7} for step in range(1, 101)]
    write_folder(outputs / "steered", lines, edits=edits, warnings=[warning])
    page.goto(f"{served.url}#/jobs/outputs/steered")
    expect(page.get_by_role("list", name="Changed settings")).to_have_text("From step 30 steps: 50 to 100")
    expect(page.locator(".notice")).to_contain_text(warning.replace("`", ""))
    expect_drawn(chart(page, "Reward"), "--good")
    page.get_by_label("Smoothing").fill("0.2")
    chart(page, "Reward").locator(".plot").press("+")
    expect(page).to_have_url(re.compile("smoothing=0.2&zoom=50_100"))

    with browser.new_context() as colleague:
        other = colleague.new_page()
        other.goto(page.url)
        expect(other.get_by_label("Smoothing")).to_have_value("0.2")
        chart(other, "Reward").locator(".plot").press("Home")
        expect(chart(other, "Reward").locator(".where")).to_have_text("step 50")


def test_a_cluster_job_is_searched_in_the_steps_that_are_kept(
    page, dashboard, api_server, accounts, team, pods, project
):
    client = Client(team.namespace, kubeconfig=str(api_server.kubeconfig))
    job = client.submit(project / "job.yaml", "sought", ["steps=2", "batchSize=8", "logging.samplesPerStep=32"])
    pods.until(lambda: job.refresh().finished, "the job to finish")
    sign_in(page, dashboard, accounts["viewer"], f"jobs/{team.namespace}/sought/samples")
    expect(page.get_by_role("heading", name="Step 2")).to_be_visible()
    page.get_by_label("Text to find").fill("<I>prompt 3")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The cluster keeps the samples of")).to_be_visible()
    assert set(page.locator(".prompt .text:visible").all_inner_texts()) == {"<i>prompt 3</i>"}
    expect_no_markup_ran(page)
