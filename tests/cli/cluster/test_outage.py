"""The client against an API server that lacks the CRD, or goes away for a while."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rljob import Client, UserError
from rljob_operator.kube.kinds import JOBS
from tests.operator.harness import install_crd
from tests.operator.team import Team
from tests.support.cluster.api_server import ApiServer
from tests.support.manifests import GRPO

pytestmark = pytest.mark.slow


def test_waiting_outlasts_a_restart_of_the_api_server(tmp_path):
    with ApiServer(tmp_path) as server, ThreadPoolExecutor() as pool:
        client = Client(kubeconfig=str(server.kubeconfig))
        for call in (client.jobs, lambda: client.get("job"), lambda: client.submit(GRPO)):
            with pytest.raises(UserError, match="does not know RLJobs"):
                call()
        install_crd(server)
        waiting = pool.submit(client.submit(GRPO).wait, timeout=600)
        with server.outage(), pytest.raises(UserError, match="cannot be reached"):
            client.jobs()
        Team(server, "default").request("PATCH", JOBS, "job/status", {"status": {"phase": "Succeeded"}})
        assert waiting.result().phase == "Succeeded"
