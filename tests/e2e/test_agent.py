"""examples/agent.yaml as it is, in real pods."""

import yaml

from tests.e2e.marks import SLOW
from tests.e2e.team import read_lines
from tests.e2e.test_quickstart import fill_model_cache
from tests.support.cluster.images import ROOT

pytestmark = SLOW


def test_a_model_learns_to_use_its_tool(release, team, tmp_path):
    teaching, learning, files = yaml.safe_load_all((ROOT / "examples/agent.yaml").read_text())
    fill_model_cache(team, [teaching["spec"]["models"]["actor"]["path"]])
    team.apply(files)
    team.submit(teaching)
    job = team.submit(learning)
    team.kubectl("wait", "--for=condition=Complete", f"rljob/{job.name}", "--timeout=25m")
    first, *_, last = read_lines(job.download(tmp_path) / "metrics.jsonl")
    print(f"the held-out reward went from {first['eval/reward']:.2f} to {last['eval/reward']:.2f}")
    assert first["eval/reward"] < 0.3 < 0.8 < last["eval/reward"]
