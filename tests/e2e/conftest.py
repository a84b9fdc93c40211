import os

import pytest

from tests.e2e import tiny_jobs
from tests.e2e.release import Release
from tests.e2e.several_nodes import bucket, nodes  # noqa: F401 (fixtures)
from tests.e2e.sites import chosen_site
from tests.e2e.team import RESTRICTED, Team
from tests.support.cluster.images import ROOT


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with chosen_site(tmp_path_factory.mktemp("e2e")) as site:
        yield site


@pytest.fixture(scope="package")
def release(site):
    images = [
        os.environ.get(f"RLJOB_E2E_{part.upper()}_IMAGE") or site.publish(f"rljob-{part}", ROOT / folder / "Dockerfile")
        for part, folder in (("operator", "operator"), ("worker", "worker_image"))
    ]
    release = Release(site.cluster, site.cluster.new_namespace(RESTRICTED), *images)
    try:
        release.install()
        yield release
    finally:
        release.uninstall()
        site.cluster.kubectl("delete", "namespace", release.namespace, "--wait=false")


@pytest.fixture
def team(site, release):
    site.provide_storage()
    team = Team(release)
    yield team
    # pytest shows this only for a test that failed.
    print(team.story(), *release.logs().splitlines()[-40:], sep="\n")
    team.kubectl("delete", "namespace", team.namespace, "--wait=false")


@pytest.fixture(scope="package")
def tiny_files(tmp_path_factory):
    return tiny_jobs.write_files(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_team(team, tiny_files):
    team.kubectl("create", "configmap", tiny_jobs.FILES, f"--from-file={tiny_files}")
    return team
