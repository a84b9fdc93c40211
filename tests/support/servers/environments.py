"""Builds an environment for each server in the tests' cache: `python -m tests.support.servers.environments vllm`.

The makers' wheels are built for CUDA. They are installed without the requirements that only a GPU or
images and sound need, and the few compiled kernels that they then miss come from `stand_ins/`.
"""

import os
import re
import shlex
import subprocess
import sys
import zlib
from importlib.metadata import distributions
from pathlib import Path

import filelock

from tests.support.cluster.programs import CACHE

TORCH = "torch==2.13.0"
VERSIONS = {"vllm": "0.32.0", "sglang": "1.0.1"}
_WITHOUT_THEIR_REQUIREMENTS = {"vllm": [], "sglang": ["torchvision==0.28.0"]}
_VARIABLES = {"vllm": "VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind", "sglang": "SGLANG_USE_CPU_ENGINE=1"}
# vLLM's second model runner is written in Triton. With no device visible, vLLM does not look for Triton's driver.
_INTERPRET_TRITON = '[ "$VLLM_USE_V2_MODEL_RUNNER" = 1 ] && export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=\n'
_ARGUMENTS = {
    "vllm": "--enforce-eager --kv-cache-memory-bytes=100000000 -cc.custom_ops+=none",
    "sglang": "--attention-backend=torch_native --sampling-backend=pytorch --disable-overlap-schedule",
}
_LEFT_OUT = re.compile(
    r"torch|cuda-|nvidia-(?!ml-py)|nvtx|nvshmem|pynv|flashinfer|sgl-|sglang-|tilelang|tokenspeed|(humming|quack)-kernels"
    r"|fastsafetensors|instanttensor|modelscope|outlines==|py-spy|timm|tml-|.*extra ==",
    re.IGNORECASE,
)


def server_python(backend: str) -> Path:
    """A script that runs the environment's Python with the stand-ins. The environment is built on first use."""
    folder = CACHE / "servers" / f"{backend}-{VERSIONS[backend]}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        if not (folder / ".complete").exists():
            _build(backend, folder)
            (folder / ".complete").touch()
    stand_ins = stand_ins_of(backend)
    # One for each checkout, since they share the cache.
    script = folder / f"python-{zlib.crc32(bytes(stand_ins)):08x}"
    draft = script.with_suffix(f".{os.getpid()}")
    draft.write_text(launch_script(backend, folder, stand_ins))
    draft.chmod(0o755)
    return draft.replace(script)


def stand_ins_of(backend: str) -> Path:
    return Path(__file__).parent / "stand_ins" / backend


def launch_script(backend: str, environment: Path, stand_ins: Path) -> str:
    return (
        f"#!/bin/sh\nunset PYTHONDONTWRITEBYTECODE\nexport TORCHDYNAMO_DISABLE=1 {_VARIABLES[backend]}\n"
        f"{_INTERPRET_TRITON if backend == 'vllm' else ''}"
        f'export PYTHONPATH={shlex.quote(str(stand_ins))}"${{PYTHONPATH:+:$PYTHONPATH}}"\n'
        f'exec {shlex.quote(str(environment / "bin" / "python"))} "$@"\n'
    )


def generation_for(backend: str) -> dict:
    """`spec.generation` for this backend on a CPU. It also tells the workers of this process where the server is."""
    if backend == "hf":
        return {"backend": backend}
    os.environ[f"RLJOB_{backend.upper()}_PYTHON"] = str(server_python(backend))
    return cpu_settings(backend)


def cpu_settings(backend: str) -> dict:
    return {"backend": backend, "args": _ARGUMENTS[backend].split(), "maxCacheTokens": 16384}


def _build(backend: str, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    alone = [f"{backend}=={VERSIONS[backend]}", *_WITHOUT_THEIR_REQUIREMENTS[backend]]
    subprocess.run([*install, "--no-deps", *alone], check=True)
    (package,) = distributions(name=backend, path=[str(path) for path in folder.glob("lib/*/site-packages")])
    requirements = [line for line in package.requires if not _LEFT_OUT.match(line)]
    subprocess.run([*install, TORCH, *requirements], check=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or VERSIONS:
        print(server_python(name))
