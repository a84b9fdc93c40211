import pytest

from tests.operator.dashboard.servers import as_in_the_cluster
from tests.operator.training import accounts, operator, other_team, pods, project, team  # noqa: F401 (fixtures)


@pytest.fixture(scope="package")
def dashboard(api_server, operator):  # noqa: F811
    with as_in_the_cluster(api_server) as running:
        yield running
