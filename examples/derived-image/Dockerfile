# A worker image with the packages that your reward code needs. Name it in the job's `image`.
#   docker build --build-arg BASE=YOUR_WORKER_IMAGE -t my-worker examples/derived-image
ARG BASE
FROM ${BASE}
USER 0
COPY requirements.txt /opt/extra-requirements.txt
RUN pip install --no-cache-dir -r /opt/extra-requirements.txt
# The restricted Pod Security level needs a numeric user that is not root.
USER 65532:65532
