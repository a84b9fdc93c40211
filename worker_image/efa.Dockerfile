# Adds AWS's libfabric and its plugin for NCCL to a worker image, for the eks-efa profile:
#   docker build -f worker_image/efa.Dockerfile --build-arg WORKER=rljob-worker -t rljob-worker-efa worker_image
ARG WORKER
FROM ${WORKER}
ARG EFA_INSTALLER=latest
USER root
ADD https://efa-installer.amazonaws.com/aws-efa-installer-${EFA_INSTALLER}.tar.gz /efa/installer.tar.gz
# The node has the kernel module, and its runtime sets the limits.
RUN cd /efa && tar -xf installer.tar.gz --strip-components=1 && apt-get update \
 && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify \
 && ldconfig && rm -r /efa /var/lib/apt/lists/*
USER 65532:65532
