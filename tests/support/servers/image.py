"""A stand-in for a maker's image, which needs a GPU: the server's test environment as an image's `python3`."""

import os
import shutil
import tempfile
from pathlib import Path

from tests.support.cluster.images import builder
from tests.support.servers.environments import launch_script, server_python, stand_ins_of

# Kernels and compilers for GPUs, a third of the whole.
_LEFT_OUT = shutil.ignore_patterns("_vllm_fa*.so", "*_stable_libtorch.abi3.so", "vllm-rs", "cupti*", "ptxas*")
_DOCKERFILE = """
ARG BASE
FROM ${BASE}
RUN python3 -m venv --without-pip /server
COPY packages /server/lib/python3.11/site-packages
COPY stand_ins /stand_ins
COPY python3 /usr/local/bin/
"""


def makers_image(backend: str) -> str:
    environment = server_python(backend).parent
    with tempfile.TemporaryDirectory(dir=environment.parent) as scratch:
        context = Path(scratch)
        packages = environment / "lib/python3.11/site-packages"
        shutil.copytree(packages, context / "packages", ignore=_LEFT_OUT, copy_function=os.link)
        shutil.copytree(stand_ins_of(backend), context / "stand_ins")
        (context / "python3").write_text(launch_script(backend, Path("/server"), Path("/stand_ins")))
        (context / "python3").chmod(0o755)
        (context / "Dockerfile").write_text(_DOCKERFILE)
        return builder("buildah").build(f"localhost/rljob-test-{backend}", context / "Dockerfile", context)
