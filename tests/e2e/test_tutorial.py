"""The tutorial's second half, typed into a shell by someone whose kubeconfig names their namespace."""

import os
import sys
from pathlib import Path

import yaml

from tests.docs.pages import save_tutorial_files, tutorial_commands
from tests.e2e.marks import SLOW
from tests.e2e.test_quickstart import fill_model_cache
from tests.support.cluster.programs import program
from tests.support.tiny import plain_model

pytestmark = SLOW
MODEL = "distilbert/distilgpt2"


def test_a_job_is_submitted_watched_fetched_and_removed(team, tmp_path, monkeypatch):
    starting = plain_model(MODEL)
    fill_model_cache(team, [MODEL])
    config = yaml.safe_load(team.cluster.kubeconfig.read_text())
    config["contexts"][0]["context"]["namespace"] = team.namespace
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(program("kubectl")).parent), os.environ["PATH"]])
    shell = {"env": {"KUBECONFIG": str(tmp_path / "kubeconfig"), "PATH": path}, "timeout": 1200}
    monkeypatch.chdir(tmp_path)
    save_tutorial_files(tmp_path, MODEL)

    trained, looked, _ = (
        team.cluster.run("bash", "-euc", each, **shell).stdout for each in tutorial_commands("On a cluster")
    )

    assert "Succeeded" in trained and "12/12" in looked
    assert not plain_model(tmp_path / "praise-model").lm_head.weight.equal(starting.lm_head.weight)
    assert team.get("rljobs")["items"] == []
