"""The sandbox's limits hold in a trainer pod, which has no capabilities and the runtime's seccomp profile."""

import json
from pathlib import Path

from tests.e2e.marks import QUICK
from tests.e2e.tiny_jobs import LINGER, tiny_job
from tests.runtime.sandbox import limits

pytestmark = QUICK


def test_each_limit_holds_in_the_pod_of_a_job_with_a_code_reward(tiny_team):
    row = {"prompt": "Add.", "tests": "assert add(1, 2) == 3"}
    tiny_team.kubectl("create", "configmap", "tasks", f"--from-literal=tasks.jsonl={json.dumps(row)}")
    data = {"train": [{"path": "tasks.jsonl"}]}
    manifest = tiny_job("coder", "grpo", rewards=[{"type": "code"}], data=data, batchSize=1, steps=100, hooks=LINGER)
    manifest["spec"]["files"].append("tasks")
    job = tiny_team.submit(manifest)
    metrics = job.trains_on(0)["progress"]["metrics"]
    [pod] = job.ready_pods("trainer")

    shown = tiny_team.kubectl("exec", "-i", pod, "--", "python", "-", input=Path(limits.__file__).read_text())
    assert shown.stdout.split() == [check.__name__ for check in limits.CHECKS]
    assert metrics["reward"] == 0  # the random model writes no program
