"""The pytest plugin that hands out a real API server."""

from collections.abc import Iterator

import pytest

from tests.support.cluster.api_server import ApiServer


@pytest.fixture(scope="session")
def api_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ApiServer]:
    with ApiServer(tmp_path_factory.mktemp("api-server")) as server:
        yield server


@pytest.fixture
def namespace(api_server: ApiServer) -> Iterator[str]:
    name = api_server.new_namespace()
    yield name
    api_server.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
