"""The commands, on a job whose rows have images."""

import json
from base64 import b64decode

import pytest

from rljob.client.packing import pack
from rljob.image_checks import inspect_images
from rljob_api.errors import ManifestError
from rljob_api.manifest import load_manifest
from rljob_api.plan import make_plan
from tests.data.test_commands import IMPORTS, lines
from tests.support.jobs import write_manifest, write_rows
from tests.support.manifests import rljob
from tests.support.vision import as_url, picture, tiny_vision_model

REWARD = """
def width(prompts, completions, image, **_):
    (turn,) = prompts[0]
    assert turn["content"] == [{"type": "image", "image": image[0]}, {"type": "text", "text": "Q"}]
    return [each.width for each in image]
"""
PROMPT = [{"role": "user", "content": "Q"}]


def write_job(folder, image="one.png", **spec):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data/one.png").write_bytes(picture().data)
    (folder / "mine.py").write_text(REWARD)
    write_rows(folder / "data/rows.jsonl", [{"prompt": PROMPT, "completion": "A", "image": image}])
    sections = {
        "algorithm": {"name": "grpo"},
        "models": {"actor": {"path": str(folder / "model")}},
        "rewards": [{"type": "python", "function": "mine:width"}],
        "data": {"train": [{"path": "data/rows.jsonl"}]},
        "sampling": {"maxNewTokens": 2},
    }
    return write_manifest(folder, sections | spec)


def inspected(file):
    manifest = load_manifest(file)
    return inspect_images(manifest, manifest.only_job(), make_plan(manifest.only_job().spec))


def test_plan_refuses_what_the_job_would_without_torch(tmp_path):
    result = rljob("plan", write_job(tmp_path, allocation="d1m2"), env=IMPORTS)
    assert result.returncode and " torch" not in result.stderr
    assert "spec.allocation: data/rows.jsonl, line 1 has an image" in result.stderr
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "llama"}))
    (warning,) = inspected(write_job(tmp_path))
    assert "line 1: the model sees no images" in warning
    assert inspected(write_job(tmp_path, data={"train": [{"path": "data"}], "ignoreImages": True})) == []
    (warning,) = inspected(write_job(tmp_path, None, models={"actor": {"path": "a/b", "freezeVision": True}}))
    assert "freezeVision: the data has no images" in warning


def test_submit_packs_images_within_rows_and_carries_files(tmp_path):
    manifest = load_manifest(write_job(tmp_path))
    assert picture().data in b64decode(*pack(manifest, manifest.only_job()).config_map["binaryData"].values())
    manifest = load_manifest(write_job(tmp_path, "two.png"))
    with pytest.raises(ManifestError, match=r"line 1 names `two\.png`, which is no file"):
        pack(manifest, manifest.only_job())
    manifest = load_manifest(write_job(tmp_path, as_url(picture())))
    assert as_url(picture()) in pack(manifest, manifest.only_job())[1]["data"]["rows.jsonl"]


def test_data_shows_them_and_score_gives_them_to_the_reward_as_trl_does(tmp_path):
    file = write_job(tmp_path)
    result = rljob("data", file, env=IMPORTS)
    assert lines(result)[0]["images"] == [{"sha256": picture().digest.hex(), "in": "prompt", "turn": 0, "at": 0}]
    assert " torch" not in result.stderr
    assert lines(rljob("score", file)) == [{"reward": 24, "rewards": {"width": 24}}]


@pytest.mark.slow
def test_the_commands_that_load_the_model(tmp_path):
    file = write_job(tmp_path)
    tiny_vision_model(tmp_path / "model", "llava")
    ((prompt,),) = lines(rljob("data", file, "--tokens"))[0]["sequences"]
    assert prompt["text"] == f"<s><|turn|>user\n{'<image>' * 16}\nQ</s>\n<|turn|>assistant\n"
    (line,) = lines(rljob("sample", file, "--json"))
    assert (line["images"], line["reward"]) == (1, 24)
