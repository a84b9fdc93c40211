"""The script that adds the worker to a server's image. The tests' own environment stands for the server's."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.support.cluster.client import run
from tests.support.cluster.images import ROOT


@pytest.mark.slow
def test_the_worker_gets_the_torch_of_a_server_that_has_an_environment_of_its_own(tmp_path):
    for file in ("worker_image/install-beside-server.sh", "constraints.txt"):
        shutil.copy(ROOT / file, tmp_path)
    (tmp_path / "requirements.txt").write_text("torch>=2.11\n")
    with zipfile.ZipFile(tmp_path / "ours-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("ours-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: ours\nVersion: 1\n")
        wheel.writestr("ours-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("ours-1.dist-info/RECORD", "")
    environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PIP_NO_INDEX": "1"}
    run("sh", tmp_path / "install-beside-server.sh", tmp_path / "rljob", env=environment)

    where = "import importlib.util as util; print(util.find_spec('torch').origin)"
    for python in ("bin/python", "server-python"):
        assert run(tmp_path / "rljob" / python, "-c", where).stdout.strip() == torch.__file__
