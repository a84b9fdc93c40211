"""What the blocking client says when a request cannot work."""

import pytest
import trustme

from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import CONFIG_MAPS, JOBS
from tests.operator.harness import install_crd


def test_a_server_that_another_authority_signed_cannot_be_reached(api_server, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    with pytest.raises(ApiError, match=r"cannot be reached: .*CERTIFICATE_VERIFY_FAILED") as raised:
        Kube.without_credentials(api_server.url, str(tmp_path / "ca.crt")).get(CONFIG_MAPS.path("default"))
    assert raised.value.status == 503


def test_a_viewers_token_is_used_for_that_viewer_alone(api_server):
    kube, path = Kube.without_credentials(api_server.url, str(api_server.ca_file)), CONFIG_MAPS.path("default")
    assert kube.as_viewer(api_server.token).get(path)["kind"] == "ConfigMapList"
    with pytest.raises(ApiError, match="sign in again"):
        kube.as_viewer("expired").get(path)
    with pytest.raises(ApiError) as raised:
        kube.get(path)
    assert raised.value.status in (401, 403)


def test_a_watch_from_too_old_a_version_is_refused_with_410(api_server):
    install_crd(api_server)  # the API server remembers no version from before this
    kube = Kube.from_kubeconfig(kubeconfig=str(api_server.kubeconfig))
    with pytest.raises(ApiError, match="too old") as raised:
        list(kube.watch(JOBS.path("default"), 5, resourceVersion="1"))
    assert raised.value.status == 410
