import pytest

from tests.operator.harness import RESTRICTED, running_operator
from tests.operator.team import Team

VALUES = {
    "scheduling": {"enabled": ["kueue", "volcano", "scheduler-plugins"]},
    "profiles": {"fast": {"nodeSelector": {"pool": "fast"}, "resourcesPerDevice": {"requests": {"cpu": 3}}}},
}


@pytest.fixture(scope="package")
def team(api_server):
    """A namespace that admits only pods of the `restricted` security level."""
    return Team(api_server, api_server.new_namespace(RESTRICTED))


@pytest.fixture(scope="package")
def small_team(api_server):
    """Another, for a test's quota."""
    return Team(api_server, api_server.new_namespace(RESTRICTED))


@pytest.fixture(scope="package")
def operator(api_server, team, small_team, tmp_path_factory):
    values = VALUES | {"namespaces": [team.namespace, small_team.namespace]}
    with running_operator(api_server, tmp_path_factory.mktemp("operator"), values) as running:
        yield running
        assert "Traceback" not in running.log
