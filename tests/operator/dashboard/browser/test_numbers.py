"""What the pages write out, against metrics.jsonl and samples.jsonl."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.operator.dashboard.browser.pages import chart, job_row, open_tab
from tests.operator.dashboard.servers import on_this_machine, write_folder
from tests.support.jobs import run_job

JUDGE = """
def judge(completions, trainer_state, **columns):
    if trainer_state.global_step >= 2:
        raise ConnectionResetError("the judge has gone home")
    return [0.75] * len(completions)
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def served(work):
    with on_this_machine(work) as dashboard:
        yield dashboard


def test_a_long_run_shows_its_steps_own_numbers_and_says_what_is_a_mean(page, served, work):
    lines = [{"step": n, "reward": 1000 if n == 1234 else n % 4 + 1, "entropy": -n % 7} for n in range(1, 5001)]
    for line in lines:
        line |= {"step_seconds": 10, "time/rollouts": 6, "tokens": 10 * line["reward"]}
        line |= {"time/actor_train": 4, "kl": line["step"]} if line["step"] % 2 else {"step_seconds": 6}
    write_folder(work / "sweep" / "long", lines)
    page.goto(f"{served.url}#/compare?job=sweep/long")
    cells = page.locator("tbody td.figure")
    for metric, row in (
        ("reward", ["1", "1", "1,000"]),
        ("entropy", ["5", "0", "6"]),
        ("kl", ["4,999 at step 4,999", "1", "4,999"]),
    ):
        page.get_by_label("Metric").select_option(metric)
        expect(cells).to_have_text(["5,000", *row, "Remove"])

    page.get_by_role("link", name="long").click()
    reward, time = chart(page, "Reward"), page.get_by_role("region", name="Where a step's time goes")
    expect(reward.locator(".reading")).to_have_text("1")
    expect(chart(page, "Tokens per second").locator(".reading")).to_have_text("1.67")
    expect(time.locator(".reading")).to_have_text("8 s mean of 20 steps")
    expect(time.locator("li")).to_have_text(["Waiting for rollouts6 s75%", "Actor update2 s25%", re.compile("Other")])
    reward.locator(".plot").press("End")
    expect(reward.locator(".reading")).to_have_text("2.5 mean of steps 4,997–5,000")  # noqa: RUF001


def test_a_reward_that_begins_to_raise_and_a_group_that_is_logged_in_part(page, served, work, project):
    spec, folder = json.loads((project / "job.yaml").read_text())["spec"], work / "real"
    shutil.copytree(project, folder)
    (folder / "judges.py").write_text(JUDGE)
    spec["rewards"] = [spec["rewards"][1], {"type": "python", "function": "judges:judge"}]
    spec["algorithm"]["samplesPerPrompt"] = 6
    run_job(spec | {"steps": 3, "batchSize": 2, "logging": {"samplesPerStep": 10}}, folder, "outputs/judged")
    page.goto(served.url)
    page.get_by_role("link", name="judged").click()
    legend = chart(page, "Reward").locator(".legend li", has_text="judge")
    expect(legend).to_have_text(re.compile(r"judge \W every call fails"))
    expect(page.get_by_role("alert")).to_contain_text("judge failed for 100% of the samples of step 3")
    expect(page.locator(".notices")).to_contain_text("ConnectionResetError: the judge has gone home")
    chart(page, "Reward").locator(".plot").press("End")
    expect(legend).to_have_text("judge 0.75 at step 2")

    open_tab(page, "Samples")
    expect(page.locator(".prompt footer")).to_have_text([re.compile("^mean reward"), re.compile("^4 of 6 completions")])
    expect(page.locator(".completion footer").first).to_contain_text("judge failed")
    expect(page.locator(".group").last.locator("progress.good")).to_have_count(0)


def test_groups_in_a_folder_that_does_not_record_their_size(page, served, work):
    """Row 0 comes round again within the step, and one of its samples has no reward."""
    rewards = [1, None, 0, 0.5, 1, 1, 1, 1, 0.25, 0.75]
    lines = [{"step": 1, "row": 0, "epoch": n // 8, "prompt": "p", "reward": value} for n, value in enumerate(rewards)]
    folder = write_folder(work / "older" / "run", [{"step": 1}], lines)
    page.goto(f"{served.url}#/jobs/older/run/samples")
    footers = page.locator(".prompt footer")
    expect(footers).to_have_text(["mean reward 0.786", "2 of 8 completions · their mean reward 0.5"])
    (folder / "rljob.json").unlink()
    page.reload()
    expect(footers).to_have_text(["mean reward 0.786", "2 completions, perhaps not all · their mean reward 0.5"])


def test_an_episode_is_a_conversation_with_its_trained_turns_marked(page, served, work):
    call = {"type": "function", "function": {"name": "look", "arguments": {"thing": "hat"}}}
    messages = [
        {"role": "user", "content": "Which?"},
        {"role": "assistant", "content": "", "tool_calls": [call], "trained": True},
        {"role": "tool", "name": "look", "content": "<b>red</b>"},
        {"role": "assistant", "content": "Red.", "trained": True},
    ]
    line = {"step": 1, "row": 0, "prompt": "Which?", "messages": messages}
    lines = [
        line | {"reward": 1, "ending": "answer"},
        line | {"reward": None, "ending": "broken", "problem": "a crash"},
    ]
    write_folder(work / "episodes" / "run", [{"step": 1}], lines)
    page.goto(f"{served.url}#/jobs/episodes/run/samples")
    whole, broken = (page.locator(".completion").nth(index) for index in range(2))
    expect(whole.locator("pre")).to_have_text(["Which?", '→ look {"thing":"hat"}', "<b>red</b>", "Red."])
    expect(page.locator(".trained pre")).to_have_text(['→ look {"thing":"hat"}', "Red."])
    expect(broken).to_contain_text("Left out of training: a crash")


def test_a_link_never_shows_another_run(page, served, work):
    def write(experiment, reward, uid):
        folder = write_folder(work / experiment / "outputs" / "{grpo}", [{"step": 1, "reward": reward}])
        job = json.loads((folder / "rljob.json").read_text())
        (folder / "rljob.json").write_text(json.dumps(job | {"metadata": job["metadata"] | {"uid": uid}}))
        return folder

    folder = write("exp-b", 0.25, "first")
    page.goto(served.url)
    page.get_by_role("link", name="{grpo}").click()
    reward = chart(page, "Reward").locator(".reading")
    expect(reward).to_have_text("0.25")
    link = page.url
    write("exp-a", 0.5, "other")
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(job_row(page, "{grpo}")).to_have_count(2)
    for box in page.get_by_label("Compare {grpo}").all():
        box.check()
    page.get_by_role("link", name="Compare 2").click()
    legend = chart(page, "reward").locator(".legend li")
    expect(legend).to_have_text(["exp-a/outputs/{grpo} 0.5", "exp-b/outputs/{grpo} 0.25"])
    compared = page.url
    page.goto(link)
    expect(reward).to_have_text("0.25")

    shutil.rmtree(folder)
    write("exp-b", 0.75, "second")
    page.reload()
    page.get_by_role("link", name="Open that one").click()
    expect(reward).to_have_text("0.75")
    page.goto(compared)
    expect(page.locator("tbody tr").last).to_contain_text("is gone, and another has its name")
    expect(legend).to_have_text(["exp-a/outputs/{grpo} 0.5"])
