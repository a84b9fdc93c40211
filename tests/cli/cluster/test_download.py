"""`rljob download` from a real S3 server. From a claim it takes a kubelet: see tests/e2e/test_dashboard.py."""

import fsspec
import pytest

from rljob import Client, UserError
from tests.output.test_object_storage import bucket  # noqa: F401 (a fixture)
from tests.support.tiny import plain_model

pytestmark = pytest.mark.slow


def test_a_model_in_object_storage_arrives_whole_or_not_at_all(api_server, team, pods, project, tmp_path):
    client = Client(team.namespace, kubeconfig=str(api_server.kubeconfig))
    job = client.submit(project / "job.yaml", "in-s3", ["steps=1", "storage.uri=s3://runs/jobs"])
    pods.until(lambda: job.refresh().finished, "the job to finish")
    folder, storage = job.download(tmp_path / "model"), fsspec.filesystem("s3", skip_instance_cache=True)
    stored = storage.cat(f"{job.status.output_uri}/model", recursive=True, on_error="omit")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {
        path.rpartition("/")[2]: content for path, content in stored.items() if not path.endswith("/model")
    }
    assert plain_model(folder).config.model_type == "llama"
    with pytest.raises(UserError, match="exists already"):
        job.download(folder)

    storage.rm(list(stored))
    with pytest.raises(UserError, match="there is nothing there"):
        job.download(tmp_path / "second")
    assert list(tmp_path.iterdir()) == [folder]
