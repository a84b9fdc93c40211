"""A prompt's images beside its samples, from a folder and from a cluster."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from rljob import Client
from rljob_api.images import MAX_THUMBNAIL_BYTES
from rljob_operator.jobs.history import _MAX_TEXT_LENGTH
from rljob_worker.training.scoring import image_fields
from tests.operator.dashboard.browser.pages import sign_in
from tests.operator.dashboard.servers import on_this_machine, write_folder
from tests.support.jobs import read_rows, write_rows
from tests.support.vision import as_url, picture, tiny_vision_model


def expect_sizes(page, group, sizes):
    """Only an image that has been decoded has a natural size."""
    images = page.locator(".group").nth(group).locator(".prompt img")
    expect(images).to_have_count(len(sizes))
    for index, (width, height) in enumerate(sizes):
        expect(images.nth(index)).to_be_visible()
        expect(images.nth(index)).to_have_js_property("naturalWidth", width)
        expect(images.nth(index)).to_have_js_property("naturalHeight", height)


def test_in_a_folder_they_are_small_and_never_fetched_from_elsewhere(page, tmp_path):
    many = image_fields([picture(1200, 600, seed, "JPEG") for seed in range(6)], with_thumbnails=True)
    assert sum(map(len, many["thumbnails"])) <= MAX_THUMBNAIL_BYTES
    groups = [
        [image_fields([picture(800, 400)], True) | {"reward": 0}, {"images": 1, "reward": 1}],
        [many],
        [{"images": 1, "thumbnails": ["/icon.svg", 5]}],
    ]
    lines = [{"step": 1, "row": row, "prompt": "p", **line} for row, group in enumerate(groups) for line in group]
    write_folder(tmp_path / "outputs" / "run", [{"step": 1}], lines)
    with on_this_machine(tmp_path) as served:
        page.goto(f"{served.url}#/jobs/outputs/run/samples")
        expect_sizes(page, 0, [(192, 96)])
        expect(page.locator(".prompt img")).to_have_count(5)
        expect(page.locator(".images small")).to_have_text(["2 images not shown", "1 image not shown"])


@pytest.mark.slow
def test_on_a_cluster_they_reach_the_history_whole(
    page, api_server, dashboard, team, pods, project, accounts, tmp_path
):
    folder, job = shutil.copytree(project, tmp_path / "project"), json.loads((project / "job.yaml").read_text())
    write_rows(folder / "data/rows.jsonl", [{"prompt": "What?", "image": as_url(picture(128, 96))}])
    job["spec"]["models"]["actor"]["path"] = str(tiny_vision_model(tmp_path / "model"))
    write_rows(folder / "job.yaml", [job])
    Client(team.namespace, kubeconfig=str(api_server.kubeconfig)).submit(folder / "job.yaml", "seeing", ["steps=2"])
    pods.until(lambda: team.status("seeing").phase == "Succeeded", "the job to end")
    (samples,) = pods.storage.glob("seeing-*/samples.jsonl")
    assert len(read_rows(samples)[0]["thumbnails"][0]) > _MAX_TEXT_LENGTH
    sign_in(page, dashboard, accounts["viewer"], f"jobs/{team.namespace}/seeing/samples")
    expect_sizes(page, 0, [(128, 96)])
