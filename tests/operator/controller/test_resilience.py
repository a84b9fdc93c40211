"""A cluster-wide operator that is killed, cut off and upgraded. It has an API server of its own."""

import asyncio
import json
import signal

import pytest

from rljob_api.errors import UserError
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.controller import Controller
from rljob_operator.controller.watch import Watcher
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.names import Key
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.kinds import JOBS
from tests.operator.harness import CHART, RESTRICTED, Operator, Release
from tests.operator.team import Team
from tests.support.cluster.api_server import ApiServer
from tests.support.cluster.waiting import wait_for


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("own-api-server")) as server:
        yield server


@pytest.fixture(scope="module")
def release(api_server, tmp_path_factory):
    values = {"installCRD": True, "logFormat": "json", "operator": {"leaseSeconds": 8}}
    return Release(api_server, tmp_path_factory.mktemp("release"), values)


@pytest.fixture
def team(api_server, release):
    wait_for(lambda: api_server.serves(JOBS.path(None)), "the CRD")
    return Team(api_server, api_server.new_namespace(RESTRICTED))


def test_the_second_replica_carries_on_through_a_kill_and_an_outage(api_server, release, team):
    with Operator(release) as first:
        wait_for(lambda: first.leads, "a leader")
        with Operator(release) as second:
            team.submit("job")
            team.until_pods("job", "trainer-0-0")
            team.run("job-trainer-0-0")
            team.until("job", phase="Starting")
            assert not (first.leads and second.leads)
            first.kill()
            team.end("job-trainer-0-0", "retry")
            team.until_pods("job", "trainer-0-0", "trainer-1-0")
            with api_server.outage():
                wait_for(lambda: not second.leads, "the leader to stand down")
            team.end("job-trainer-1-0", "done")
            team.until("job", phase="Succeeded", restarts=1)
            assert second.kill(signal.SIGTERM) == 0
    lease = api_server.get("lease", release.account, namespace=release.namespace)
    assert not lease["spec"].get("holderIdentity")
    lines = [json.loads(line) for line in second.log.splitlines()]
    assert {"level": "INFO", "rljob": f"{team.namespace}/job", "reason": "Completed"}.items() <= next(
        line for line in lines if line.get("reason") == "Completed"
    ).items()


def test_what_a_watch_misses_is_mended_and_a_deaf_one_ends_the_operator(api_server, release, team):
    """The watches are never started, so they miss everything."""
    key, cache = Key(team.namespace, "unheard"), Cache()
    config = Config.model_validate(release.config | {"auditSeconds": 0.2, "namespaces": [team.namespace]})

    async def until(condition):
        async with asyncio.timeout(120):
            while not condition():
                await asyncio.sleep(0.05)

    async def audit():
        async with AsyncKube.connect(kubeconfig=str(release.kubeconfig)) as api:
            auditing = asyncio.create_task(
                Watcher(api, cache, config, Controller(api, cache, config, b"", None)).audit()
            )
            team.submit(key.name)
            await until(lambda: key in cache.jobs)
            team.request("DELETE", JOBS, key.name)
            await until(lambda: key not in cache.jobs)
            team.submit("unheard-too")
            await asyncio.wait_for(auditing, 120)

    with pytest.raises(UserError, match="rljobs has gone silent"):
        asyncio.run(audit())


@pytest.mark.slow
def test_helm_upgrades_the_crd_and_uninstalling_keeps_the_jobs(api_server, release, team):
    team.submit("kept")
    older = [{"op": "remove", "path": "/spec/versions/0/additionalPrinterColumns/1"}]
    api_server.kubectl("patch", "crd/rljobs.rljob.dev", "--type=json", "--field-manager=helm", "-p", json.dumps(older))
    api_server.helm("upgrade", release.name, CHART, "-n", release.namespace, "--reuse-values", "--force-conflicts")
    assert "STEP" in api_server.kubectl("get", "rljobs", "-n", team.namespace).stdout
    api_server.helm("uninstall", release.name, "-n", release.namespace)
    assert team.request("GET", JOBS, "kept")
