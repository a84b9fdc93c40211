"""Following objects on a real API server, through all that breaks a watch."""

import asyncio
from contextlib import aclosing
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from kubernetes.aio.config import incluster_config

from rljob_operator.kube import async_client, changes
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import CONFIG_MAPS, JOBS
from tests.operator.harness import install_crd
from tests.operator.team import Team
from tests.support.cluster.api_server import ApiServer


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"ours": ""}}, "data": data}


def follow(team, scenario, client=AsyncKube, kind=CONFIG_MAPS):
    """`scenario` is given a function that waits for the next change: a name, and whether it was deleted."""

    async def run():
        async with (
            asyncio.timeout(300),
            client.connect(kubeconfig=str(team.api_server.kubeconfig)) as api,
            aclosing(changes.changes(api, kind, team.namespace, "ours")) as stream,
        ):

            async def heard():
                body, deleted = await anext(stream)
                return body["metadata"]["name"], deleted

            await scenario(heard)

    asyncio.run(run())


@pytest.fixture
def team(api_server, namespace):
    return Team(api_server, namespace)


def test_every_page_is_told_and_then_each_change_once_also_across_the_end_of_a_watch(team, monkeypatch):
    monkeypatch.setattr(async_client, "PAGE_SIZE", 2)
    monkeypatch.setattr(changes, "_WATCH_SECONDS", 1)
    for name in "abc":
        team.create(config_map(name))

    async def scenario(heard):
        assert [await heard() for _ in "abc"] == [(name, False) for name in "abc"]
        team.create(config_map("largest", text="<" * 1_000_000))  # JSON writes each as six bytes
        assert await heard() == ("largest", False)
        waiting = asyncio.create_task(heard())
        await asyncio.sleep(2.5)
        team.request("DELETE", CONFIG_MAPS, "b")
        assert await waiting == ("b", True)

    follow(team, scenario)


def test_a_version_that_is_too_old_is_followed_by_a_new_list(team, caplog):
    refusals = []

    class LeftBehind(AsyncKube):
        async def watch(self, path, seconds, **query):
            try:
                async for event in super().watch(path, seconds, **query | ({} if refusals else {"resourceVersion": 1})):
                    yield event
            except ApiError as error:
                refusals.append(error.status)
                raise

    async def scenario(heard):
        assert [await heard(), await heard()] == [("first", False)] * 2
        submit("second")
        assert await heard() == ("second", False)

    def submit(name):
        team.submit(name, {"name": name, "labels": {"ours": ""}})

    install_crd(team.api_server)  # the API server remembers no version from before this
    submit("first")
    follow(team, scenario, LeftBehind, JOBS)
    assert refusals == [410]
    assert "Cannot watch" not in caplog.text


@pytest.mark.slow
def test_it_goes_on_after_an_outage(tmp_path, caplog):
    async def scenario(heard):
        assert await heard() == ("before", False)
        waiting = asyncio.create_task(heard())
        with server.outage():
            while "cannot be reached" not in caplog.text:
                await asyncio.sleep(0.1)
        assert await waiting == ("before", False)
        team.create(config_map("after"))
        assert await heard() == ("after", False)

    with ApiServer(tmp_path) as server:
        team = Team(server, "default")
        team.create(config_map("before"))
        follow(team, scenario)


def test_a_pods_token_is_read_again_when_it_has_rotated(api_server, team, tmp_path, monkeypatch):
    token = tmp_path / "token"
    token.write_text("expired")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", api_server.url.rpartition(":")[2])
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(api_server.ca_file))
    no_wait = SimpleNamespace(datetime=datetime, timedelta=lambda minutes: timedelta(0))  # else it waits a minute
    monkeypatch.setattr(incluster_config, "datetime", no_wait)
    team.create(config_map("seen"))

    async def run():
        async with AsyncKube.connect() as api:
            with pytest.raises(ApiError, match="Unauthorized"):
                await api.get(CONFIG_MAPS, team.namespace, "seen")
            token.write_text(api_server.token)
            events = api.watch(CONFIG_MAPS.path(team.namespace), 1, labelSelector="ours")
            return [event["object"]["metadata"]["name"] async for event in events]

    assert asyncio.run(run()) == ["seen"]
