# The operator and the dashboard. Build it from the repository's root:
#   docker build -f operator/Dockerfile -t rljob-operator .
ARG BASE=docker.io/library/python:3.11-slim-bookworm

# A stage of its own, so that only a change of dependencies installs them again.
FROM ${BASE} AS requirements
COPY pyproject.toml .
RUN python3 -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*p["dependencies"], *p["optional-dependencies"]["operator"], sep="\n")' > /requirements.txt

FROM ${BASE} AS wheel
RUN python3 -m venv /tools && /tools/bin/pip install --no-cache-dir hatchling
WORKDIR /source
COPY . .
RUN /tools/bin/hatchling build --target wheel --directory /dist

FROM ${BASE} AS operator
ENV PATH=/opt/rljob/bin:$PATH
COPY --from=requirements /requirements.txt /opt/rljob/
COPY constraints.txt /opt/rljob/
RUN python3 -m venv /opt/rljob \
 && pip install --no-cache-dir -c /opt/rljob/constraints.txt -r /opt/rljob/requirements.txt
COPY --from=wheel /dist /dist
RUN pip install --no-cache-dir --no-deps /dist/*.whl
ENV HOME=/tmp USER=rljob PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["python", "-m", "rljob_operator"]
