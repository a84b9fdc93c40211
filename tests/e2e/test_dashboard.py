"""The commands and the chart's dashboard, for what takes a kubelet: pod logs, and a model on a claim."""

import json
import sys

import numpy as np

from tests.e2e.marks import SLOW
from tests.e2e.release import NAME
from tests.e2e.team import Job
from tests.e2e.tiny_jobs import metric, tiny_job, weights

pytestmark = SLOW

_GET = """
import sys, urllib.request
request = urllib.request.Request(sys.argv[1], headers={"Authorization": "Bearer " + sys.stdin.read()})
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120).read().decode())
"""


def test_submit_logs_download_and_the_dashboard_in_its_pod(release, tiny_team, tmp_path):
    team, cluster = tiny_team, release.cluster

    def rljob(*arguments):
        return cluster.run(sys.executable, "-m", "rljob", *arguments, "-n", team.namespace, timeout=1200).stdout

    (tmp_path / "local.py").write_text("def half(completions, **_):\n    return [0.5] * len(completions)\n")
    manifest = tiny_job("seen", "grpo", rewards=[{"type": "python", "function": "local:half", "concurrency": 1}])
    (tmp_path / "job.yaml").write_text(json.dumps(manifest))
    assert "Succeeded" in rljob("submit", tmp_path / "job.yaml", "--follow")
    log = rljob("logs", "seen", "--follow")
    assert log.split() == team.kubectl("logs", "seen-trainer-0-0").stdout.split()

    rljob("download", "seen", tmp_path / "downloaded" / "model")
    output = Job(team, "seen").download(tmp_path)
    np.testing.assert_equal(weights(tmp_path / "downloaded"), weights(output))

    team.kubectl(
        "create", "rolebinding", "viewer", f"--clusterrole={NAME}-viewer", f"--serviceaccount={team.namespace}:default"
    )
    service = cluster.get("service", f"{NAME}-dashboard", namespace=release.namespace)["spec"]["clusterIP"]
    token = cluster.token_for(team.namespace, "default")

    def dashboard(part):
        url = f"http://{service}:8080/api/jobs/{team.namespace}/seen{part}"
        return json.loads(cluster.run(sys.executable, "-c", _GET, url, input=token).stdout)

    assert dashboard("")["history"]["curves"]["series"]["reward"]["mean"] == metric(output, "reward") == [0.5] * 3
    assert dashboard("/samples")["step"] == 3
    assert dashboard("/logs/seen-trainer-0-0")["text"].split() == log.split()
