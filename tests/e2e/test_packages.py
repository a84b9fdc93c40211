"""Both ways to give reward code a package that the worker image lacks."""

import zipfile

from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import tiny_job
from tests.support.cluster.images import ROOT

pytestmark = SLOW

REWARD = """
import rapidfuzz

def closeness(completions, **columns):
    return [rapidfuzz.fuzz.ratio("ab", "ac") for _ in completions]
"""


def write_wheel(folder):
    """Pods reach no index, so the listed package is a file."""
    wheel = folder / "closeness-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("closeness.py", REWARD)
        archive.writestr("closeness-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: closeness\nVersion: 1\n")
        archive.writestr("closeness-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("closeness-1.dist-info/RECORD", "")
    return wheel


def test_a_reward_uses_a_derived_image_and_a_listed_package(site, release, tiny_team, tmp_path):
    recipe, wheel = ROOT / "examples/derived-image", write_wheel(tmp_path)
    image = site.publish("rljob-derived", recipe / "Dockerfile", recipe, BASE=release.worker_image)
    tiny_team.kubectl("create", "configmap", "wheels", f"--from-file={wheel}")
    rewards = [{"type": "python", "function": "closeness:closeness"}]
    manifest = tiny_job("derived", "grpo", image=image, packages=[f"./{wheel.name}"], rewards=rewards)
    manifest["spec"]["files"].append("wheels")

    assert tiny_team.submit(manifest).succeeds()["progress"]["metrics"]["reward"] == 50
