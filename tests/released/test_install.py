"""The wheel, the git URL and the packaged chart work away from the checkout."""

import json
import shutil
import sys
import zipfile

import pytest

from tests.operator.harness import CHART, RESTRICTED
from tests.released.record import ROOT
from tests.support.cluster.client import run
from tests.support.cluster.programs import program
from tests.support.jobs import read_rows

AWAY = {"PYTHONPATH": ""}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (["init"], ["add", "."], ["commit", "--message=test"]):
        run(*git, *words)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    (built,) = folder.glob("*.whl")
    return built


def install(folder, requirement):
    """Into an empty environment. Returns the folder of its programs."""
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--constraint", ROOT / "constraints.txt", requirement, env=AWAY)
    return folder / "venv/bin"


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_quickstart_and_the_agent(source, wheel, repository, tmp_path, monkeypatch):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{repository}"
    programs = install(tmp_path, f"rljob[worker] @ {url}")
    monkeypatch.chdir(tmp_path)
    for name, metric in (("sentiment", "reward"), ("agent", "eval/reward")):
        run(programs / "rljob", "run", shutil.copy(ROOT / f"examples/{name}.yaml", tmp_path), env=AWAY, timeout=1500)
        first, *_, last = (line[metric] for line in read_rows(f"outputs/{name}/metrics.jsonl") if metric in line)
        assert last > max(0.8, first + 0.2)
    statuses = [json.loads(file.read_bytes())["status"] for file in tmp_path.glob("outputs/*/rljob.json")]
    assert [(status["phase"], status["warnings"]) for status in statuses] == [("Succeeded", [])] * 3
    shutil.rmtree(programs.parent)


@pytest.mark.slow
def test_the_operator_installs_and_starts_without_torch(wheel, tmp_path):
    programs = install(tmp_path, f"rljob[operator] @ {wheel.as_uri()}")
    installed = {each["name"] for each in json.loads(run(programs / "pip", "list", "--format=json", env=AWAY).stdout)}
    assert "python-json-logger" in installed and not installed & {"torch", "numpy", "transformers"}
    for module in ("rljob_operator", "rljob_operator.dashboard", "rljob"):
        assert "sage" in run(programs / "python", "-I", "-m", module, "--help").stdout
    names = zipfile.ZipFile(wheel).namelist()
    assert "rljob_operator/dashboard/static/vendor/uPlot.iife.min.js" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_packaged_chart_installs(api_server, tmp_path):
    run(program("helm"), "package", CHART, "--destination", tmp_path)
    (package,), namespace = tmp_path.glob("*.tgz"), api_server.new_namespace(RESTRICTED)
    api_server.helm("install", "rljob-packaged", package, "-n", namespace, "--set", "installCRD=false")
    deployments = api_server.get("deployments", namespace=namespace)["items"]
    assert {each["metadata"]["name"] for each in deployments} == {"rljob-packaged-operator", "rljob-packaged-dashboard"}
    api_server.helm("uninstall", "rljob-packaged", "-n", namespace)
