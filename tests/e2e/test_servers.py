"""vLLM and SGLang serve from generation pods, in images that the Dockerfile's targets made."""

import pytest

from tests.e2e import tiny_jobs
from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import metric, tiny_job
from tests.support.cluster.images import ROOT
from tests.support.servers.environments import cpu_settings
from tests.support.servers.image import makers_image

pytestmark = SLOW


@pytest.mark.parametrize(("backend", "layout", "staleness"), [("vllm", "d1m2", 0), ("sglang", "d1", 1)])
def test_a_makers_server_follows_the_trainer(site, release, team, tmp_path, backend, layout, staleness):
    base = {f"{backend.upper()}_BASE": makers_image(backend)}
    image = site.publish(f"rljob-worker-{backend}", ROOT / "worker_image/Dockerfile", target=backend, **base)
    repository, _, tag = image.rpartition(":")
    release.upgrade(f"--set-string=worker.{backend}Image.repository={repository},worker.{backend}Image.tag={tag}")
    (files := tmp_path / "files").mkdir()
    tiny_jobs.write_files(files, hidden_size=128, head_dim=32, initializer_range=0.05)
    team.kubectl("create", "configmap", tiny_jobs.FILES, f"--from-file={files}")
    settings = {"allocation": f"{backend}.{layout}+d1", "generation": cpu_settings(backend), "steps": 6}
    manifest = tiny_job(backend, "grpo", **settings)
    manifest["spec"]["algorithm"] |= {"maxStaleness": staleness, "samplesPerPrompt": 4}

    job = team.submit(manifest)
    status = job.succeeds()
    assert status["pinned"]["generationImage"] == image
    assert (status["restarts"], [slot.get("attempt", 0) for slot in status["servers"]]) == (0, [0])
    output = job.download(tmp_path)
    assert metric(output, "step") == [1, 2, 3, 4, 5, 6]
    assert min(metric(output, "grad_norm")) > 0 and max(metric(output, "staleness")) <= staleness
    # Tokens of an older version differ by what was learned since.
    steps = zip(metric(output, "logprob_mismatch"), metric(output, "staleness"), strict=True)
    assert max(mismatch for mismatch, age in steps if not age) < 1e-4
