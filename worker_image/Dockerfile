# Trainer and generation pods. Build them from the repository's root:
#   docker build -f worker_image/Dockerfile -t rljob-worker .
#   docker build -f worker_image/Dockerfile -t rljob-worker-vllm --target vllm .      (or sglang)
ARG BASE=docker.io/library/python:3.11-slim-bookworm
ARG VLLM_BASE=docker.io/vllm/vllm-openai:v0.32.0
ARG SGLANG_BASE=docker.io/lmsysorg/sglang:v1.0.1

# A stage of its own, so that only a change of dependencies installs them again.
FROM ${BASE} AS requirements
ARG EXTRAS="worker deepspeed megatron mcp openenv s3 tensorboard wandb"
COPY pyproject.toml .
RUN python3 -c 'import sys, tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = [r for extra in sys.argv[1:] for r in p["optional-dependencies"][extra]]; \
print(*p["dependencies"], *(r for r in extras if not r.startswith("rljob[")), sep="\n")' \
    ${EXTRAS} > /requirements.txt

FROM ${BASE} AS wheel
RUN python3 -m venv /tools && /tools/bin/pip install --no-cache-dir hatchling
WORKDIR /source
COPY . .
RUN /tools/bin/hatchling build --target wheel --directory /dist
COPY --from=requirements /requirements.txt /

FROM ${VLLM_BASE} AS vllm
COPY --from=wheel /dist /requirements.txt /source/constraints.txt /source/worker_image/install-beside-server.sh /dist/
RUN sh /dist/install-beside-server.sh
ENV PATH=/opt/rljob/bin:$PATH HOME=/tmp USER=rljob PYTHONUNBUFFERED=1 RLJOB_VLLM_PYTHON=/opt/rljob/server-python
USER 65532:65532
ENTRYPOINT ["python", "-m", "rljob_worker"]

FROM ${SGLANG_BASE} AS sglang
COPY --from=wheel /dist /requirements.txt /source/constraints.txt /source/worker_image/install-beside-server.sh /dist/
RUN sh /dist/install-beside-server.sh
ENV PATH=/opt/rljob/bin:$PATH HOME=/tmp USER=rljob PYTHONUNBUFFERED=1 RLJOB_SGLANG_PYTHON=/opt/rljob/server-python
USER 65532:65532
ENTRYPOINT ["python", "-m", "rljob_worker"]

FROM ${BASE} AS worker
# Triton needs a C compiler to launch the kernels that it builds for a GPU. The sandbox needs libseccomp.
RUN (command -v gcc && ldconfig -p | grep libseccomp) \
 || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libseccomp2 \
 && rm -r /var/lib/apt/lists/*)
ENV PATH=/opt/rljob/bin:$PATH
COPY --from=requirements /requirements.txt /opt/rljob/
COPY constraints.txt /opt/rljob/
RUN python3 -m venv /opt/rljob \
 && pip install --no-cache-dir -c /opt/rljob/constraints.txt -r /opt/rljob/requirements.txt
# NCCL loads these for InfiniBand and RoCE, and takes plain sockets without them.
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 librdmacm1 \
 && rm -r /var/lib/apt/lists/*
# GKE mounts the driver there, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
COPY --from=wheel /dist /dist
RUN pip install --no-cache-dir --no-deps /dist/*.whl
# The user has no entry in /etc/passwd, so torch needs USER to name its cache folders.
ENV HOME=/tmp USER=rljob PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["python", "-m", "rljob_worker"]
